#include "common/dtype.h"

#include <math.h>
#include <stdint.h>
#include <string.h>

const char *dtype_name(DType dtype)
{
    static const char *const names[] = {[DTYPE_F32] = "float32", [DTYPE_F16] = "float16", [DTYPE_BF16] = "bfloat16"};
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

static float load(const char *at, DType dtype)
{
    float single;
    uint16_t narrow;
    if (dtype == DTYPE_F32) {
        memcpy(&single, at, sizeof single);
        return single;
    }
    memcpy(&narrow, at, sizeof narrow);
    return dtype == DTYPE_F16 ? widen_half(narrow) : (Single){.bits = (uint32_t)narrow << 16}.value;
}

static void store(char *at, DType dtype, float value)
{
    if (dtype == DTYPE_F32) {
        memcpy(at, &value, sizeof value);
        return;
    }
    uint16_t narrow = dtype == DTYPE_F16 ? narrow_to_half(value) : narrow_to_bfloat(value);
    memcpy(at, &narrow, sizeof narrow);
}

void dtype_convert(void *to, DType to_dtype, const void *from, DType from_dtype, size_t count)
{
    size_t to_bytes = dtype_bytes(to_dtype), from_bytes = dtype_bytes(from_dtype);
    if (to_dtype == from_dtype && count > 0) {
        memcpy(to, from, count * to_bytes);
        return;
    }
    for (size_t i = 0; i < count; i++)
        store((char *)to + i * to_bytes, to_dtype, load((const char *)from + i * from_bytes, from_dtype));
}
