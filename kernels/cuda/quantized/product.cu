/* OP_LINEAR straight from the codes. Blocks with the same weights are neighbours, so all but one find them in L2. */
#include "kernels/cuda/quantized/coded_tile.cuh"

namespace
{

static_assert(SCALE_LANES == CODED_HALF_ROWS, "The threads that finish a token also find its scale.");

template <typename T, WeightCode CODE>
__global__ void __launch_bounds__(CODED_THREADS)
    coded_product_kernel(const __grid_constant__ Product p, const __grid_constant__ CodedMatrices weight)
{
    let_next_start();
    const int token_tiles = DIVIDE_UP(p.rows, CODED_TILE_TOKENS), tile = blockIdx.x / token_tiles;
    const int first_token = blockIdx.x % token_tiles * CODED_TILE_TOKENS;
    const CodedTile own = {0,
                           {half_start<CODED_TILE_ROWS>(p, tile, 0), half_start<CODED_TILE_ROWS>(p, tile, 1)},
                           min(CODED_TILE_TOKENS, p.rows - first_token)};
    const auto totals = multiply_coded_tile<T, CODE>(
        weight, own, [&](int token) { return static_cast<const T *>(p.in) + size_t(first_token + token) * p.inputs; });

    const int row = first_token + threadIdx.x / CODED_HALF_ROWS, offset = threadIdx.x % CODED_HALF_ROWS;
    const Outputs<T, CODED_TILE_ROWS, 1> outputs(p, true, row, tile, offset);
    Vector<float, 1> sums[] = {{totals.at[0]}, {totals.at[1]}};
    const float squares = warp_sum<CODED_HALF_ROWS>(outputs.finish(p, sums, row_scales<1>(p, row, 0).at[0]));
    if (p.norm_weight && row < p.rows && offset == 0)
        p.out_squares[size_t(row) * NORM_PARTS + tile] = squares;
}

} // namespace

bool run_coded_product(const Context &context, const Tensor &weight, const Product &p, Error *error)
{
    const Grid grid = {dim3(DIVIDE_UP(p.outputs, CODED_TILE_ROWS) * DIVIDE_UP(p.rows, CODED_TILE_TOKENS)),
                       CODED_THREADS};
    return with_code(weight, [&](auto type, auto code) {
        return launch(context, coded_product_kernel<decltype(type), decltype(code)::value>, grid, error, p,
                      CodedMatrices(weight));
    });
}
