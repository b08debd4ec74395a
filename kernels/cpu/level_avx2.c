/* The routines for AVX2 with FMA and F16C: 16 registers of 8 floats. */
#define LEVEL_ROUTINES avx2_routines
#define LEVEL_NAME "AVX2"
#define LANES 8
#define LINEAR_TILE_ROWS 3
#define LINEAR_TILE_OUTPUTS 4
#define ATTEND_TILE_VECTORS 2

#include <immintrin.h>

#include "kernels/cpu/simd/types.h"

INLINE Vector multiply_add(Vector a, Vector b, Vector c)
{
    return _mm256_fmadd_ps(a, b, c);
}

INLINE Vector larger(Vector a, Vector b)
{
    return _mm256_max_ps(a, b);
}

INLINE bool any_above(Vector a, Vector b)
{
    return _mm256_movemask_ps(_mm256_cmp_ps(a, b, _CMP_GT_OQ));
}

INLINE Words load_shorts(const void *from)
{
    return (Words)_mm256_cvtepu16_epi32(_mm_loadu_si128(from));
}

INLINE Shorts load_bytes_as_shorts(const void *from)
{
    return (Shorts)_mm_cvtepi8_epi16(_mm_loadl_epi64(from));
}

INLINE Integers load_bytes(const void *from)
{
    return (Integers)_mm256_cvtepi8_epi32(_mm_loadl_epi64(from));
}

INLINE Integers load_unsigned_bytes(const void *from)
{
    return (Integers)_mm256_cvtepu8_epi32(_mm_loadl_epi64(from));
}

INLINE Vector load_f16(const void *from)
{
    return _mm256_cvtph_ps(_mm_loadu_si128(from));
}

INLINE void transpose(Vector rows[LANES])
{
    Vector pairs[LANES], quads[LANES];
    UNROLL
    for (int i = 0; i < LANES; i += 2) {
        pairs[i] = _mm256_unpacklo_ps(rows[i], rows[i + 1]);
        pairs[i + 1] = _mm256_unpackhi_ps(rows[i], rows[i + 1]);
    }
    UNROLL
    for (int i = 0; i < LANES; i += 2) {
        int first = (i & 4) + (i >> 1 & 1);
        quads[i] = _mm256_shuffle_ps(pairs[first], pairs[first + 2], 0x44);
        quads[i + 1] = _mm256_shuffle_ps(pairs[first], pairs[first + 2], 0xee);
    }
    UNROLL
    for (int i = 0; i < 4; i++) {
        rows[i] = _mm256_permute2f128_ps(quads[i], quads[i + 4], 0x20);
        rows[i + 4] = _mm256_permute2f128_ps(quads[i], quads[i + 4], 0x31);
    }
}

INLINE Quad sum_four(Vector a, Vector b, Vector c, Vector d)
{
    __m256 halves = _mm256_hadd_ps(_mm256_hadd_ps(a, b), _mm256_hadd_ps(c, d));
    return _mm256_castps256_ps128(halves) + _mm256_extractf128_ps(halves, 1);
}

#include "kernels/cpu/simd/routines.h"
