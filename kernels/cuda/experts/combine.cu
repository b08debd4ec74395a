/* The weighted sum of a row's terms, in the order of their choice. A block takes a row, and a thread eight columns. */
#include "kernels/cuda/experts/plan.cuh"

namespace
{

constexpr int PIECE = 8;
constexpr int TERMS_AT_ONCE = 8;

template <typename T>
struct Combination {
    const T *products; /* by slot */
    const T *addend;
    float *residual;
    const T *norm_weight;
    T *out; /* the sum if there is no residual, and otherwise its norm */
    int width;
    float epsilon;
};

using Values = Vector<float, PIECE>;

/* Each lane holds one term. A term of another rank is not read, so it adds zero. */
template <typename T>
__device__ void add_terms(Values &sum, const T *products, int width, int count, int own_slot, float own_weight)
{
    constexpr int LOADS = TERMS_AT_ONCE * 2 / sizeof(T);
    for (int first = 0; first < count; first += LOADS) {
        Vector<T, PIECE> values[LOADS] = {};
#pragma unroll
        for (int i = 0; i < LOADS; i++) {
            const int slot = __shfl_sync(ALL_LANES, own_slot, first + i);
            if (slot >= 0)
                values[i] = *reinterpret_cast<const Vector<T, PIECE> *>(products + size_t(slot) * width);
        }
#pragma unroll
        for (int i = 0; i < LOADS * PIECE; i++)
            sum.at[i % PIECE] = fmaf(__shfl_sync(ALL_LANES, own_weight, first + i / PIECE),
                                     float(values[i / PIECE].at[i % PIECE]), sum.at[i % PIECE]);
    }
}

template <typename T>
__global__ void __launch_bounds__(COMBINE_WIDTH_MAX / PIECE, 1)
    combine_kernel(const __grid_constant__ Combination<T> c, const __grid_constant__ ExpertPlan plan)
{
    let_next_start();
    const int lane = threadIdx.x % WARP;
    const bool is_inside = threadIdx.x * PIECE < c.width;
    const int column = is_inside ? threadIdx.x * PIECE : 0;
    const size_t at = size_t(blockIdx.x) * c.width + column;
    const int4 term = lane < plan.row_terms
                          ? __ldcg(reinterpret_cast<const int4 *>(plan.terms + blockIdx.x * plan.row_terms + lane))
                          : int4{-1};
    if (c.norm_weight)
        asm volatile("prefetch.global.L1 [%0];" ::"l"(c.norm_weight + column));
    wait_for_previous();
    for (int place = threadIdx.x; blockIdx.x == 0 && place < plan.places; place += blockDim.x)
        plan.counters[place].value = 0;

    Values sum = c.residual ? load_floats<PIECE>(c.residual + at) : Values{};
    if (c.addend) {
        const Values addend = load_floats<PIECE>(c.addend + at);
        for (int i = 0; i < PIECE; i++)
            sum.at[i] += addend.at[i];
    }
    add_terms(sum, c.products + column, c.width, plan.row_terms, term.x >= 0 ? term.y : -1, __int_as_float(term.z));
    if (c.residual && is_inside)
        store_floats(c.residual + at, sum);
    if (c.norm_weight) {
        const Values weight = load_floats<PIECE>(c.norm_weight + column);
        float squares = 0;
        for (int i = 0; i < PIECE; i++)
            squares = fmaf(sum.at[i], sum.at[i], squares);
        const float scale = rsqrtf(block_sum(is_inside ? squares : 0) / c.width + c.epsilon);
        for (int i = 0; i < PIECE; i++)
            sum.at[i] *= weight.at[i] * scale;
    }
    if (c.out && is_inside)
        store_floats(c.out + at, sum);
}

} // namespace

bool run_combine(const Context &context, const ExpertsOp &op, const ExpertPlan &plan, const void *products,
                 Error *error)
{
    const int width = op.in.values->columns;
    const ResidualUpdate update = op.out ? ResidualUpdate{} : op.update;
    return with_type(op.in.values->dtype, [&](auto type) {
        using T = decltype(type);
        const Combination<T> combination = {static_cast<const T *>(products),
                                            data_of<T>(op.addend),
                                            data_of<float>(update.residual),
                                            data_of<T>(update.norm_weight),
                                            data_of<T>(update.norm_weight ? update.out.values : op.out),
                                            width,
                                            update.out.epsilon};
        return launch(context, combine_kernel<T>, {dim3(plan.rows), dim3(ROUND_UP(width / PIECE, WARP))}, error,
                      combination, plan);
    });
}
