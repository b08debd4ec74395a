/* One warp's products over tiles in shared memory. See softmax.cuh for how their results lie in its lanes. */
#pragma once

#include "kernels/cuda/attention/shared_tile.cuh"
#include "kernels/cuda/attention/softmax.cuh"

/* The row of the warp's 16 that a lane has in each half, and its column for each of a half's values. */
__device__ inline int row_of_half(int half)
{
    return threadIdx.x % WARP / 4 + half * 8;
}

__device__ inline int column_of_value(int value)
{
    return value / 2 * 8 + threadIdx.x % 4 * 2 + value % 2;
}

/* sums += 16 rows of `left` from `first_row` on, times `right` transposed */
template <typename T, int LEFT_ROWS, int RIGHT_ROWS, int WIDTH>
__device__ inline void add_dots(float (&sums)[RIGHT_ROWS / 8][4], SharedTile<LEFT_ROWS, WIDTH> &left, int first_row,
                                SharedTile<RIGHT_ROWS, WIDTH> &right)
{
    const unsigned lane = threadIdx.x % WARP;
#pragma unroll 4
    for (int piece = 0; piece < WIDTH / 8; piece += 4) {
        uint32_t rows[2][4];
        load_matrices(rows[0], left.piece(first_row + lane % 16, piece + lane / 16));
        load_matrices(rows[1], left.piece(first_row + lane % 16, piece + 2 + lane / 16));
#pragma unroll
        for (int i = 0; i < RIGHT_ROWS / 8; i++) {
            uint32_t columns[4];
            load_matrices(columns, right.piece(i * 8 + lane % 8, piece + lane / 8));
            mma_16x8x16<T>(sums[i], rows[0], columns[0], columns[1]);
            mma_16x8x16<T>(sums[i], rows[1], columns[2], columns[3]);
        }
    }
}

/* totals += weights times the columns of `values` from `first_column` on */
template <typename T, int PIECES, int TOKENS, int WIDTH>
__device__ inline void add_weighted(float (&totals)[PIECES][4], const float (&weights)[TOKENS / 8][4],
                                    SharedTile<TOKENS, WIDTH> &values, int first_column)
{
    const unsigned lane = threadIdx.x % WARP;
    uint32_t packed[TOKENS / 16][4];
    pack_weights<T>(packed, weights);
#pragma unroll
    for (int i = 0; i < TOKENS / 16; i++)
#pragma unroll
        for (int piece = 0; piece < PIECES; piece += 2) {
            uint32_t value[4];
            load_matrices_transposed(value, values.piece(i * 16 + lane % 16, first_column / 8 + piece + lane / 16));
            mma_16x8x16<T>(totals[piece], packed[i], value[0], value[1]);
            mma_16x8x16<T>(totals[piece + 1], packed[i], value[2], value[3]);
        }
}

template <int PIECES>
__device__ inline void scale_totals(float (&totals)[PIECES][4], float scale)
{
#pragma unroll
    for (int i = 0; i < PIECES * 4; i++)
        totals[i / 4][i % 4] *= scale;
}

/* Hides, in one half's row, the keys whose bits are clear. */
template <int COUNT>
__device__ inline void hide_unseen(float (&scores)[COUNT][4], int half, uint64_t seen)
{
#pragma unroll
    for (int i = 0; i < COUNT * 2; i++)
        if (!(seen >> column_of_value(i) & 1))
            scores[i / 2][half * 2 + i % 2] = -INFINITY;
}
