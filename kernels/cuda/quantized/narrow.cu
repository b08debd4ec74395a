/* A product's input as E4M3, where its producer has not left it so. A block takes a row. */
#include "kernels/cuda/quantized/narrowing.cuh"
#include "kernels/cuda/quantized/quantized.cuh"

namespace
{

constexpr int THREADS = 256;
constexpr int PIECE = 8;

template <typename T>
__global__ void __launch_bounds__(THREADS)
    narrow_kernel(const __grid_constant__ Product p, float *scales, uint8_t *codes)
{
    let_next_start();
    wait_for_previous();
    const T *in = static_cast<const T *>(p.in) + size_t(blockIdx.x) * p.inputs;
    float largest = 0;
#pragma unroll 4
    for (int column = threadIdx.x * PIECE; column < p.inputs; column += THREADS * PIECE)
        for (float value : load_floats<PIECE>(in + column).at)
            largest = fmaxf(largest, fabsf(value));
    const float norm_scale = row_scales<1>(p, blockIdx.x, 0).at[0];
    const float scale = narrowing_scale(block_largest(largest)), inverse = 1 / scale;
    if (threadIdx.x == 0)
        scales[blockIdx.x] = scale * norm_scale;
#pragma unroll 4
    for (int column = threadIdx.x * PIECE; column < p.inputs; column += THREADS * PIECE)
        store_narrowed(codes + size_t(blockIdx.x) * p.inputs + column, load_floats<PIECE>(in + column), inverse);
}

size_t scales_bytes(int rows)
{
    return ROUND_UP(rows * sizeof(float), size_t(TENSOR_ALIGNMENT));
}

} // namespace

size_t narrowed_bytes(int rows, int inputs)
{
    return scales_bytes(rows) + size_t(rows) * inputs;
}

bool narrow_input(const Context &context, DType dtype, Product *product, void *scratch, Error *error)
{
    const Product wide = *product;
    auto *scales = static_cast<float *>(scratch);
    auto *codes = static_cast<uint8_t *>(scratch) + scales_bytes(wide.rows);
    product->in = codes;
    product->in_scales = scales;
    product->in_parts = 0;
    return with_narrow_type(dtype, [&](auto type) {
        return launch(context, narrow_kernel<decltype(type)>, {dim3(wide.rows), THREADS}, error, wide, scales, codes);
    });
}
