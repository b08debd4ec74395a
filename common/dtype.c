#include "common/dtype.h"

#include <math.h>
#include <stdint.h>
#include <string.h>

const char *dtype_name(DType dtype)
{
    static const char *const names[] = {[DTYPE_F32] = "float32",
                                        [DTYPE_F16] = "float16",
                                        [DTYPE_BF16] = "bfloat16",
                                        [DTYPE_E4M3] = "float8_e4m3fn",
                                        [DTYPE_E5M2] = "float8_e5m2"};
    return names[dtype];
}

typedef union {
    float value;
    uint32_t bits;
} Single;

static float widen_half(uint16_t half)
{
    uint32_t magnitude = half & 0x7fffu;
    Single single = {.bits = magnitude << 13};
    if (magnitude >= 0x7c00)
        single.bits |= 0x7f800000;
    else
        single.value *= 0x1p112f; /* moves the exponent's bias, and normalizes subnormals on the way */
    single.bits |= (uint32_t)(half & 0x8000) << 16;
    return single.value;
}

static uint16_t narrow_to_half(float value)
{
    uint16_t sign = signbit(value) ? 0x8000 : 0;
    Single single = {.value = fabsf(value)};
    if (isnan(value))
        return sign | 0x7e00;
    if (single.value >= 65520.0f)
        return sign | 0x7c00;
    if (single.value < 0x1p-14f)
        return sign | (uint16_t)lrintf(single.value * 0x1p24f);
    single.bits += 0xfff + (single.bits >> 13 & 1);
    return sign | (uint16_t)((single.bits >> 13) - (112 << 10));
}

static uint16_t narrow_to_bfloat(float value)
{
    uint32_t bits = (Single){.value = value}.bits;
    return (uint16_t)((isnan(value) ? bits | 0x400000 : bits + 0x7fff + (bits >> 16 & 1)) >> 16);
}

static float widen_byte(uint8_t byte, DType dtype)
{
    if (dtype == DTYPE_E5M2)
        return widen_half((uint16_t)(byte << 8));
    return (byte & 0x7f) == 0x7f ? NAN : widen_half((uint16_t)((byte & 0x80) << 8 | (byte & 0x7f) << 7)) * 256;
}

static inline uint8_t narrow_to_byte(float value, DType dtype)
{
    int fraction_bits = dtype == DTYPE_E4M3 ? 3 : 2, bias = dtype == DTYPE_E4M3 ? 7 : 15,
        lost_bits = 23 - fraction_bits;
    float largest = dtype == DTYPE_E4M3 ? 448 : 57344;
    uint32_t sign = (Single){.value = value}.bits >> 24 & 0x80;
    Single single = {.value = fabsf(value) < largest ? fabsf(value) : largest};
    /* Adding a number whose last place is the smallest subnormal does the rounding. */
    Single rounder = {.bits = (uint32_t)(128 - bias + lost_bits) << 23};
    uint32_t subnormal = (Single){.value = single.value + rounder.value}.bits;
    uint32_t rounded = single.bits + (1u << (lost_bits - 1)) - 1 + (single.bits >> lost_bits & 1);
    uint32_t normal = (rounded >> lost_bits) - ((127 - bias) << fraction_bits);
    return (uint8_t)(sign | (isnan(value) ? 0x7f : single.bits >> 23 <= (uint32_t)(127 - bias) ? subnormal : normal));
}

static inline float load(const char *at, DType dtype)
{
    float single;
    uint16_t narrow;
    if (dtype == DTYPE_F32) {
        memcpy(&single, at, sizeof single);
        return single;
    }
    if (dtype_is_fp8(dtype))
        return widen_byte((uint8_t)*at, dtype);
    memcpy(&narrow, at, sizeof narrow);
    return dtype == DTYPE_F16 ? widen_half(narrow) : (Single){.bits = (uint32_t)narrow << 16}.value;
}

static inline void store(char *at, DType dtype, float value)
{
    if (dtype == DTYPE_F32) {
        memcpy(at, &value, sizeof value);
        return;
    }
    if (dtype_is_fp8(dtype)) {
        *at = (char)narrow_to_byte(value, dtype);
        return;
    }
    uint16_t narrow = dtype == DTYPE_F16 ? narrow_to_half(value) : narrow_to_bfloat(value);
    memcpy(at, &narrow, sizeof narrow);
}

static inline __attribute__((always_inline)) void convert(char *restrict to, DType to_dtype, const char *restrict from,
                                                          DType from_dtype, size_t count)
{
    for (size_t i = 0; i < count; i++)
        store(to + i * dtype_bytes(to_dtype), to_dtype, load(from + i * dtype_bytes(from_dtype), from_dtype));
}

/* Quantizing at load takes every weight through the pairs named here, whose loops the compiler can then vectorize. */
void dtype_convert(void *to, DType to_dtype, const void *from, DType from_dtype, size_t count)
{
    if (to_dtype == from_dtype && count > 0)
        memcpy(to, from, count * dtype_bytes(to_dtype));
    else if (to_dtype == DTYPE_F32 && from_dtype == DTYPE_BF16)
        convert(to, DTYPE_F32, from, DTYPE_BF16, count);
    else if (to_dtype == DTYPE_F32 && from_dtype == DTYPE_F16)
        convert(to, DTYPE_F32, from, DTYPE_F16, count);
    else if (to_dtype == DTYPE_E4M3 && from_dtype == DTYPE_F32)
        convert(to, DTYPE_E4M3, from, DTYPE_F32, count);
    else
        convert(to, to_dtype, from, from_dtype, count);
}
