/* Hopper's asynchronous matrix instruction. A warpgroup (four warps) computes sum[64 x N] += a[64 x 16] * b[N x 16]^T.
 * With g = lane / 4 and t = lane % 4, warp w holds in sum[4j + 2h + i] the row 16w + 8h + g and the column 8j + 2t + i.
 */
#pragma once

#include "kernels/cuda/instructions.cuh"

constexpr int WARPGROUP = 128;

/* Describes an operand in shared memory that is laid out as copy_tile leaves it. To move along a tile's row, add
 * bytes / 16 to the result. `next_tile_bytes` matters only to a transposed operand that is wider than one tile. */
__device__ inline uint64_t wgmma_operand(const void *tile, uint32_t next_tile_bytes = 16)
{
    constexpr uint64_t SWIZZLE_128 = 1, EIGHT_ROWS_BYTES = 8 * TILE_ROW_BYTES;
    return (shared_address(tile) & 0x3ffff) >> 4 | uint64_t(next_tile_bytes >> 4) << 16 | EIGHT_ROWS_BYTES >> 4 << 32 |
           SWIZZLE_128 << 62;
}

/* Comes before the first wgmma, and again after other instructions have touched its registers. */
__device__ inline void wgmma_begin()
{
    asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
}

__device__ inline void wgmma_commit()
{
    asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

/* Waits until at most PENDING committed groups are still running. */
template <int PENDING>
__device__ inline void wgmma_wait()
{
    asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(PENDING) : "memory");
}

/* Keeps the compiler from moving uses of `sum` across this point, such as above the wait that completes it. */
template <int COUNT>
__device__ inline void wgmma_pin(float (&sum)[COUNT])
{
#pragma unroll
    for (int i = 0; i < COUNT; i++)
        asm volatile("" : "+f"(sum[i])::"memory");
}

/* The same for an operand, which must be complete before wgmma_begin(). */
__device__ inline void wgmma_pin(uint32_t (&operand)[4])
{
    asm volatile("" : "+r"(operand[0]), "+r"(operand[1]), "+r"(operand[2]), "+r"(operand[3])::"memory");
}

/* An accumulator that is kept in fragments of 8 columns. */
template <int COUNT>
__device__ inline float (&flat(float (&fragments)[COUNT][4]))[COUNT * 4]
{
    return reinterpret_cast<float(&)[COUNT * 4]>(fragments);
}

/* PTX names each accumulator register, so the lists are spelled out once here. */
// clang-format off
#define WGMMA_NAMES_4 "%0, %1, %2, %3"
#define WGMMA_NAMES_8 WGMMA_NAMES_4 ", %4, %5, %6, %7"
#define WGMMA_NAMES_16 WGMMA_NAMES_8 ", %8, %9, %10, %11, %12, %13, %14, %15"
#define WGMMA_NAMES_32 WGMMA_NAMES_16 \
    ", %16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31"
#define WGMMA_NAMES_64 WGMMA_NAMES_32 \
    ", %32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47" \
    ", %48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63"
#define WGMMA_NAMES_128 WGMMA_NAMES_64 \
    ", %64, %65, %66, %67, %68, %69, %70, %71, %72, %73, %74, %75, %76, %77, %78, %79" \
    ", %80, %81, %82, %83, %84, %85, %86, %87, %88, %89, %90, %91, %92, %93, %94, %95" \
    ", %96, %97, %98, %99, %100, %101, %102, %103, %104, %105, %106, %107, %108, %109, %110, %111" \
    ", %112, %113, %114, %115, %116, %117, %118, %119, %120, %121, %122, %123, %124, %125, %126, %127"
#define WGMMA_SUMS_4(i) "+f"(sum[i]), "+f"(sum[(i) + 1]), "+f"(sum[(i) + 2]), "+f"(sum[(i) + 3])
#define WGMMA_SUMS_8(i) WGMMA_SUMS_4(i), WGMMA_SUMS_4((i) + 4)
#define WGMMA_SUMS_16(i) WGMMA_SUMS_8(i), WGMMA_SUMS_8((i) + 8)
#define WGMMA_SUMS_32(i) WGMMA_SUMS_16(i), WGMMA_SUMS_16((i) + 16)
#define WGMMA_SUMS_64(i) WGMMA_SUMS_32(i), WGMMA_SUMS_32((i) + 32)
#define WGMMA_SUMS_128(i) WGMMA_SUMS_64(i), WGMMA_SUMS_64((i) + 64)

#define WGMMA_ISSUE(n, count, k, type, add_operand, operands, ...)                                               \
    asm volatile("{ .reg .pred add; setp.ne.b32 add, %" #add_operand ", 0;"                                      \
                 "wgmma.mma_async.sync.aligned.m64n" #n #k ".f32." type "." type " {" WGMMA_NAMES_##count "}, "  \
                 operands "; }"                                                                                  \
                 : WGMMA_SUMS_##count(0) : "r"(int(add)), "n"(int(TRANSPOSE_B)), "l"(b), __VA_ARGS__)

#define WGMMA_TYPED(n, count, ...)                         \
    if constexpr (IS_HALF<T>)                              \
        WGMMA_ISSUE(n, count, k16, "f16", __VA_ARGS__);    \
    else                                                   \
        WGMMA_ISSUE(n, count, k16, "bf16", __VA_ARGS__)

/* wgmma<T>(sum, a, b, add): N is twice the length of `sum`. `a` is an operand in shared memory, or registers laid out
 * as for mma_16x8x16. Without `add` the sum starts from zero. With TRANSPOSE_B, b's tile holds [16 x N].
 * A T of one byte is E4M3: a step then takes 32 columns, from shared memory, and its sums keep only about 14 bits.
 * The numbers after `count` are those of the asm operands that follow the accumulators. */
#define WGMMA_DEFINE(n, count, transpose, b_operand, a0, a1, a2, a3)                                             \
    template <typename T, bool TRANSPOSE_B = false>                                                              \
    __device__ inline void wgmma(float (&sum)[count], uint64_t a, uint64_t b, bool add = true)                   \
    {                                                                                                            \
        if constexpr (sizeof(T) == 1) {                                                                          \
            WGMMA_ISSUE(n, count, k32, "e4m3", count, "%" #a0 ", %" #b_operand ", add, 1, 1", "l"(a));           \
        } else {                                                                                                 \
            WGMMA_TYPED(n, count, count, "%" #a0 ", %" #b_operand ", add, 1, 1, 0, %" #transpose, "l"(a));       \
        }                                                                                                        \
    }                                                                                                            \
    template <typename T, bool TRANSPOSE_B = false>                                                              \
    __device__ inline void wgmma(float (&sum)[count], const uint32_t (&a)[4], uint64_t b, bool add = true)       \
    {                                                                                                            \
        WGMMA_TYPED(n, count, count,                                                                             \
                    "{%" #a0 ", %" #a1 ", %" #a2 ", %" #a3 "}, %" #b_operand ", add, 1, 1, %" #transpose,        \
                    "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]));                                                 \
    }

WGMMA_DEFINE(8, 4, 5, 6, 7, 8, 9, 10)
WGMMA_DEFINE(16, 8, 9, 10, 11, 12, 13, 14)
WGMMA_DEFINE(32, 16, 17, 18, 19, 20, 21, 22)
WGMMA_DEFINE(64, 32, 33, 34, 35, 36, 37, 38)
WGMMA_DEFINE(128, 64, 65, 66, 67, 68, 69, 70)
WGMMA_DEFINE(256, 128, 129, 130, 131, 132, 133, 134)
// clang-format on

/* Starts sum[64 x N] += a * b^T over two whole tiles, of 64 and N rows, as one committed group. */
template <typename T, int COUNT>
__device__ inline void multiply_tiles(float (&sum)[COUNT], const void *a, const void *b, bool add = true)
{
    constexpr int STEP_BYTES = 32, STEP_PIECES = STEP_BYTES / 16;
    const uint64_t a_operand = wgmma_operand(a), b_operand = wgmma_operand(b);
    wgmma_begin();
#pragma unroll
    for (int step = 0; step < TILE_ROW_BYTES / STEP_BYTES; step++)
        wgmma<T>(sum, a_operand + step * STEP_PIECES, b_operand + step * STEP_PIECES, add || step > 0);
    wgmma_commit();
}
