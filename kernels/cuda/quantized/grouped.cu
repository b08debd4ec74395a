/* The experts' grouped product straight from the codes, with gpt-oss's biases and clamped gate where the op has them.
 */
#include "kernels/cuda/quantized/coded_tile.cuh"
#include "kernels/pointwise.h"

namespace
{

__host__ __device__ int tile_outputs(const Grouped &g)
{
    return g.is_gated ? CODED_HALF_ROWS : CODED_TILE_ROWS;
}

__device__ float clamped_swiglu(float gate, float up, float limit)
{
    gate = fminf(gate, limit);
    return __fdividef(gate, 1 + __expf(-CLAMPED_SWIGLU_SLOPE * gate)) * (fmaxf(fminf(up, limit), -limit) + 1);
}

template <typename T, WeightCode CODE>
__global__ void __launch_bounds__(CODED_THREADS)
    coded_grouped_kernel(const __grid_constant__ Grouped g, const __grid_constant__ CodedMatrices weights,
                         const T *biases, float gate_limit)
{
    wait_for_previous();
    let_next_start();
    const int items = DIVIDE_UP(g.outputs, tile_outputs(g)), first_output = blockIdx.x % items * tile_outputs(g);
    const SlotTile tile = load_tile(g.plan, blockIdx.x / items);
    if (tile.slots == 0)
        return;
    const CodedTile own = {
        tile.place, {first_output, first_output + (g.is_gated ? g.outputs : CODED_HALF_ROWS)}, tile.slots};
    auto sums = multiply_coded_tile<T, CODE>(weights, own, [&](int token) {
        const int slot = tile.first_slot + token;
        return static_cast<const T *>(g.in) + size_t(g.is_gated ? g.plan.slots[slot].row : slot) * g.inputs;
    });

    const int token = threadIdx.x / CODED_HALF_ROWS, offset = threadIdx.x % CODED_HALF_ROWS,
              slot = tile.first_slot + token;
    if (token >= tile.slots)
        return;
    T *out = static_cast<T *>(g.out) + size_t(slot) * g.outputs;
#pragma unroll
    for (int half = 0; half < 2; half++) {
        const int row = own.first_rows[half] + offset;
        if (row >= weights.rows)
            break;
        const float bias = biases ? float(biases[size_t(tile.place) * weights.rows + row]) : 0;
        sums.at[half] = fmaf(sums.at[half], g.is_gated ? g.plan.slots[slot].scale : 1, bias);
        if (!g.is_gated)
            out[row] = T(sums.at[half]);
    }
    if (g.is_gated)
        out[first_output + offset] =
            T(biases ? clamped_swiglu(sums.at[0], sums.at[1], gate_limit) : swiglu(sums.at[0], sums.at[1]));
}

} // namespace

bool run_coded_grouped(const Context &context, const ExpertsOp &op, const Grouped &g, Error *error)
{
    CHECK(g.plan.tile_slots == CODED_TILE_TOKENS);
    const Tensor &weight = *(g.is_gated ? op.gate_up : op.down);
    const Grid grid = {dim3(g.plan.tiles_max * DIVIDE_UP(g.outputs, tile_outputs(g))), CODED_THREADS};
    auto run = [&](auto type, auto code) {
        using T = decltype(type);
        return launch(context, coded_grouped_kernel<T, decltype(code)::value>, grid, error, g,
                      CodedMatrices(weight, g.plan.places),
                      data_of<const T>(g.is_gated ? op.gate_up_bias : op.down_bias), op.gate_limit);
    };
    if (weight.format.code)
        return with_code(weight, run);
    return with_narrow_type(weight.dtype,
                            [&](auto type) { return run(type, std::integral_constant<WeightCode, CODE_NONE>()); });
}
