/* A matrix of 16-bit values in shared memory, laid out as the copy engine leaves it (see TILE_COLUMNS): bands of 64
 * columns one after another, each swizzled so that a piece of 8 neighbouring rows covers all banks. */
#pragma once

#include "kernels/cuda/instructions.cuh"

template <int ROWS, int WIDTH>
struct SharedTile {
    static constexpr int BANDS = WIDTH / TILE_COLUMNS;
    static constexpr int PIECES = WIDTH / 8; /* of 16 bytes, in a row */
    uint4 bands[BANDS][ROWS][8];

    __device__ uint4 &piece(unsigned row, unsigned number)
    {
        return bands[number / 8][row][number % 8 ^ row % 8];
    }

    /* `number` counts 8 bytes. */
    __device__ uint2 &half_piece(unsigned row, unsigned number)
    {
        return reinterpret_cast<uint2 *>(&piece(row, number / 2))[number % 2];
    }

    /* THREADS threads start copying dense rows. Those from `valid_rows` on become zeros, and are not read. */
    template <int THREADS, typename RowAddress>
    __device__ void request(RowAddress row_address, int valid_rows, uint64_t policy)
    {
        const unsigned thread = threadIdx.x % THREADS, number = thread % PIECES;
#pragma unroll
        for (int first = 0; first < ROWS; first += THREADS / PIECES) {
            const int row = first + thread / PIECES;
            asm volatile("cp.async.cg.shared.global.L2::cache_hint [%0], [%1], 16, %2, %3;" ::"r"(
                             shared_address(&piece(row, number))),
                         "l"(reinterpret_cast<const uint4 *>(row_address(row)) + number),
                         "r"(row < valid_rows ? 16 : 0), "l"(policy)
                         : "memory");
        }
    }
};

/* Four 8 x 8 matrices. Each lane names one row: lanes 0 to 7 those of the first matrix, and so on. */
__device__ inline void load_matrices(uint32_t (&to)[4], const uint4 &row)
{
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0,%1,%2,%3}, [%4];"
                 : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])
                 : "r"(shared_address(&row))
                 : "memory");
}

__device__ inline void load_matrices_transposed(uint32_t (&to)[4], const uint4 &row)
{
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0,%1,%2,%3}, [%4];"
                 : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])
                 : "r"(shared_address(&row))
                 : "memory");
}

/* Needs Hopper. */
__device__ inline void store_matrices(uint4 &row, const uint32_t (&from)[4])
{
    asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1,%2,%3,%4};" ::"r"(shared_address(&row)),
                 "r"(from[0]), "r"(from[1]), "r"(from[2]), "r"(from[3])
                 : "memory");
}

/* Closes a group of this thread's requests. */
__device__ inline void commit_requests()
{
    asm volatile("cp.async.commit_group;" ::: "memory");
}

/* Waits for all of this thread's groups but the latest PENDING. */
template <int PENDING>
__device__ inline void wait_for_requests()
{
    asm volatile("cp.async.wait_group %0;" ::"n"(PENDING) : "memory");
}

__device__ inline uint64_t read_once_policy()
{
    uint64_t policy;
    asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(policy));
    return policy;
}

__device__ inline uint64_t read_again_policy()
{
    uint64_t policy;
    asm("createpolicy.fractional.L2::evict_normal.b64 %0;" : "=l"(policy));
    return policy;
}
