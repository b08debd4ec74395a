/* Picks each row's best tokens without sorting, and keeps them in their order. A block takes a row. */
#include "kernels/cuda/attention/block_sums.cuh"
#include "kernels/cuda/flex/ranking.cuh"

namespace
{

constexpr int CHOOSE_THREADS = PLAN_THREADS;
constexpr int QUAD = 4;

using Quad = Vector<uint32_t, QUAD>;

/* Calls `visit(token, ranks)` for this thread's quads of tokens from `first` on, `stride` apart, for as long as any
 * lane's is before `end`. Past that the ranks mean nothing. Loads go in batches, since each takes long. */
template <typename Visit>
__device__ void for_each_quad(const uint32_t *ranks, int first, int end, int stride, Visit visit)
{
    constexpr int AT_ONCE = 8;
    const int warp_end = end + int(threadIdx.x % WARP * QUAD);
    for (; first < warp_end; first += AT_ONCE * stride) {
        Quad loaded[AT_ONCE];
#pragma unroll
        for (int i = 0; i < AT_ONCE; i++)
            loaded[i] = reinterpret_cast<const Quad *>(ranks)[min(first + i * stride, end - 1) / QUAD];
#pragma unroll
        for (int i = 0; i < AT_ONCE; i++)
            if (first + i * stride < warp_end)
                visit(first + i * stride, loaded[i]);
    }
}

/* The lowest rank among the best, and how many tokens of that rank are among them. */
struct Cut {
    uint32_t rank;
    int ties;
};

/* The whole block finds it, a digit at a time from the top. The last digit repeats a bit that is known by then. */
__device__ Cut find_cut(const uint32_t *ranks, int count, int wanted)
{
    constexpr int DIGIT_BITS = 11, DIGITS = 1 << DIGIT_BITS;
    static_assert(DIGITS == 2 * CHOOSE_THREADS);
    __shared__ int counts[DIGITS];
    __shared__ Cut found;
    const int own_digit = DIGITS - 1 - 2 * threadIdx.x; /* and the one below it */
    Cut cut = {0, wanted};
    uint32_t known = 0;
#pragma unroll 1
    for (int top = 32; top > 0; top -= DIGIT_BITS) {
        const int shift = max(top - DIGIT_BITS, 0);
        counts[own_digit] = counts[own_digit - 1] = 0;
        __syncthreads();
        for_each_quad(ranks, threadIdx.x * QUAD, count, CHOOSE_THREADS * QUAD, [&](int token, const Quad &quad) {
#pragma unroll
            for (int i = 0; i < QUAD; i++)
                if ((quad.at[i] & known) == cut.rank && token + i < count)
                    atomicAdd(&counts[quad.at[i] >> shift & (DIGITS - 1)], 1);
        });
        __syncthreads();
        const int higher = counts[own_digit], both = higher + counts[own_digit - 1];
        const int left = cut.ties - RunningSum().add(both);
        if (left > 0 && left <= both)
            found = left <= higher ? Cut{cut.rank | uint32_t(own_digit) << shift, left}
                                   : Cut{cut.rank | uint32_t(own_digit - 1) << shift, left - higher};
        __syncthreads();
        cut = found;
        known = ~0U << shift;
    }
    return cut;
}

/* Of some tokens, how many are above the cut and how many on it. */
struct Tally {
    int above;
    int ties;

    __device__ void add(uint32_t rank, const Cut &cut)
    {
        above += rank > cut.rank;
        ties += rank == cut.rank;
    }
};

/* Writes the kept tokens of the warp's quads, which follow those in `before`, and adds the quads to it. */
__device__ void keep_quads(int *chosen, Tally &before, const Cut &cut, const Quad &quad, int token, int end)
{
    constexpr int TIES_SHIFT = 16, ABOVE_MASK = (1 << TIES_SHIFT) - 1;
    Tally own = {};
#pragma unroll
    for (int i = 0; i < QUAD; i++)
        if (token + i < end)
            own.add(quad.at[i], cut);
    const int packed = own.above | own.ties << TIES_SHIFT, through = warp_running_sum(packed),
              earlier = through - packed;
    Tally place = {before.above + (earlier & ABOVE_MASK), before.ties + (earlier >> TIES_SHIFT)};
#pragma unroll
    for (int i = 0; i < QUAD; i++) {
        if (token + i < end && (quad.at[i] > cut.rank || (quad.at[i] == cut.rank && place.ties < cut.ties)))
            chosen[place.above + min(place.ties, cut.ties)] = token + i;
        place.add(quad.at[i], cut);
    }
    const int all = __shfl_sync(ALL_LANES, through, WARP - 1);
    before = {before.above + (all & ABOVE_MASK), before.ties + (all >> TIES_SHIFT)};
}

/* Each warp takes a run of the tokens, counts what it will keep, and then writes it after the earlier warps'. */
__global__ void __launch_bounds__(CHOOSE_THREADS) choose(int *out, Ranking ranking, Batch batch)
{
    constexpr int WARP_TOKENS = WARP * QUAD;
    const Row row(batch, ranking.first_row + blockIdx.x);
    wait_for_previous();
    int *chosen = out + size_t(row.number) * ranking.chosen_count;
    if (row.length <= ranking.chosen_count) {
        for (int token = threadIdx.x; token < row.length; token += CHOOSE_THREADS)
            chosen[token] = row.kv_index(token);
        return;
    }
    const uint32_t *ranks = ranking.of(row.number);
    const Cut cut = find_cut(ranks, row.length, ranking.chosen_count);
    const int run = ROUND_UP(DIVIDE_UP(row.length, CHOOSE_THREADS / WARP), WARP_TOKENS),
              start = threadIdx.x / WARP * run;
    const int first = start + threadIdx.x % WARP * QUAD, end = min(start + run, row.length);

    Tally own = {};
    for_each_quad(ranks, first, end, WARP_TOKENS, [&](int token, const Quad &quad) {
#pragma unroll
        for (int i = 0; i < QUAD; i++)
            if (token + i < end)
                own.add(quad.at[i], cut);
    });
    Tally before = {__shfl_sync(ALL_LANES, RunningSum().add(own.above), 0),
                    __shfl_sync(ALL_LANES, RunningSum().add(own.ties), 0)};
    for_each_quad(ranks, first, end, WARP_TOKENS,
                  [&](int token, const Quad &quad) { keep_quads(chosen, before, cut, quad, token, end); });
    __syncthreads();
    for (int i = threadIdx.x; i < ranking.chosen_count; i += CHOOSE_THREADS)
        chosen[i] = row.kv_index(chosen[i]);
}

} // namespace

bool run_choose(const Context &context, const Ranking &ranking, int rows, const Batch &batch, int *out, Error *error)
{
    return launch(context, choose, {dim3(rows), CHOOSE_THREADS}, error, out, ranking, batch);
}
