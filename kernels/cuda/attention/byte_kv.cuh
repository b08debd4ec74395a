/* An 8-bit KV cache, for the reference and flex kernels. They read its values as they are, and make up for its scales
 * in the scores and in the results. */
#pragma once

#include <cuda_fp8.h>

#include "kernels/cuda/attention/shared_tile.cuh"

/* Calls `body` with a value of the activations' 16-bit type, and one of the pool's. */
template <typename Body>
bool with_narrow_kv_types(DType activations, DType kv, Body body)
{
    return with_narrow_type(activations, [&](auto zero) {
        return kv == DTYPE_E4M3   ? body(zero, __nv_fp8_e4m3())
               : kv == DTYPE_E5M2 ? body(zero, __nv_fp8_e5m2())
                                  : body(zero, zero);
    });
}

template <typename Body>
bool with_kv_types(DType activations, DType kv, Body body)
{
    return kv == DTYPE_F32 ? body(float(), float()) : with_narrow_kv_types(activations, kv, body);
}

/* Like SharedTile::request, but bytes are widened to T on their way, and have arrived when it returns. */
template <typename T, int THREADS, int ROWS, int WIDTH, typename RowAddress>
__device__ void request_as(SharedTile<ROWS, WIDTH> &tile, RowAddress row_address, int valid_rows, uint64_t policy)
{
    using Stored = std::remove_const_t<std::remove_pointer_t<decltype(row_address(0))>>;
    if constexpr (sizeof(Stored) > 1) {
        tile.template request<THREADS>(row_address, valid_rows, policy);
    } else {
        constexpr int PIECES = SharedTile<ROWS, WIDTH>::PIECES, PASS_ROWS = THREADS / PIECES;
        const int first_row = threadIdx.x % THREADS / PIECES, number = threadIdx.x % PIECES;
        /* All the loads come first, so that they are in flight together. */
        uint2 loaded[ROWS / PASS_ROWS] = {};
#pragma unroll
        for (int i = 0; i < ROWS / PASS_ROWS; i++)
            if (const int row = first_row + i * PASS_ROWS; row < valid_rows)
                loaded[i] = reinterpret_cast<const uint2 *>(row_address(row))[number];
#pragma unroll
        for (int i = 0; i < ROWS / PASS_ROWS; i++) {
            constexpr auto KIND = std::is_same_v<Stored, __nv_fp8_e4m3> ? __NV_E4M3 : __NV_E5M2;
            auto widen = [](uint32_t two_bytes) {
                const float2 values = __half22float2(__half2(__nv_cvt_fp8x2_to_halfraw2(uint16_t(two_bytes), KIND)));
                return pack_pair<T>(values.x, values.y);
            };
            tile.piece(first_row + i * PASS_ROWS, number) = {widen(loaded[i].x), widen(loaded[i].x >> 16),
                                                             widen(loaded[i].y), widen(loaded[i].y >> 16)};
        }
    }
}
