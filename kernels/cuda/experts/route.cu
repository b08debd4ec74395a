/* Makes the plan. A warp routes a row, and its lanes end up holding the row's terms. Where one block holds all rows,
 * it also sorts them; otherwise a second kernel does, once every expert's count is known. */
#include "kernels/cuda/experts/plan.cuh"

namespace
{

constexpr int SORT_WARPS = 32;
constexpr int ROUTE_WARPS = 8;

static_assert(EXPERTS_PER_TOKEN_MAX <= WARP && EXPERT_GROUPS_MAX <= WARP && PLACES_MAX <= SORT_WARPS * WARP);

struct Router {
    Routing routing;
    const float *logits;
    int logits_width;
    const float *correction_bias;
    int first_expert;
    int held_experts;
    const float *squares;
    int in_parts;
    int in_width;
    float epsilon;
};

/* Keys order as their floats do, and 0 is left for entries that are out of the running. */
__device__ uint32_t key_of(float rank)
{
    const uint32_t bits = __float_as_uint(rank);
    return max(bits & 0x80000000 ? ~bits : bits | 0x80000000, 1U);
}

/* Expert `lane + i * WARP` is a lane's i-th. */
template <int COUNT>
struct Candidates {
    const Routing &routing;
    const int lane = threadIdx.x % WARP;
    float scores[COUNT];
    float ranks[COUNT];
    uint32_t keys[COUNT];

    __device__ Candidates(const Router &router, int row) : routing(router.routing)
    {
        float largest = -INFINITY, sum = 0;
#pragma unroll
        for (int i = 0; i < COUNT; i++) {
            const int expert = lane + i * WARP;
            const bool exists = expert < routing.experts;
            scores[i] = exists ? router.logits[size_t(row) * router.logits_width + expert] : -INFINITY;
            ranks[i] = exists && router.correction_bias ? router.correction_bias[expert] : 0;
            largest = fmaxf(largest, scores[i]);
        }
        largest = warp_max(largest);
#pragma unroll
        for (float &score : scores)
            sum += score = routing.uses_sigmoid ? __fdividef(1, 1 + expf(-score)) : expf(score - largest);
        const float factor = routing.uses_sigmoid ? 1 : __fdividef(1, warp_sum(sum));
#pragma unroll
        for (int i = 0; i < COUNT; i++) {
            scores[i] *= factor;
            ranks[i] += scores[i];
            keys[i] = lane + i * WARP < routing.experts ? key_of(ranks[i]) : 0;
        }
    }

    __device__ float rank_group(int first, int count) const
    {
        float best = -INFINITY, second = -INFINITY;
#pragma unroll
        for (int i = 0; i < COUNT; i++) {
            const float rank = unsigned(lane + i * WARP - first) < count ? ranks[i] : -INFINITY;
            second = fmaxf(second, fminf(best, rank));
            best = fmaxf(best, rank);
        }
        const float top = warp_max(best);
        if (!routing.ranks_groups_by_two)
            return top;
        const int winner = __ffs(__ballot_sync(ALL_LANES, best == top)) - 1;
        return top + warp_max(lane == winner ? second : best);
    }

    __device__ void close_worse_groups()
    {
        const int group_experts = routing.experts / routing.groups;
        uint32_t key = 0;
#pragma unroll 4
        for (int group = 0; group < routing.groups; group++) {
            const uint32_t found = key_of(rank_group(group * group_experts, group_experts));
            key = lane == group ? found : key;
        }
        uint32_t kept = 0;
        for (int i = 0; i < routing.kept_groups; i++) {
            const int best = __ffs(__ballot_sync(ALL_LANES, key == __reduce_max_sync(ALL_LANES, key))) - 1;
            kept |= 1U << best;
            key = lane == best ? 0 : key;
        }
#pragma unroll
        for (int i = 0; i < COUNT; i++)
            if (keys[i] && !(kept >> (lane + i * WARP) / group_experts & 1))
                keys[i] = 0;
    }

    __device__ int take_best()
    {
        uint32_t key = keys[0], expert = lane;
#pragma unroll
        for (int i = 1; i < COUNT; i++) {
            expert = keys[i] > key ? lane + i * WARP : expert;
            key = max(key, keys[i]);
        }
        const bool is_best = key == __reduce_max_sync(ALL_LANES, key);
        const int best = __reduce_min_sync(ALL_LANES, is_best ? expert : UINT32_MAX);
#pragma unroll
        for (int i = 0; i < COUNT; i++)
            keys[i] = lane + i * WARP == best ? 0 : keys[i];
        return best;
    }

    /* Each lane asks for an expert of its own. */
    __device__ float score_of(int expert) const
    {
        float score = 0;
#pragma unroll
        for (int i = 0; i < COUNT; i++) {
            const float theirs = __shfl_sync(ALL_LANES, scores[i], expert % WARP);
            score = expert / WARP == i ? theirs : score;
        }
        return score;
    }
};

/* The lane's term, but for its slot. */
template <int COUNT>
__device__ Term route_row(const Router &router, const ExpertPlan &plan, int row)
{
    const Routing &routing = router.routing;
    const int lane = threadIdx.x % WARP;
    float parts[NORM_PARTS / WARP], squares = 0;
#pragma unroll
    for (int i = 0; i < NORM_PARTS / WARP; i++)
        parts[i] = lane + i * WARP < router.in_parts ? router.squares[size_t(row) * NORM_PARTS + lane + i * WARP] : 0;

    Candidates<COUNT> candidates(router, row);
    if (routing.kept_groups < routing.groups)
        candidates.close_worse_groups();
    int expert = 0;
    for (int i = 0; i < routing.chosen; i++) {
        const int best = candidates.take_best();
        expert = lane == i ? best : expert;
    }
    const bool is_routed = lane < routing.chosen;
    const float score = candidates.score_of(expert), sum = warp_sum(is_routed ? score : 0) + 1e-20f;
#pragma unroll
    for (float part : parts)
        squares += part;
    const float scale = router.in_parts ? rsqrtf(warp_sum(squares) / router.in_width + router.epsilon) : 1;

    if (!is_routed)
        return {lane < plan.row_terms ? router.held_experts + lane - routing.chosen : -1, 0, 1, scale};
    const int place = expert - router.first_expert;
    return {unsigned(place) < router.held_experts ? place : -1, 0,
            routing.scale * (routing.renormalizes ? __fdividef(score, sum) : score), scale};
}

/* Of two counts at once: the sum over the lanes up to and including this one. */
__device__ int2 warp_scan(int2 value)
{
#pragma unroll
    for (int distance = 1; distance < WARP; distance *= 2) {
        const int x = __shfl_up_sync(ALL_LANES, value.x, distance), y = __shfl_up_sync(ALL_LANES, value.y, distance);
        if (threadIdx.x % WARP >= distance)
            value = {value.x + x, value.y + y};
    }
    return value;
}

/* Each thread brings the count of the place with its number, and a term whose slot counts from its place's first. */
__device__ void sort(const ExpertPlan &plan, int count, int row, Term term)
{
    __shared__ int2 warp_totals[SORT_WARPS];
    __shared__ int first_slots[SORT_WARPS * WARP];
    const int lane = threadIdx.x % WARP, warp = threadIdx.x / WARP;
    const int tiles = DIVIDE_UP(count, plan.tile_slots);
    const int2 ends = warp_scan({count, tiles});
    if (lane == WARP - 1)
        warp_totals[warp] = ends;
    __syncthreads();
    const int2 totals = lane < blockDim.x / WARP ? warp_totals[lane] : int2{};
    const int first_slot = __reduce_add_sync(ALL_LANES, lane < warp ? totals.x : 0) + ends.x - count;
    const int first_tile = __reduce_add_sync(ALL_LANES, lane < warp ? totals.y : 0) + ends.y - tiles;
    const int all_tiles = __reduce_add_sync(ALL_LANES, totals.y);
    first_slots[threadIdx.x] = first_slot;
    if (blockIdx.x == 0) {
        for (int i = 0, done = 0; i < tiles; i++, done += plan.tile_slots)
            plan.tiles[first_tile + i] = {int(threadIdx.x), first_slot + done, min(plan.tile_slots, count - done)};
        for (int i = all_tiles + threadIdx.x; i < plan.tiles_max; i += blockDim.x)
            plan.tiles[i] = {};
    }
    __syncthreads();
    if (term.place >= 0) {
        term.slot += first_slots[term.place];
        plan.slots[term.slot] = {row, term.scale};
    }
    if (row < plan.rows && lane < plan.row_terms)
        plan.terms[row * plan.row_terms + lane] = term;
}

/* Registers bound the rows that one block can route. Each place needs a thread too. */
template <int COUNT>
constexpr int BLOCK_ROWS_MAX = SORT_WARPS * 4 / COUNT;

/* The products start after the wait, when the SMs are empty, so that their blocks spread evenly. */
template <int COUNT>
__global__ void __launch_bounds__(BLOCK_ROWS_MAX<COUNT> *WARP, 1)
    route_and_sort_kernel(const __grid_constant__ Router router, const __grid_constant__ ExpertPlan plan)
{
    __shared__ int counts[SORT_WARPS * WARP];
    counts[threadIdx.x] = 0;
    __syncthreads();
    wait_for_previous();
    let_next_start();
    const int row = threadIdx.x / WARP;
    Term term = row < plan.rows ? route_row<COUNT>(router, plan, row) : Term{-1};
    if (term.place >= 0)
        term.slot = atomicAdd(&counts[term.place], 1);
    __syncthreads();
    sort(plan, counts[threadIdx.x], row, term);
}

template <int COUNT>
__global__ void __launch_bounds__(ROUTE_WARPS *WARP, 1)
    route_kernel(const __grid_constant__ Router router, const __grid_constant__ ExpertPlan plan)
{
    let_next_start();
    wait_for_previous();
    const int row = blockIdx.x * ROUTE_WARPS + threadIdx.x / WARP, lane = threadIdx.x % WARP;
    if (row >= plan.rows)
        return;
    Term term = route_row<COUNT>(router, plan, row);
    if (term.place >= 0)
        term.slot = atomicAdd(&plan.counters[term.place].value, 1);
    if (lane < plan.row_terms)
        plan.terms[row * plan.row_terms + lane] = term;
}

__global__ void __launch_bounds__(SORT_WARPS *WARP) sort_kernel(const __grid_constant__ ExpertPlan plan)
{
    wait_for_previous();
    let_next_start();
    const int row = blockIdx.x * SORT_WARPS + threadIdx.x / WARP, lane = threadIdx.x % WARP;
    const Term term = row < plan.rows && lane < plan.row_terms ? plan.terms[row * plan.row_terms + lane] : Term{-1};
    sort(plan, threadIdx.x < plan.places ? plan.counters[threadIdx.x].value : 0, row, term);
}

template <int COUNT>
bool launch_route(const Context &context, const Router &router, const ExpertPlan &plan, Error *error)
{
    const int threads = MAX(plan.rows * WARP, ROUND_UP(plan.places, WARP));
    if (threads <= BLOCK_ROWS_MAX<COUNT> * WARP)
        return launch(context, route_and_sort_kernel<COUNT>, {1, dim3(threads)}, error, router, plan);
    return launch(context, route_kernel<COUNT>, {dim3(DIVIDE_UP(plan.rows, ROUTE_WARPS)), ROUTE_WARPS * WARP}, error,
                  router, plan) &&
           launch(context, sort_kernel, {dim3(DIVIDE_UP(plan.rows, SORT_WARPS)), SORT_WARPS * WARP}, error, plan);
}

} // namespace

bool run_route(const Context &context, const ExpertsOp &op, const ExpertPlan &plan, int in_parts, Error *error)
{
    const Router router = {op.routing,
                           data_of<float>(op.logits),
                           op.logits->columns,
                           data_of<float>(op.correction_bias),
                           op.first_expert,
                           op.held_experts,
                           data_of<float>(op.in.squares),
                           in_parts,
                           op.in.values->columns,
                           op.in.epsilon};
    auto launch_chosen = op.routing.experts <= 4 * WARP   ? launch_route<4>
                         : op.routing.experts <= 8 * WARP ? launch_route<8>
                                                          : launch_route<EXPERTS_MAX / WARP>;
    return launch_chosen(context, router, plan, error);
}
