/* Latent attention under any Sight, with absorbed weights. Entries are gathered one by one, so chosen tokens cost what
 * consecutive ones do. A block takes 64 heads of one row. Two warps share each 16 of them: both work out the scores,
 * and each adds up half of the latent's columns. On Hopper, chosen tokens in 16 bits go to latent/hopper.cu. */
#include "kernels/cuda/attention/byte_kv.cuh"
#include "kernels/cuda/attention/carver.cuh"
#include "kernels/cuda/attention/reference.cuh"
#include "kernels/cuda/attention/sight.cuh"
#include "kernels/cuda/attention/tensor_cores.cuh"
#include "kernels/cuda/flex/flex.cuh"
#include "kernels/cuda/flex/parts.cuh"
#include "kernels/cuda/latent/latent.cuh"
#include "kernels/cuda/latent/layer.cuh"

namespace
{

constexpr int LATENT = 512, ROTATED = 64, ENTRY = LATENT + ROTATED;
constexpr int BLOCK_HEADS = 64;
constexpr int STAGE_TOKENS = PAGE_TOKENS / 2;
constexpr int HALF_THREADS = BLOCK_HEADS / WARP_ROWS * WARP, THREADS = 2 * HALF_THREADS;
constexpr int PRODUCT_ROWS = 8; /* that share one reading of a head's weights */

template <int ROWS>
struct Entries {
    SharedTile<ROWS, LATENT> latents;
    SharedTile<ROWS, ROTATED> rotated;

    template <typename T, typename RowAddress>
    __device__ void request(RowAddress row_address, int valid_rows)
    {
        const uint64_t policy = read_again_policy();
        request_as<T, THREADS>(latents, row_address, valid_rows, policy);
        request_as<T, THREADS>(
            rotated, [&](int row) { return row_address(row) + LATENT; }, valid_rows, policy);
    }
};

struct Shared {
    Entries<BLOCK_HEADS> queries;
    Entries<STAGE_TOKENS> stages[2];
};

/* The rows of a block of the two products with the weights. */
struct ProductRows {
    int first;
    int count;

    __device__ ProductRows(const Batch &batch, Selection selection)
        : first(selection.first_row(*batch.counts) + blockIdx.x * PRODUCT_ROWS),
          count(min(selection.end_row(*batch.counts) - first, PRODUCT_ROWS))
    {
    }

    /* Rows past the end repeat the last. */
    __device__ int at(int number) const
    {
        return first + min(number, count - 1);
    }
};

/* A thread for each column of the latent. */
template <typename T>
__global__ void __launch_bounds__(LATENT) absorb(LatentLayer<T> layer, T *absorbed, Batch batch, Selection selection)
{
    wait_for_previous();
    const ProductRows rows(batch, selection);
    const int head = blockIdx.y, column = threadIdx.x;
    if (rows.count <= 0)
        return;
    float sums[PRODUCT_ROWS] = {};
    for (int i = 0; i < layer.widths.key_width; i++) {
        const float weight = float(layer.key_weights(head, i)[column]);
#pragma unroll
        for (int number = 0; number < PRODUCT_ROWS; number++)
            sums[number] += weight * float(layer.query(rows.at(number), head)[i]);
    }
#pragma unroll
    for (int number = 0; number < PRODUCT_ROWS; number++) {
        const int row = rows.at(number);
        T *to = absorbed + (size_t(row) * layer.heads + head) * ENTRY;
        if (number < rows.count)
            to[column] = T(sums[number]);
        if (number < rows.count && column < ROTATED / 2)
            store_floats(to + LATENT + 2 * column,
                         layer.rotated(layer.query(row, head) + layer.widths.key_width, row, column));
    }
}

__device__ uint64_t seen_in_stage(const RowSight &row, int stage)
{
    return row.seen(stage / 2) >> stage % 2 * STAGE_TOKENS & UINT32_MAX;
}

__device__ int next_seen_stage(const RowSight &row, int stage, int end)
{
    while (stage < end && !seen_in_stage(row, stage))
        stage++;
    return stage;
}

template <typename T, typename Stored>
__global__ void __launch_bounds__(THREADS) attend(LatentLayer<T, Stored> layer, const T *absorbed, Sight sight,
                                                  Results<T> results, Batch batch, Selection selection)
{
    extern __shared__ __align__(128) char memory[];
    auto &shared = *reinterpret_cast<Shared *>(memory);
    const int row = blockIdx.x, first_head = blockIdx.y * BLOCK_HEADS,
              heads = min(layer.heads - first_head, BLOCK_HEADS);
    wait_for_previous();
    if (!selection.holds_row(*batch.counts, row))
        return;

    const RowSight keys = sight.of(batch, row);
    const PartRange stages = own_part(0, keys.last_key / STAGE_TOKENS + 1);
    auto request = [&](Entries<STAGE_TOKENS> &to, int stage) {
        const int first = stage * STAGE_TOKENS;
        to.template request<T>([&](int token) { return layer.entry(keys.kv_index(min(first + token, keys.last_key))); },
                               keys.last_key + 1 - first);
        commit_requests();
    };
    int stage = next_seen_stage(keys, stages.first, stages.end);
    if (stage < stages.end) {
        const T *queries = absorbed + (size_t(row) * layer.heads + first_head) * ENTRY;
        shared.queries.template request<T>([&](int head) { return queries + min(head, heads - 1) * ENTRY; }, heads);
        request(shared.stages[0], stage);
    }

    const int warp_head = threadIdx.x % HALF_THREADS / WARP * WARP_ROWS;
    const int first_column = threadIdx.x / HALF_THREADS * (LATENT / 2);
    const float kv_scale = sight.kv_scale(KV_SCALE_KEY);
    Fragments<LATENT / 2> totals = {};
    Softmax softmax;
    softmax.max[0] = softmax.max[1] = -FLT_MAX;
    for (int side = 0, next; stage < stages.end; stage = next, side ^= 1) {
        wait_for_requests<0>();
        __syncthreads();
        if ((next = next_seen_stage(keys, stage + 1, stages.end)) < stages.end)
            request(shared.stages[side ^ 1], next);
        if (warp_head >= heads)
            continue;
        Entries<STAGE_TOKENS> &entries = shared.stages[side];
        Fragments<STAGE_TOKENS> scores = {};
        add_dots<T>(scores, shared.queries.latents, warp_head, entries.latents);
        add_dots<T>(scores, shared.queries.rotated, warp_head, entries.rotated);
        if (const uint64_t seen = seen_in_stage(keys, stage); seen != UINT32_MAX) {
            hide_unseen(scores, 0, seen);
            hide_unseen(scores, 1, seen);
        }
        softmax.weigh(scores, layer.scale * kv_scale);
        softmax.correct(totals);
        add_weighted<T>(totals, scores, entries.latents, first_column);
    }
    scale_totals(totals, kv_scale);
#pragma unroll
    for (int half = 0; half < 2; half++) {
        const int head = warp_head + row_of_half(half);
        results.store(totals, softmax, half, head < heads, row, first_head + head, first_column);
    }
}

/* A warp for each value of a head in turn. */
template <typename T>
__global__ void __launch_bounds__(THREADS)
    finish(LatentLayer<T> layer, Results<T> mixed, Batch batch, Selection selection)
{
    constexpr int PIECE = 8;
    wait_for_previous();
    const ProductRows rows(batch, selection);
    const int head = blockIdx.y, lane = threadIdx.x % WARP;
    for (int value = threadIdx.x / WARP; rows.count > 0 && value < layer.widths.value_width; value += THREADS / WARP) {
        float sums[PRODUCT_ROWS] = {};
        for (int column = lane * PIECE; column < LATENT; column += WARP * PIECE) {
            const auto weights = load_floats<PIECE>(layer.value_weights(head, value) + column);
#pragma unroll
            for (int number = 0; number < PRODUCT_ROWS; number++) {
                const auto latent = load_floats<PIECE>(mixed.output(rows.at(number), head) + column);
#pragma unroll
                for (int i = 0; i < PIECE; i++)
                    sums[number] += weights.at[i] * latent.at[i];
            }
        }
#pragma unroll
        for (int number = 0; number < PRODUCT_ROWS; number++)
            if (const float sum = warp_sum(sums[number]); lane == 0 && number < rows.count)
                layer.output(rows.at(number), head)[value] = T(sum);
    }
}

struct Workspace {
    uint16_t *absorbed;
    uint16_t *mixed;
    char *parts;
};

Workspace lay_out(const Context &context, const AttentionSpec &spec, Carver &carver)
{
    const size_t queries = size_t(context.limits.rows) * spec.query_heads;
    Workspace workspace;
    carver.carve(workspace.absorbed, queries * ENTRY);
    carver.carve(workspace.mixed, queries * LATENT);
    carver.carve(workspace.parts,
                 parts_bytes(context, spec.query_heads, DIVIDE_UP(spec.query_heads, BLOCK_HEADS), LATENT));
    return workspace;
}

bool suits_hopper(const Context &context, const AttentionSpec &spec)
{
    Error refusal;
    return !dtype_is_fp8(spec.kv_dtype) && HOPPER_LATENT_ATTENTION.supports(context, spec, &refusal);
}

bool run(const Context &context, const LatentAttentionOp &op, const Launch &step, void *memory, Linear *, Error *error)
{
    if (op.chosen_tokens && suits_hopper(context, op.spec))
        return run_hopper_over_chosen(context, op, step, memory, error);
    return run_store_entries(context, op, step, error) &&
           with_narrow_kv_types(op.out->dtype, op.spec.kv_dtype, [&](auto zero, auto stored) {
               using T = decltype(zero);
               using Stored = decltype(stored);
               Carver carver = {reinterpret_cast<uintptr_t>(memory)};
               const Workspace workspace = lay_out(context, op.spec, carver);
               const LatentLayer<T> layer(op);
               const Sight sight(op);
               const Selection selection = {step.shape.has_short, step.shape.has_long};
               const int head_blocks = DIVIDE_UP(layer.heads, BLOCK_HEADS);
               const int part_count = choose_part_count(context, step.shape, head_blocks, sight.chosen_count);
               T *absorbed = reinterpret_cast<T *>(workspace.absorbed);
               const Results<T> mixed = {reinterpret_cast<T *>(workspace.mixed), layer.heads, LATENT,
                                         reinterpret_cast<float *>(workspace.parts), part_count};
               const dim3 products(DIVIDE_UP(step.shape.rows, PRODUCT_ROWS), layer.heads);
               const Grid rows = {dim3(step.shape.rows, head_blocks, part_count), THREADS, sizeof(Shared)};
               return launch(context, absorb<T>, {products, LATENT}, error, layer, absorbed, *step.batch, selection) &&
                      launch(context, attend<T, Stored>, rows, error, LatentLayer<T, Stored>(op), absorbed, sight,
                             mixed, *step.batch, selection) &&
                      join_parts(context, mixed, step, error) &&
                      launch(context, finish<T>, {products, THREADS}, error, layer, mixed, *step.batch, selection);
           });
}

bool supports(const Context &context, const AttentionSpec &spec, Error *error)
{
    if (spec.latent.width != LATENT || spec.head_width != ROTATED)
        return error_set(error, ERROR_UNSUPPORTED,
                         "Tensor-core latent attention needs a kv_lora_rank of %d and a qk_rope_head_dim of %d, not %d "
                         "and %d.",
                         LATENT, ROTATED, spec.latent.width, spec.head_width);
    if (context.shared_bytes_max < sizeof(Shared))
        return error_set(error, ERROR_UNSUPPORTED, "Tensor-core latent attention needs %zu KiB of shared memory.",
                         sizeof(Shared) >> 10);
    return check_narrow_type(spec, error);
}

size_t workspace_bytes(const Context &context, const AttentionSpec &spec)
{
    Carver measure = {0};
    lay_out(context, spec, measure);
    return std::max(measure.next,
                    suits_hopper(context, spec) ? HOPPER_LATENT_ATTENTION.workspace_bytes(context, spec) : 0);
}

} // namespace

const AttentionBackend FLEX_LATENT_ATTENTION = {"flex_attention", supports, workspace_bytes,
                                                needs_no_plan,    nullptr,  run};
