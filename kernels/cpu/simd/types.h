/* Vectors of LANES floats. A level defines LANES and its tile sizes, includes this, defines the primitives declared
 * below, and then includes simd/routines.h. */
#pragma once

#include <stdbool.h>
#include <stdint.h>
#include <string.h>

/* Tiles stay in registers only if every loop over them is unrolled and every index is a constant. Sanitizers
 * would take minutes to instrument all those copies. */
#ifdef __SANITIZE_ADDRESS__
#define INLINE static inline
#define UNROLL
#else
#define INLINE static inline __attribute__((always_inline))
#define UNROLL _Pragma("GCC unroll 16")
#endif

typedef float Vector __attribute__((vector_size(LANES * 4)));
typedef int32_t Integers __attribute__((vector_size(LANES * 4)));
typedef uint32_t Words __attribute__((vector_size(LANES * 4)));
typedef int16_t Shorts __attribute__((vector_size(LANES * 2)));
typedef float Quad __attribute__((vector_size(16)));
typedef int32_t QuadMask __attribute__((vector_size(16)));

INLINE Vector multiply_add(Vector a, Vector b, Vector c);
INLINE Vector larger(Vector a, Vector b); /* b if either is NaN */
INLINE bool any_above(Vector a, Vector b);
INLINE Words load_shorts(const void *from);
INLINE Shorts load_bytes_as_shorts(const void *from); /* signed */
INLINE Integers load_bytes(const void *from);         /* signed */
INLINE Integers load_unsigned_bytes(const void *from);
INLINE Vector load_f16(const void *from);
INLINE void transpose(Vector rows[LANES]);
INLINE Quad sum_four(Vector a, Vector b, Vector c, Vector d); /* each in the same order */

INLINE Vector choose(Integers mask, Vector if_set, Vector if_clear)
{
    return (Vector)((mask & (Integers)if_set) | (~mask & (Integers)if_clear));
}
