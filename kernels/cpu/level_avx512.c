/* The routines for AVX-512 (F, BW, DQ and VL): 32 registers of 16 floats. */
#define LEVEL_ROUTINES avx512_routines
#define LEVEL_NAME "AVX-512"
#define LANES 16
#define LINEAR_TILE_ROWS 4
#define LINEAR_TILE_OUTPUTS 6
#define ATTEND_TILE_VECTORS 4

#include <immintrin.h>

#include "kernels/cpu/simd/types.h"

INLINE Vector multiply_add(Vector a, Vector b, Vector c)
{
    return _mm512_fmadd_ps(a, b, c);
}

INLINE Vector larger(Vector a, Vector b)
{
    return _mm512_max_ps(a, b);
}

INLINE bool any_above(Vector a, Vector b)
{
    return _mm512_cmp_ps_mask(a, b, _CMP_GT_OQ);
}

INLINE Words load_shorts(const void *from)
{
    return (Words)_mm512_cvtepu16_epi32(_mm256_loadu_si256(from));
}

INLINE Shorts load_bytes_as_shorts(const void *from)
{
    return (Shorts)_mm256_cvtepi8_epi16(_mm_loadu_si128(from));
}

INLINE Integers load_bytes(const void *from)
{
    return (Integers)_mm512_cvtepi8_epi32(_mm_loadu_si128(from));
}

INLINE Integers load_unsigned_bytes(const void *from)
{
    return (Integers)_mm512_cvtepu8_epi32(_mm_loadu_si128(from));
}

/* Only the low four bits of an index count. */
INLINE Vector look_up(Vector table, Integers indices)
{
    return _mm512_permutexvar_ps((__m512i)indices, table);
}

INLINE Vector load_f16(const void *from)
{
    return _mm512_cvtph_ps(_mm256_loadu_si256(from));
}

/* Interleaving the two halves of the matrix rotates the bits of an element's index by one; four times swaps the row's
 * bits with the column's. */
INLINE void transpose(Vector rows[LANES])
{
    const Integers low = {0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23}, high = low + 8;
    UNROLL
    for (int round = 0; round < 4; round++) {
        Vector mixed[LANES];
        UNROLL
        for (int i = 0; i < LANES; i++)
            mixed[i] = _mm512_permutex2var_ps(rows[i / 2], (__m512i)(i % 2 ? high : low), rows[i / 2 + LANES / 2]);
        UNROLL
        for (int i = 0; i < LANES; i++)
            rows[i] = mixed[i];
    }
}

INLINE Quad sum_four(Vector a, Vector b, Vector c, Vector d)
{
    __m512 ab = _mm512_unpacklo_ps(a, b) + _mm512_unpackhi_ps(a, b);
    __m512 cd = _mm512_unpacklo_ps(c, d) + _mm512_unpackhi_ps(c, d);
    __m512 quarters = _mm512_shuffle_ps(ab, cd, 0x44) + _mm512_shuffle_ps(ab, cd, 0xee);
    __m256 halves = _mm512_castps512_ps256(quarters) + _mm512_extractf32x8_ps(quarters, 1);
    return _mm256_castps256_ps128(halves) + _mm256_extractf128_ps(halves, 1);
}

#include "kernels/cpu/simd/routines.h"
