/* Picks each row's best tokens without sorting, and keeps them in their order. A block takes a row. */
#include "kernels/cuda/flex/ranking.cuh"

namespace
{

constexpr int CHOOSE_THREADS = 1024;

/* Calls `visit(token, rank)` for this thread's tokens from `first` on, `stride` apart, at least until `end`. Loads go
 * in batches, since each takes long. */
template <typename Visit>
__device__ void for_each_rank(const uint32_t *ranks, int count, int first, int end, int stride, Visit visit)
{
    constexpr int AT_ONCE = 8;
    for (; first < end; first += AT_ONCE * stride) {
        uint32_t loaded[AT_ONCE];
#pragma unroll
        for (int i = 0; i < AT_ONCE; i++)
            loaded[i] = ranks[min(first + i * stride, count - 1)];
#pragma unroll
        for (int i = 0; i < AT_ONCE; i++)
            visit(first + i * stride, loaded[i]);
    }
}

/* The lowest rank among the best, and how many tokens of that rank are among them. */
struct Cut {
    uint32_t rank;
    int ties;
};

/* The whole block finds it, a byte at a time from the top. */
__device__ Cut find_cut(const uint32_t *ranks, int count, int wanted)
{
    constexpr int BYTE_VALUES = 256;
    __shared__ int counts[BYTE_VALUES];
    __shared__ Cut found;
    Cut cut = {0, wanted};
    for (int shift = 24; shift >= 0; shift -= 8) {
        if (threadIdx.x < BYTE_VALUES)
            counts[threadIdx.x] = 0;
        __syncthreads();
        for_each_rank(ranks, count, threadIdx.x, count, CHOOSE_THREADS, [&](int token, uint32_t rank) {
            if (const uint32_t byte = (rank ^ cut.rank) >> shift; byte < BYTE_VALUES && token < count)
                atomicAdd(&counts[byte], 1);
        });
        __syncthreads();
        if (threadIdx.x < BYTE_VALUES) {
            int above = 0;
            for (int byte = threadIdx.x + 1; byte < BYTE_VALUES; byte++)
                above += counts[byte];
            if (above < cut.ties && above + counts[threadIdx.x] >= cut.ties)
                found = {cut.rank | threadIdx.x << shift, cut.ties - above};
        }
        __syncthreads();
        cut = found;
    }
    return cut;
}

/* Each warp takes a run of the tokens, counts what it will keep, and then writes it after the earlier warps'. */
__global__ void __launch_bounds__(CHOOSE_THREADS) choose(int *out, Ranking ranking, Batch batch)
{
    constexpr int WARPS = CHOOSE_THREADS / WARP;
    __shared__ int warp_above[WARPS], warp_ties[WARPS];
    wait_for_previous();
    const Row row(batch, ranking.first_row + blockIdx.x);
    int *chosen = out + size_t(row.number) * ranking.chosen_count;
    if (row.length <= ranking.chosen_count) {
        for (int token = threadIdx.x; token < row.length; token += CHOOSE_THREADS)
            chosen[token] = row.kv_index(token);
        return;
    }
    const uint32_t *ranks = ranking.of(row.number);
    const Cut cut = find_cut(ranks, row.length, ranking.chosen_count);
    const int warp = threadIdx.x / WARP, lane = threadIdx.x % WARP, run = ROUND_UP(DIVIDE_UP(row.length, WARPS), WARP);
    int above = 0, ties = 0;
    auto go_through_run = [&](bool writes) {
        const int end = (warp + 1) * run;
        for_each_rank(ranks, row.length, warp * run + lane, end, WARP, [&](int token, uint32_t rank) {
            const bool is_own = token < min(end, row.length);
            const bool is_above = is_own && rank > cut.rank, is_tie = is_own && rank == cut.rank;
            const unsigned aboves = __ballot_sync(ALL_LANES, is_above), tied = __ballot_sync(ALL_LANES, is_tie);
            const unsigned earlier_lanes = (1U << lane) - 1;
            const int earlier_ties = ties + __popc(tied & earlier_lanes);
            if (writes && (is_above || (is_tie && earlier_ties < cut.ties)))
                chosen[above + __popc(aboves & earlier_lanes) + min(earlier_ties, cut.ties)] = token;
            above += __popc(aboves);
            ties += __popc(tied);
        });
    };
    go_through_run(false);
    if (lane == 0) {
        warp_above[warp] = above;
        warp_ties[warp] = ties;
    }
    __syncthreads();
    above = ties = 0;
    for (int earlier = 0; earlier < warp; earlier++) {
        above += warp_above[earlier];
        ties += warp_ties[earlier];
    }
    go_through_run(true);
    __syncthreads();
    for (int i = threadIdx.x; i < ranking.chosen_count; i += CHOOSE_THREADS)
        chosen[i] = row.kv_index(chosen[i]);
}

} // namespace

bool run_choose(const Context &context, const Ranking &ranking, int rows, const Batch &batch, int *out, Error *error)
{
    return launch(context, choose, {dim3(rows), CHOOSE_THREADS}, error, out, ranking, batch);
}
