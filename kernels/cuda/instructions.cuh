/* Thin wrappers of the instructions that the kernels share. Those under "Hopper" need sm_90, and the kernels that use
 * them compile to nothing elsewhere. */
#pragma once

#include <cuda.h>
#include <type_traits>

#include "kernels/cuda/context.cuh"

constexpr int WARP = 32;
constexpr unsigned ALL_LANES = 0xffffffff;

template <typename T>
constexpr bool IS_HALF = std::is_same_v<T, __half>;

/* COUNT values that move as one access. */
template <typename T, int COUNT>
struct alignas(MIN(sizeof(T) * COUNT, 16)) Vector {
    T at[COUNT];
};

template <int COUNT, typename T>
__device__ inline Vector<float, COUNT> load_floats(const T *from)
{
    auto stored = *reinterpret_cast<const Vector<T, COUNT> *>(from);
    Vector<float, COUNT> values;
#pragma unroll
    for (int i = 0; i < COUNT; i++)
        values.at[i] = float(stored.at[i]);
    return values;
}

template <typename T, int COUNT>
__device__ inline void store_floats(T *to, const Vector<float, COUNT> &values)
{
    Vector<T, COUNT> stored;
#pragma unroll
    for (int i = 0; i < COUNT; i++)
        stored.at[i] = T(values.at[i]);
    *reinterpret_cast<Vector<T, COUNT> *>(to) = stored;
}

/* Two values in one register, the first in its low half. */
template <typename T>
__device__ inline uint32_t pack_pair(float low, float high)
{
    uint32_t pair;
    if constexpr (IS_HALF<T>)
        asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
    else
        asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
    return pair;
}

/* Over each aligned run of LANES lanes; all of them get the result. */
template <int LANES = WARP>
__device__ inline float warp_sum(float value)
{
#pragma unroll
    for (int distance = LANES / 2; distance > 0; distance /= 2)
        value += __shfl_xor_sync(ALL_LANES, value, distance);
    return value;
}

template <int LANES = WARP>
__device__ inline float warp_max(float value)
{
#pragma unroll
    for (int distance = LANES / 2; distance > 0; distance /= 2)
        value = fmaxf(value, __shfl_xor_sync(ALL_LANES, value, distance));
    return value;
}

/* Among each four lanes, word i of lane j becomes word j of lane i. */
__device__ inline void trade_in_fours(uint32_t (&words)[4])
{
#pragma unroll
    for (int step = 0; step < 4; step++) {
        const int distance = step / 2 + 1, low = distance == 1 ? step * 2 : step % 2, high = low + distance;
        const bool is_high = threadIdx.x & distance;
        const uint32_t traded = __shfl_xor_sync(ALL_LANES, is_high ? words[low] : words[high], distance);
        words[low] = is_high ? traded : words[low];
        words[high] = is_high ? words[high] : traded;
    }
}

/* For all threads of a block, once in a kernel. */
__device__ inline float block_sum(float value)
{
    __shared__ float sums[WARP];
    int lane = threadIdx.x % WARP;
    value = warp_sum(value);
    if (lane == 0)
        sums[threadIdx.x / WARP] = value;
    __syncthreads();
    return warp_sum(lane < blockDim.x / WARP ? sums[lane] : 0);
}

/* The same, of values that are not negative. */
__device__ inline float block_largest(float value)
{
    __shared__ float largest[WARP];
    int lane = threadIdx.x % WARP;
    value = warp_max(value);
    if (lane == 0)
        largest[threadIdx.x / WARP] = value;
    __syncthreads();
    return warp_max(lane < blockDim.x / WARP ? largest[lane] : 0);
}

__device__ inline uint32_t shared_address(const void *pointer)
{
    return (uint32_t)__cvta_generic_to_shared(pointer);
}

/* sum[16 x 8] += a[16 x 16] * b[16 x 8] */
template <typename T>
__device__ inline void mma_16x8x16(float (&sum)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1)
{
#define MMA(type)                                                                                             \
    asm("mma.sync.aligned.m16n8k16.row.col.f32." type "." type ".f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, " \
        "{%0,%1,%2,%3};"                                                                                      \
        : "+f"(sum[0]), "+f"(sum[1]), "+f"(sum[2]), "+f"(sum[3])                                              \
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1))
    if constexpr (IS_HALF<T>)
        MMA("f16");
    else
        MMA("bf16");
#undef MMA
}

/* A barrier for THREADS of the block's threads. Number 0 is __syncthreads's. */
template <int THREADS>
__device__ inline void sync_named(int number)
{
    asm volatile("bar.sync %0, %1;" ::"r"(number), "n"(THREADS) : "memory");
}

/* The same, for warps that reach it from different places in the code. */
template <int THREADS>
__device__ inline void meet_named(int number)
{
    asm volatile("barrier.sync %0, %1;" ::"r"(number), "n"(THREADS) : "memory");
}

/* Hopper */

#if !defined(__CUDA_ARCH__) || defined(__CUDA_ARCH_FEAT_SM90_ALL)
#define COMPILING_FOR_HOPPER 1
#else
#define COMPILING_FOR_HOPPER 0
#endif

inline bool runs_hopper_code([[maybe_unused]] const Context &context)
{
#ifdef SLUICE_HAS_HOPPER_CODE
    return context.generation == 90;
#else
    return false;
#endif
}

/* A barrier in shared memory that counts arrivals and copied bytes. Its phase flips each time both are complete. */
struct Barrier {
    uint64_t state;

    __device__ void start(int arrivals)
    {
        asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(shared_address(this)), "r"(arrivals));
    }

    __device__ void arrive()
    {
        asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(shared_address(this)) : "memory");
    }

    /* At this barrier's place in block `rank` of the cluster. */
    __device__ void arrive_at(int rank)
    {
        asm volatile("{ .reg .b32 theirs; mapa.shared::cluster.u32 theirs, %0, %1;"
                     "mbarrier.arrive.shared::cluster.b64 _, [theirs]; }" ::"r"(shared_address(this)),
                     "r"(rank)
                     : "memory");
    }

    __device__ void arrive_expecting(uint32_t bytes)
    {
        asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(shared_address(this)), "r"(bytes)
                     : "memory");
    }

    /* Waits for the end of phase number `phase`, of which only the parity matters. */
    __device__ void wait(uint32_t phase)
    {
        uint32_t done;
        do
            asm volatile("{ .reg .pred p; mbarrier.try_wait.parity.shared::cta.b64 p, [%1], %2; selp.b32 %0, 1, 0, p; }"
                         : "=r"(done)
                         : "r"(shared_address(this)), "r"(phase & 1)
                         : "memory");
        while (!done);
    }
};

/* Ends a kernel whose blocks reach into each other's shared memory, which must last until all are done. */
__device__ inline void outlast_cluster()
{
    asm volatile("barrier.cluster.arrive.relaxed; barrier.cluster.wait;" ::: "memory");
}

__device__ inline void add_in_place(float2 *global, float x, float y)
{
    asm volatile("red.global.add.v2.f32 [%0], {%1, %2};" ::"l"(global), "f"(x), "f"(y) : "memory");
}

/* A place in a ring of stages that a producer fills and consumers drain. `lap` is the phase of a stage's barriers. */
template <typename Stage>
struct Ring {
    Stage *stages;
    int size;
    int index = 0;
    int lap = 0;

    __device__ Stage &stage() const
    {
        return stages[index];
    }

    __device__ void advance()
    {
        if (++index == size) {
            index = 0;
            lap++;
        }
    }
};

/* Orders this thread's reads and writes of shared memory before what the copy engine and wgmma do next. */
__device__ inline void fence_async_proxy()
{
    asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

/* L2 policies for the copies below, as createpolicy would encode them. */
constexpr uint64_t EVICT_NORMAL = 0x1000000000000000;
constexpr uint64_t EVICT_FIRST = 0x12f0000000000000;

/* A tile is TILE_COLUMNS 16-bit values wide, and lands in shared memory (1024-byte aligned) with the 128-byte swizzle:
 * the 16-byte piece p of row r is at r * 128 + (p ^ r % 8) * 16. What lies outside the matrix reads as zero. */
constexpr int TILE_COLUMNS = 64;
constexpr int TILE_ROW_BYTES = 128;

/* Describes a matrix of 16-bit values to the copy engine. Pass it to the kernel as a __grid_constant__. */
bool describe_tiles(CUtensorMap *map, const void *matrix, uint64_t rows, uint64_t columns, uint32_t tile_rows,
                    Error *error);

/* The same, for bytes whose rows begin `stride` apart. A tile's `column` still counts 16 bits. */
bool describe_byte_tiles(CUtensorMap *map, const void *matrix, uint64_t rows, uint64_t row_bytes, uint64_t stride,
                         uint32_t tile_rows, Error *error);

/* The same, for tiles that land as they lie and are up to 1024 bytes wide. Their `column` counts 32-bit words. */
bool describe_plain_tiles(CUtensorMap *map, const void *matrix, uint64_t rows, uint64_t row_bytes, uint64_t stride,
                          uint32_t tile_rows, uint32_t tile_row_bytes, Error *error);

__device__ inline void copy_tile(void *shared, const CUtensorMap &map, int row, int column, Barrier &arrival,
                                 uint64_t policy)
{
    asm volatile("cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint "
                 "[%0], [%1, {%2, %3}], [%4], %5;" ::"r"(shared_address(shared)),
                 "l"(&map), "r"(column), "r"(row), "r"(shared_address(&arrival)), "l"(policy)
                 : "memory");
}

/* To the same place, and the same barrier, in each of the cluster's `blocks`. */
__device__ inline void copy_tile_to_cluster(void *shared, const CUtensorMap &map, int row, int column, Barrier &arrival,
                                            int blocks, uint64_t policy)
{
    asm volatile("cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster"
                 ".L2::cache_hint [%0], [%1, {%2, %3}], [%4], %5, %6;" ::"r"(shared_address(shared)),
                 "l"(&map), "r"(column), "r"(row), "r"(shared_address(&arrival)), "h"(uint16_t((1 << blocks) - 1)),
                 "l"(policy)
                 : "memory");
}

/* Both addresses and `bytes` are multiples of 16. */
__device__ inline void copy_bytes(void *shared, const void *global, uint32_t bytes, Barrier &arrival)
{
    asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::"r"(
                     shared_address(shared)),
                 "l"(global), "r"(bytes), "r"(shared_address(&arrival))
                 : "memory");
}

/* Into L2. The address and `bytes` are multiples of 16. It does nothing on other cards. */
__device__ inline void prefetch_bulk([[maybe_unused]] const void *global, [[maybe_unused]] uint32_t bytes)
{
#if COMPILING_FOR_HOPPER
    asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(global), "r"(bytes));
#endif
}

__device__ inline void prefetch_tile_map(const CUtensorMap &map)
{
    asm volatile("prefetch.tensormap [%0];" ::"l"(&map));
}
