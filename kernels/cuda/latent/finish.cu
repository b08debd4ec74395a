/* Merges the parts of each query's mix of latents, and multiplies the mix by its head's value weights. A few rows take
 * one kernel for both, since a launch is most of their cost. */
#include "kernels/cuda/attention/blend.cuh"
#include "kernels/cuda/attention/shared_tile.cuh"
#include "kernels/cuda/latent/kernels.cuh"
#include "kernels/cuda/latent/octets.cuh"
#include "kernels/cuda/wgmma.cuh"

namespace
{

constexpr int MIX_THREADS = LATENT_WIDTH / 4;
constexpr int FEW_QUERIES = 128;
constexpr int FEW_OUTPUTS = 16;
constexpr int MERGE_THREADS = 512;
constexpr int MERGE_BLOCKS_PER_SM = 2;

template <typename T>
__device__ T *mix_of(const LatentPlan &plan, int row, int head)
{
    return static_cast<T *>(plan.queries) + (size_t(row) * plan.heads + head) * ENTRY_WIDTH;
}

template <int AT_ONCE>
__device__ Vector<float, 4> merged(const LatentPlan &plan, RowParts parts, int head, int offset)
{
    Blend blend;
    blend.add_parts<LATENT_WIDTH, AT_ONCE>(plan, parts.first_part + head * parts.splits, parts.splits,
                                           wide_offset(offset));
    return blend.result();
}

/* A block makes FEW_OUTPUTS of one query's outputs. A thread has four columns of the mix. */
template <typename T>
__global__ void __launch_bounds__(MIX_THREADS) finish_few(LatentLayer<T> layer, LatentPlan plan, Batch batch)
{
    __shared__ float warp_sums[MIX_THREADS / WARP][FEW_OUTPUTS];
    const int first_output = blockIdx.x * FEW_OUTPUTS, head = blockIdx.y, row = blockIdx.z, offset = threadIdx.x * 4;
    let_next_start();
    Vector<float, 2> weights[FEW_OUTPUTS][2];
#pragma unroll
    for (int i = 0; i < FEW_OUTPUTS * 2; i++) {
        auto &pair = weights[i / 2][i % 2];
        pair = load_floats<2>(layer.value_weights(head, first_output + i / 2) + octet_column(offset + i % 2 * 2));
    }
    const bool is_absorbed = plan.absorbed.holds_row(*batch.counts, row);
    const RowParts parts = plan.row_parts[row];
#pragma unroll
    for (auto &pairs : weights) /* or the loads would sink below the wait */
        asm volatile("" : "+f"(pairs[0].at[0]), "+f"(pairs[1].at[0]));
    wait_for_previous();
    if (!is_absorbed)
        return;

    const auto mix =
        parts.splits > 1 ? merged<12>(plan, parts, head, offset) : load_floats<4>(mix_of<T>(plan, row, head) + offset);
#pragma unroll
    for (int output = 0; output < FEW_OUTPUTS; output++) {
        float sum = 0;
#pragma unroll
        for (int i = 0; i < 4; i++)
            sum += mix.at[i] * weights[output][i / 2].at[i % 2];
        sum = warp_sum(sum);
        if (threadIdx.x % WARP == 0)
            warp_sums[threadIdx.x / WARP][output] = sum;
    }
    __syncthreads();
    if (threadIdx.x < FEW_OUTPUTS) {
        float sum = 0;
        for (const auto &sums : warp_sums)
            sum += sums[threadIdx.x];
        layer.output(row, head)[first_output + threadIdx.x] = T(sum);
    }
}

template <typename T>
__global__ void __launch_bounds__(MERGE_THREADS) merge(LatentPlan plan)
{
    constexpr int BLOCK_MIXES = MERGE_THREADS / MIX_THREADS;
    let_next_start();
    const int queries = plan.counts->split_rows * plan.heads, offset = threadIdx.x % MIX_THREADS * 4;
    wait_for_previous();
    for (int i = blockIdx.x * BLOCK_MIXES + threadIdx.x / MIX_THREADS; i < queries; i += gridDim.x * BLOCK_MIXES) {
        const int row = plan.split_rows[i / plan.heads], head = i % plan.heads;
        store_floats(mix_of<T>(plan, row, head) + offset, merged<4>(plan, plan.row_parts[row], head, offset));
    }
}

/* A block makes OUTPUTS of one head's outputs, for 16 rows to a warp. */
template <typename T, int OUTPUTS, int WARPS>
__global__ void __launch_bounds__(WARPS *WARP)
    finish([[maybe_unused]] LatentLayer<T> layer, [[maybe_unused]] LatentPlan plan, [[maybe_unused]] Batch batch)
{
#if COMPILING_FOR_HOPPER
    extern __shared__ __align__(1024) char memory[];
    auto &weights = *reinterpret_cast<SharedTile<OUTPUTS, LATENT_WIDTH> *>(memory);
    const int first_output = blockIdx.x * OUTPUTS, head = blockIdx.y;
    let_next_start();
    weights.template request<WARPS * WARP>([&](int i) { return layer.value_weights(head, first_output + i); }, OUTPUTS,
                                           read_again_policy());
    commit_requests();
    const BatchCounts counts = *batch.counts;
    const int block_row = plan.absorbed.first_row(counts) + blockIdx.z * WARPS * WARP_ROWS;
    const int first_row = block_row + threadIdx.x / WARP * WARP_ROWS, end_row = plan.absorbed.end_row(counts);
    wait_for_previous();
    if (block_row >= end_row)
        return wait_for_requests<0>();

    uint32_t mixes[LATENT_WIDTH / 16][4];
#pragma unroll
    for (int half = 0; half < 2; half++)
        load_octets(mixes, half, mix_of<T>(plan, min(first_row + lane_row(half), end_row - 1), head));
    wait_for_requests<0>();
    fence_async_proxy();
    __syncthreads();

    Fragments<OUTPUTS> sums;
#pragma unroll
    for (auto &operand : mixes)
        wgmma_pin(operand);
    wgmma_begin();
#pragma unroll
    for (int step = 0; step < LATENT_WIDTH / 16; step++)
        wgmma<T>(flat(sums), mixes[step], wgmma_operand(weights.bands[step / 4]) + step % 4 * 2, step > 0);
    wgmma_commit();
    wgmma_wait<0>();
    wgmma_pin(flat(sums));
#pragma unroll
    for (int half = 0; half < 2; half++)
        store_narrow(layer.output(first_row + lane_row(half), head) + first_output, sums, half, true,
                     first_row + lane_row(half) < end_row);
#endif
}

template <typename T, int OUTPUTS, int WARPS>
bool launch_finish(const LatentStep &step, Error *error)
{
    const dim3 blocks(VALUE_WIDTH / OUTPUTS, step.plan.heads, DIVIDE_UP(step.absorbed_rows, WARPS * WARP_ROWS));
    return launch(step.context, finish<T, OUTPUTS, WARPS>,
                  {blocks, WARPS * WARP, sizeof(SharedTile<OUTPUTS, LATENT_WIDTH>)}, error, LatentLayer<T>(step.op),
                  step.plan, step.batch);
}

} // namespace

bool run_finish(const LatentStep &step, Error *error)
{
    return with_narrow_type(step.op.spec.kv_dtype, [&](auto zero) {
        using T = decltype(zero);
        const Context &context = step.context;
        const LatentPlan &plan = step.plan;
        if (step.absorbed_rows * plan.heads <= FEW_QUERIES && !context.deterministic) {
            const dim3 blocks(VALUE_WIDTH / FEW_OUTPUTS, plan.heads, step.absorbed_rows);
            return launch(context, finish_few<T>, {blocks, MIX_THREADS}, error, LatentLayer<T>(step.op), plan,
                          step.batch);
        }
        if (plan.splits_keys &&
            !launch(context, merge<T>, {dim3(MERGE_BLOCKS_PER_SM * context.sm_count), MERGE_THREADS}, error, plan))
            return false;
        return step.has_many_queries(8 * WARP_ROWS) ? launch_finish<T, 128, 8>(step, error)
                                                    : launch_finish<T, 32, 4>(step, error);
    });
}
