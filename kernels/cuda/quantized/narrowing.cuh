/* Rounding activations to E4M3. The largest of the values that share a scale becomes the largest code. */
#pragma once

#include <cuda_fp8.h>

#include "kernels/cuda/instructions.cuh"

__device__ inline float narrowing_scale(float largest)
{
    /* Zeros get the least scale, which is not so small that a sum overflows when it is counted in such units. */
    constexpr float LARGEST_CODE = 448, LEAST_SCALE = 0x1p-60f;
    return fmaxf(largest / LARGEST_CODE, LEAST_SCALE);
}

/* Two codes, the first in the low byte. */
__device__ inline uint16_t narrow_pair(float first, float second, float inverse_scale)
{
    return __nv_cvt_float2_to_fp8x2({first * inverse_scale, second * inverse_scale}, __NV_SATFINITE, __NV_E4M3);
}

template <int COUNT>
__device__ inline void store_narrowed(uint8_t *to, const Vector<float, COUNT> &values, float inverse_scale)
{
    Vector<uint16_t, COUNT / 2> pairs;
#pragma unroll
    for (int i = 0; i < COUNT / 2; i++)
        pairs.at[i] = narrow_pair(values.at[2 * i], values.at[2 * i + 1], inverse_scale);
    *reinterpret_cast<decltype(pairs) *>(to) = pairs;
}
