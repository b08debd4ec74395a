/* The values of 4-bit codes, one in each lane. */
#pragma once

#include "kernels/cpu/simd/vector.h"

/* Every difference of a code and a zero. Loading one is quicker than converting it. */
static const float RAMP[] = {-15, -14, -13, -12, -11, -10, -9, -8, -7, -6, -5, -4, -3, -2, -1, 0,
                             1,   2,   3,   4,   5,   6,   7,  8,  9,  10, 11, 12, 13, 14, 15};

#if LANES == 16

/* One vector holds all that a code can be worth, and the level has look_up. */
typedef Vector NibbleValues;

INLINE Integers load_nibbles(const void *bytes, bool upper)
{
    return load_unsigned_bytes(bytes) >> (upper ? 4 : 0);
}

INLINE NibbleValues int4_values(Vector scale, size_t zero)
{
    return load(RAMP + 15 - zero) * scale;
}

INLINE NibbleValues e2m1_values(Vector scale)
{
    return (Vector){0, 0.5F, 1, 1.5F, 2, 3, 4, 6, -0.0F, -0.5F, -1, -1.5F, -2, -3, -4, -6} * scale;
}

INLINE Vector look_up_int4(Integers codes, const NibbleValues *values)
{
    return look_up(*values, codes);
}

INLINE Vector look_up_e2m1(Integers codes, const NibbleValues *values)
{
    return look_up(*values, codes);
}

#else

typedef struct {
    Vector scale;
    Vector zero; /* times the scale */
} NibbleValues;

INLINE Integers load_nibbles(const void *bytes, bool upper)
{
    Integers pairs = load_unsigned_bytes(bytes);
    return upper ? pairs >> 4 : pairs & 15;
}

INLINE NibbleValues int4_values(Vector scale, size_t zero)
{
    return (NibbleValues){scale, splat(RAMP[15 + zero]) * scale};
}

INLINE NibbleValues e2m1_values(Vector scale)
{
    return (NibbleValues){.scale = scale};
}

/* Exact for a scale that was stored in 16 bits. A longer one leaves the rounding of `zero` in the value. */
INLINE Vector look_up_int4(Integers codes, const NibbleValues *values)
{
    return multiply_add(__builtin_convertvector(codes, Vector), values->scale, -values->zero);
}

/* With an exponent of 1/2 added, the bits read as 1/2 and 3/4 where 0 and 1/2 are meant, and rightly from 1 on. */
INLINE Vector look_up_e2m1(Integers codes, const NibbleValues *values)
{
    Vector read = (Vector)(((codes & 7) << 22) + (Integers)splat(0.5F));
    Vector magnitude = -larger(-read, 1 - 2 * read);
    return (Vector)(((Words)magnitude & 0x7fffffff) | ((Words)codes & 8) << 28) * values->scale;
}

#endif
