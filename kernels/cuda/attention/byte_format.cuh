/* An 8-bit KV cache, for the Hopper kernels. Whatever the model's type is, they multiply in float16, which holds every
 * value of both formats and is one instruction away from them. The scales go into the scores and the totals. */
#pragma once

#include <cuda_fp8.h>

#include "kernels/cuda/attention/layer.cuh"
#include "kernels/cuda/attention/rotation.cuh"

template <typename Stored>
constexpr bool IS_BYTE = sizeof(Stored) == 1;

/* The type in which queries, keys, weights and values reach the tensor cores. */
template <typename Stored>
using Operand = std::conditional_t<IS_BYTE<Stored>, __half, Stored>;

/* Like with_head_type, with a value of the pool's type after the model's. That is uint8_t for both 8-bit formats. */
template <typename Body>
bool with_pool_types(const AttentionOp &op, Body body)
{
    return with_head_type(op, [&](auto zero, auto width) {
        return dtype_is_fp8(op.spec.kv_dtype) ? body(zero, uint8_t(), width) : body(zero, zero, width);
    });
}

/* A HeadShare as the pool holds it. */
template <int WIDTH>
struct ByteShare {
    uint2 low, high;

    __device__ void store(uint8_t *head) const
    {
        reinterpret_cast<uint2 *>(head)[threadIdx.x % HEAD_LANES<WIDTH>] = low;
        reinterpret_cast<uint2 *>(head)[threadIdx.x % HEAD_LANES<WIDTH> + HEAD_LANES<WIDTH>] = high;
    }
};

template <__nv_fp8_interpretation_t KIND>
struct ByteCodec {
    /* Four bytes as two pairs of float16, in the same order. */
    __device__ static uint2 widen(uint32_t bytes)
    {
        uint2 pairs;
        if constexpr (KIND == __NV_E5M2) /* the top half of a float16 */
            pairs = {__byte_perm(bytes, 0, 0x1404), __byte_perm(bytes, 0, 0x3424)};
        else
            asm("{ .reg .b16 low, high; mov.b32 {low, high}, %2;"
                "cvt.rn.f16x2.e4m3x2 %0, low; cvt.rn.f16x2.e4m3x2 %1, high; }"
                : "=r"(pairs.x), "=r"(pairs.y)
                : "r"(bytes));
        return pairs;
    }

    __device__ static uint2 narrow(const Vector<float, PIECE_VALUES> &values, float factor)
    {
        auto pair = [&](int i) -> uint32_t {
            return __nv_cvt_float2_to_fp8x2({values.at[i] * factor, values.at[i + 1] * factor}, __NV_SATFINITE, KIND);
        };
        return {pair(0) | pair(2) << 16, pair(4) | pair(6) << 16};
    }
};

/* The format is a branch that all threads take alike, and not a template parameter, which would double the kernels. */
struct ByteFormat {
    const float *scales;
    bool is_e5m2;

    explicit ByteFormat(const AttentionOp &op)
        : scales(data_of<float>(op.kv_scales)), is_e5m2(op.spec.kv_dtype == DTYPE_E5M2)
    {
    }

    /* Calls `body` with a ByteCodec. */
    template <typename Body>
    __device__ auto with_codec(Body body) const
    {
        return is_e5m2 ? body(ByteCodec<__NV_E5M2>()) : body(ByteCodec<__NV_E4M3>());
    }

    template <int WIDTH>
    __device__ ByteShare<WIDTH> narrow(const FloatShare &head, float scale) const
    {
        const float inverse = __fdividef(1, scale);
        return with_codec([&](auto codec) {
            return ByteShare<WIDTH>{codec.narrow(head.low, inverse), codec.narrow(head.high, inverse)};
        });
    }
};

struct PoolScales {
    float key;
    float value;
};

/* They are weights, so they may be read before wait_for_previous(). A 16-bit pool's are constants. */
template <typename Stored>
__device__ PoolScales pool_scales(const ByteFormat &format)
{
    if (IS_BYTE<Stored> && format.scales)
        return {format.scales[KV_SCALE_KEY], format.scales[KV_SCALE_VALUE]};
    return {1, 1};
}
