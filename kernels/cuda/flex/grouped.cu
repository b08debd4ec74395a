/* Grouped-query attention under any Sight, on any card. A block takes 64 of one sequence's queries that share a KV
 * head, row by row, and goes through the keys a page at a time. It skips a page that none of them sees, and does not
 * mask one that a row sees whole. Keys arrive while the values before them are used, and values while their keys are.
 */
#include "kernels/cuda/attention/byte_kv.cuh"
#include "kernels/cuda/attention/reference.cuh"
#include "kernels/cuda/attention/tensor_cores.cuh"
#include "kernels/cuda/flex/flex.cuh"
#include "kernels/cuda/flex/grouped.cuh"
#include "kernels/cuda/flex/parts.cuh"

namespace
{

constexpr int TILE_QUERIES = 64;
constexpr int TEAM_THREADS = TILE_QUERIES / WARP_ROWS * WARP;

/* The widest heads' totals do not fit one warp's registers. Two teams then each work out the scores, and add up half of
 * the columns. */
template <int WIDTH>
constexpr int TEAM_COLUMNS = MIN(WIDTH, 128);
template <int WIDTH>
constexpr int THREADS = WIDTH / TEAM_COLUMNS<WIDTH> *TEAM_THREADS;

template <int WIDTH>
struct Shared {
    SharedTile<TILE_QUERIES, WIDTH> queries;
    SharedTile<PAGE_TOKENS, WIDTH> keys, values;
};

using Tile = QueryTile<TILE_QUERIES>;

/* The whole block calls this. Without a block mask, some row sees each page of the tile's range. */
__device__ int next_seen_page(const RowSight (&rows)[2], int page, int end)
{
    while (rows[0].words && page < end && !__syncthreads_or((rows[0].seen(page) | rows[1].seen(page)) != 0))
        page++;
    return page;
}

template <int COUNT>
__device__ void weigh(float (&scores)[COUNT][4], Softmax &softmax, const Sight &sight, const RowSight (&rows)[2],
                      int page, float scale)
{
    if (sight.soft_cap > 0) {
        cap_scores(scores, scale, sight.soft_cap);
        scale = 1;
    }
#pragma unroll
    for (int half = 0; half < 2; half++)
        if (const uint64_t seen = rows[half].seen(page); seen != UINT64_MAX)
            hide_unseen(scores, half, seen);
    softmax.weigh(scores, scale);
}

template <typename T, typename Stored, int WIDTH>
__global__ void __launch_bounds__(THREADS<WIDTH>, 1)
    attend(Layer<T, Stored> layer, Sight sight, Results<T> results, Batch batch, Selection selection)
{
    extern __shared__ __align__(128) char memory[];
    auto &shared = *reinterpret_cast<Shared<WIDTH> *>(memory);
    wait_for_previous();
    const Tile tile = Tile::find(batch, selection, layer.query_heads / layer.kv_heads);
    if (tile.query_count <= 0)
        return;

    const int warp_query = threadIdx.x % TEAM_THREADS / WARP * WARP_ROWS;
    const int first_column = threadIdx.x / TEAM_THREADS * TEAM_COLUMNS<WIDTH>;
    const bool has_queries = warp_query < tile.query_count;
    RowSight rows[2];
    Softmax softmax;
#pragma unroll
    for (int half = 0; half < 2; half++) {
        const int query = warp_query + row_of_half(half);
        rows[half] = sight.of(batch, tile.sequence, tile.row(query));
        /* The sink counts once: in the first part, and in one of its row's four lanes. */
        softmax.max[half] = blockIdx.z == 0 ? sight.first_max(tile.head(query)) : -FLT_MAX;
        softmax.lane_sum[half] = sight.sinks && blockIdx.z == 0 && threadIdx.x % 4 == 0;
    }
    const PartRange pages = own_part(sight.of(batch, tile.sequence, tile.row(0)).first_key / PAGE_TOKENS,
                                     sight.of(batch, tile.sequence, tile.row(TILE_QUERIES)).last_key / PAGE_TOKENS + 1);

    const uint64_t policy = read_again_policy();
    auto request = [&](SharedTile<PAGE_TOKENS, WIDTH> &to, int page, int plane) {
        const Stored *from = layer.cached(rows[0].pages[page], plane);
        request_as<T, THREADS<WIDTH>>(
            to, [&](int token) { return from + token * WIDTH; }, tile.sequence.kv_length - page * PAGE_TOKENS, policy);
        commit_requests();
    };
    int page = next_seen_page(rows, pages.first, pages.end);
    if (page < pages.end) {
        shared.queries.template request<THREADS<WIDTH>>(
            [&](int query) { return layer.input(tile.row(query), tile.head(query)); }, TILE_QUERIES, policy);
        request(shared.keys, page, blockIdx.y);
    }

    const float scale = layer.scale * sight.kv_scale(KV_SCALE_KEY);
    Fragments<TEAM_COLUMNS<WIDTH>> totals = {};
    while (page < pages.end) {
        wait_for_requests<0>();
        __syncthreads();
        request(shared.values, page, layer.kv_heads + blockIdx.y);
        Fragments<PAGE_TOKENS> scores = {};
        if (has_queries)
            add_dots<T>(scores, shared.queries, warp_query, shared.keys);

        const int next_page = next_seen_page(rows, page + 1, pages.end);
        wait_for_requests<0>();
        __syncthreads();
        if (next_page < pages.end)
            request(shared.keys, next_page, blockIdx.y);
        if (has_queries) {
            weigh(scores, softmax, sight, rows, page, scale);
            softmax.correct(totals);
            add_weighted<T>(totals, scores, shared.values, first_column);
        }
        page = next_page;
    }
    scale_totals(totals, sight.kv_scale(KV_SCALE_VALUE));
#pragma unroll
    for (int half = 0; half < 2; half++) {
        const int query = warp_query + row_of_half(half);
        results.store(totals, softmax, half, query < tile.query_count, tile.row(query), tile.head(query), first_column);
    }
}

template <typename T, typename Stored, int WIDTH>
bool launch_attend(const Context &context, const AttentionOp &op, const Launch &step, Selection selection,
                   void *workspace, Error *error)
{
    const AttentionSpec &spec = op.spec;
    const int part_count = choose_part_count(context, step.shape, spec.kv_heads, spec.window_tokens);
    const int rows = selection.has_long ? step.shape.rows : MIN(step.shape.rows, context.limits.slots);
    const Results<T> results = {data_of<T>(op.out), spec.query_heads, WIDTH, static_cast<float *>(workspace),
                                part_count};
    const Grid grid = {dim3(Tile::count(context, spec, rows), spec.kv_heads, part_count), THREADS<WIDTH>,
                       sizeof(Shared<WIDTH>)};
    return launch(context, attend<T, Stored, WIDTH>, grid, error, Layer<T, Stored>(op), Sight(op), results, *step.batch,
                  selection) &&
           join_parts(context, results, step, error);
}

bool run(const Context &context, const AttentionOp &op, const Launch &step, void *workspace, Error *error)
{
    const bool prefills = step.shape.has_long && flex_prefill_serves(context, op.spec);
    const Selection rest = {step.shape.has_short, step.shape.has_long && !prefills};
    if (!run_flex_rotate(context, op, step, error) || (prefills && !run_flex_prefill(context, op, step, error)))
        return false;
    return !rest.any() || with_narrow_kv_types(op.out->dtype, op.spec.kv_dtype, [&](auto zero, auto stored) {
        using T = decltype(zero);
        using Stored = decltype(stored);
        const int width = op.spec.head_width;
        const auto launcher = width == 64    ? launch_attend<T, Stored, 64>
                              : width == 128 ? launch_attend<T, Stored, 128>
                                             : launch_attend<T, Stored, 256>;
        return launcher(context, op, step, rest, workspace, error);
    });
}

bool supports(const Context &, const AttentionSpec &spec, Error *error)
{
    if (spec.head_width != 64 && spec.head_width != 128 && spec.head_width != 256)
        return error_set(error, ERROR_UNSUPPORTED,
                         "Tensor-core attention needs heads of 64, 128 or 256 values, not %d.", spec.head_width);
    return check_narrow_type(spec, error);
}

size_t workspace_bytes(const Context &context, const AttentionSpec &spec)
{
    return parts_bytes(context, spec.query_heads, spec.kv_heads, spec.head_width);
}

} // namespace

const AttentionBackend FLEX_ATTENTION = {"flex_attention", supports, workspace_bytes, needs_no_plan, run};
