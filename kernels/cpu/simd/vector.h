/* What every level builds alike from its primitives. */
#pragma once

#include <math.h>

#include "common/arithmetic.h"
#include "common/dtype.h"
#include "kernels/cpu/simd/types.h"

/* Calls `function` with the dtype as a constant last argument, so that each dtype gets a loop of its own. */
#define WITH_DTYPE(dtype, function, ...)                        \
    ((dtype) == DTYPE_BF16  ? function(__VA_ARGS__, DTYPE_BF16) \
     : (dtype) == DTYPE_F16 ? function(__VA_ARGS__, DTYPE_F16)  \
                            : function(__VA_ARGS__, DTYPE_F32))

#define WITH_KV_DTYPE(dtype, function, ...)                      \
    ((dtype) == DTYPE_E4M3   ? function(__VA_ARGS__, DTYPE_E4M3) \
     : (dtype) == DTYPE_E5M2 ? function(__VA_ARGS__, DTYPE_E5M2) \
                             : WITH_DTYPE(dtype, function, __VA_ARGS__))

INLINE Vector splat(float value)
{
    return value - (Vector){0};
}

INLINE Integers lane_numbers(void)
{
    Integers numbers = {0};
    UNROLL
    for (int i = 0; i < LANES; i++)
        numbers[i] = i;
    return numbers;
}

INLINE Vector load(const void *from)
{
    Vector vector;
    memcpy(&vector, from, sizeof vector);
    return vector;
}

INLINE void store(float *to, Vector vector)
{
    memcpy(to, &vector, sizeof vector);
}

INLINE const void *element(const void *array, size_t index, DType dtype)
{
    return (const char *)array + index * dtype_bytes(dtype);
}

enum {
    E4M3_FROM_HALF = 256,
};

/* With a zero put above its exponent, an E4M3 is a float16 that is E4M3_FROM_HALF times too small. NaN becomes 480. */
INLINE Vector load_e4m3_as_half(const void *from)
{
    Shorts halves = load_bytes_as_shorts(from) * 128 & ~0x4000;
    return load_f16(&halves);
}

INLINE Vector load_as(const void *from, DType dtype)
{
    if (dtype == DTYPE_E4M3)
        return load_e4m3_as_half(from) * (float)E4M3_FROM_HALF;
    if (dtype == DTYPE_E5M2) {
        Shorts halves = load_bytes_as_shorts(from) * 256;
        return load_f16(&halves);
    }
    return dtype == DTYPE_BF16 ? (Vector)(load_shorts(from) << 16) : dtype == DTYPE_F16 ? load_f16(from) : load(from);
}

/* The even (0) or the odd (1) elements of a vector that holds pairs of bf16. */
INLINE Vector widen_pairs(Vector pairs, int half)
{
    return (Vector)(half ? (Words)pairs & 0xffff0000 : (Words)pairs << 16);
}

/* The vector at `index` of an array of `count`, with zeros for what lies past the end. */
INLINE Vector load_within(const void *array, int32_t index, int32_t count, DType dtype)
{
    if (__builtin_expect(count - index >= LANES, 1))
        return load_as(element(array, index, dtype), dtype);
    float padded[LANES] = {0};
    if (index < count)
        memcpy(padded, element(array, index, dtype), (count - index) * dtype_bytes(dtype));
    return load_as(padded, dtype);
}

INLINE Vector load_floats(const float *array, int32_t index, int32_t count)
{
    return load_within(array, index, count, DTYPE_F32);
}

INLINE void store_within(float *array, int32_t index, int32_t count, Vector vector)
{
    if (__builtin_expect(count - index >= LANES, 1)) {
        store(array + index, vector);
        return;
    }
    float lanes[LANES];
    store(lanes, vector);
    memcpy(array + index, lanes, (count - index) * sizeof(float));
}

INLINE float sum_lanes(Vector vector)
{
    return sum_four(vector, vector, vector, vector)[0];
}

INLINE float largest_lane(Vector vector)
{
    Quad quads[LANES / 4];
    memcpy(quads, &vector, sizeof vector);
    Quad best = quads[0];
    UNROLL
    for (int i = 1; i < LANES / 4; i++) {
        QuadMask above = quads[i] > best;
        best = (Quad)((above & (QuadMask)quads[i]) | (~above & (QuadMask)best));
    }
    float low = MAX(best[0], best[1]), high = MAX(best[2], best[3]);
    return MAX(low, high);
}

/* For x <= 0, within 2 units in the last place. It is exactly 1 at 0, and exactly 0 where it would be subnormal. */
INLINE Vector exponential(Vector x)
{
    const float rounder = 0x1.8p23f; /* adding it leaves the nearest integer in the low bits */
    Vector shifted = multiply_add(x, splat((float)M_LOG2E), splat(rounder)), power = shifted - rounder;
    /* ln 2 in two parts, the first so short that its product with the power is exact */
    Vector rest = multiply_add(power, splat(-0x1.62e4p-1f), x);
    rest = multiply_add(power, splat(-0x1.7f7d1cp-20f), rest);

    static const float taylor[] = {1.0f / 720, 1.0f / 120, 1.0f / 24, 1.0f / 6, 1.0f / 2, 1, 1};
    Vector series = splat(1.0f / 5040);
    UNROLL
    for (int i = 0; i < 7; i++)
        series = multiply_add(series, rest, splat(taylor[i]));
    return choose(x < -87.0f, splat(0), series * (Vector)(((Words)shifted + 127) << 23));
}

/* Within 2e-7, which is not relative. */
INLINE Vector hyperbolic_tangent(Vector x)
{
    Vector decay = exponential(choose(x < 0, x, -x) * 2), size = (1 - decay) / (1 + decay);
    return choose(x < 0, -size, size);
}

INLINE Vector sigmoid(Vector x)
{
    Vector decay = exponential(-larger(x, -x));
    return choose(x < 0, decay, splat(1)) / (1 + decay);
}
