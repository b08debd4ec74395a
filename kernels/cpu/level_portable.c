/* The routines for any processor, in vectors that the compiler maps to SSE2, NEON or plain code. */
#define LEVEL_ROUTINES portable_routines
#define LEVEL_NAME "portable"
#define LANES 4
#define LINEAR_TILE_ROWS 2
#define LINEAR_TILE_OUTPUTS 4
#define ATTEND_TILE_VECTORS 2

#include "kernels/cpu/simd/types.h"

INLINE Vector multiply_add(Vector a, Vector b, Vector c)
{
    return a * b + c;
}

INLINE Vector larger(Vector a, Vector b)
{
    return choose(a > b, a, b);
}

INLINE bool any_above(Vector a, Vector b)
{
    Integers above = a > b;
    return above[0] | above[1] | above[2] | above[3];
}

INLINE Words load_shorts(const void *from)
{
    uint16_t shorts[LANES];
    memcpy(shorts, from, sizeof shorts);
    return (Words){shorts[0], shorts[1], shorts[2], shorts[3]};
}

INLINE Shorts load_bytes_as_shorts(const void *from)
{
    const int8_t *bytes = from;
    return (Shorts){bytes[0], bytes[1], bytes[2], bytes[3]};
}

INLINE Integers load_bytes(const void *from)
{
    const int8_t *bytes = from;
    return (Integers){bytes[0], bytes[1], bytes[2], bytes[3]};
}

INLINE Integers load_unsigned_bytes(const void *from)
{
    const uint8_t *bytes = from;
    return (Integers){bytes[0], bytes[1], bytes[2], bytes[3]};
}

INLINE Vector load_f16(const void *from)
{
    Words half = load_shorts(from), magnitude = half & 0x7fff;
    Vector finite = (Vector)(magnitude << 13) * 0x1p112f; /* moves the exponent's bias */
    return (Vector)((Words)finite | ((Words)(magnitude >= 0x7c00) & 0x7f800000) | (half & 0x8000) << 16);
}

INLINE void transpose(Vector rows[LANES])
{
    Vector a = rows[0], b = rows[1], c = rows[2], d = rows[3];
    UNROLL
    for (int i = 0; i < LANES; i++)
        rows[i] = (Vector){a[i], b[i], c[i], d[i]};
}

INLINE Quad sum_four(Vector a, Vector b, Vector c, Vector d)
{
    Vector rows[LANES] = {a, b, c, d};
    transpose(rows);
    return (rows[0] + rows[1]) + (rows[2] + rows[3]);
}

#include "kernels/cpu/simd/routines.h"
