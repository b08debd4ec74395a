/* A product's input as E4M3. A block takes a row, whose largest value becomes the largest code. */
#include <cuda_fp8.h>

#include "kernels/cuda/quantized/quantized.cuh"

namespace
{

constexpr int THREADS = 256;
constexpr int PIECE = 8;
constexpr float LARGEST_CODE = 448;
constexpr float LEAST_SCALE = 0x1p-100f; /* for a row of zeros */

template <typename T>
__global__ void __launch_bounds__(THREADS)
    narrow_kernel(const __grid_constant__ Product p, float *scales, uint8_t *codes)
{
    __shared__ float largest_of_warp[THREADS / WARP];
    let_next_start();
    wait_for_previous();
    const T *in = static_cast<const T *>(p.in) + size_t(blockIdx.x) * p.inputs;
    float largest = 0;
#pragma unroll 4
    for (int column = threadIdx.x * PIECE; column < p.inputs; column += THREADS * PIECE)
        for (float value : load_floats<PIECE>(in + column).at)
            largest = fmaxf(largest, fabsf(value));
    largest = warp_max(largest);
    if (threadIdx.x % WARP == 0)
        largest_of_warp[threadIdx.x / WARP] = largest;
    const float norm_scale = row_scales<1>(p, blockIdx.x, 0).at[0];
    __syncthreads();
    largest = warp_max<THREADS / WARP>(largest_of_warp[threadIdx.x % (THREADS / WARP)]);

    const float scale = fmaxf(largest / LARGEST_CODE, LEAST_SCALE), inverse = 1 / scale;
    if (threadIdx.x == 0)
        scales[blockIdx.x] = scale * norm_scale;
#pragma unroll 4
    for (int column = threadIdx.x * PIECE; column < p.inputs; column += THREADS * PIECE) {
        const auto values = load_floats<PIECE>(in + column);
        Vector<__nv_fp8x2_storage_t, PIECE / 2> pairs;
#pragma unroll
        for (int i = 0; i < PIECE / 2; i++)
            pairs.at[i] = __nv_cvt_float2_to_fp8x2({values.at[2 * i] * inverse, values.at[2 * i + 1] * inverse},
                                                   __NV_SATFINITE, __NV_E4M3);
        *reinterpret_cast<decltype(pairs) *>(codes + size_t(blockIdx.x) * p.inputs + column) = pairs;
    }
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
