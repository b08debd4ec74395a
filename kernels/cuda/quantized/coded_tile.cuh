/* A block's product of two halves of a weight tile with a tile of tokens, on the tensor cores.
 *
 * Codes go from memory straight to the registers of mma's first operand, one step ahead of their use. A sum does not
 * care which input is which as long as both operands agree, so each of the four lanes that share a weight row, or a
 * token, takes a whole CodeBlock rather than the scattered columns that mma names. The warps split the inputs, and
 * their sums are added in a fixed order. */
#pragma once

#include "kernels/cuda/quantized/code_block.cuh"
#include "kernels/cuda/quantized/quantized.cuh"

constexpr int CODED_HALF_ROWS = CODED_TILE_ROWS / 2;
constexpr int CODED_THREADS = CODED_TILE_TOKENS * CODED_HALF_ROWS;

template <typename T>
__device__ Vector<uint32_t, 4> load_inputs(const T *in, const int *order, int column, int columns)
{
    if (column >= columns)
        return {};
    if (!order)
        return *reinterpret_cast<const Vector<uint32_t, 4> *>(in + column);
    Vector<uint32_t, 4> pairs;
#pragma unroll
    for (int i = 0; i < 4; i++)
        pairs.at[i] = pack_pair<T>(float(in[order[column + 2 * i]]), float(in[order[column + 2 * i + 1]]));
    return pairs;
}

struct CodedTile {
    int matrix;
    int first_rows[2]; /* of each half; one past the matrix gives sums that mean nothing */
    int tokens;
};

/* Thread i gets, for token i / CODED_HALF_ROWS, the sums of row i % CODED_HALF_ROWS of each half. It waits for the
 * previous kernel once its first weights are on their way. */
template <typename T, WeightCode CODE, typename InputRow>
__device__ Vector<float, 2> multiply_coded_tile(const CodedMatrices &m, const CodedTile &tile, InputRow input_row)
{
    constexpr int WARPS = CODED_THREADS / WARP, MMA_TOKENS = 8, RUNS = CODED_TILE_TOKENS / MMA_TOKENS;
    constexpr int WARP_COLUMNS = 4 * CODE_BLOCK_COLUMNS, STEP_COLUMNS = WARPS * WARP_COLUMNS;
    using Block = CodeBlock<T, CODE>;
    const int warp = threadIdx.x / WARP, line = threadIdx.x % WARP / 4, quarter = threadIdx.x % 4;
    const uint8_t *rows[] = {m.row(tile.matrix, min(tile.first_rows[0] + line, m.rows - 1)),
                             m.row(tile.matrix, min(tile.first_rows[1] + line, m.rows - 1))};
    int column = warp * WARP_COLUMNS + quarter * CODE_BLOCK_COLUMNS;
    Block next_low(m, rows[0], column), next_high(m, rows[1], column);
    wait_for_previous();

    const int *order = m.order(tile.matrix);
    const T *inputs[RUNS];
#pragma unroll
    for (int run = 0; run < RUNS; run++)
        inputs[run] = input_row(min(run * MMA_TOKENS + line, tile.tokens - 1));
    float sums[RUNS][4] = {};
    for (int first = warp * WARP_COLUMNS; first < m.columns; first += STEP_COLUMNS, column += STEP_COLUMNS) {
        const Block low = next_low, high = next_high;
        next_low = Block(m, rows[0], column + STEP_COLUMNS);
        next_high = Block(m, rows[1], column + STEP_COLUMNS);
#pragma unroll
        for (int piece = 0; piece < BLOCK_PIECES; piece++) {
            const int pair = 4 * piece;
            const uint32_t front[] = {low.pair(pair), high.pair(pair), low.pair(pair + 1), high.pair(pair + 1)};
            const uint32_t back[] = {low.pair(pair + 2), high.pair(pair + 2), low.pair(pair + 3), high.pair(pair + 3)};
#pragma unroll
            for (int run = 0; run < RUNS; run++) {
                if (run * MMA_TOKENS >= tile.tokens)
                    break;
                const auto in = load_inputs(inputs[run], order, column + piece * PIECE_COLUMNS, m.columns);
                __syncwarp(); /* the lanes may have parted at the row's end */
                mma_16x8x16<T>(sums[run], front, in.at[0], in.at[1]);
                mma_16x8x16<T>(sums[run], back, in.at[2], in.at[3]);
            }
        }
    }

    __shared__ float shares[WARPS][2][CODED_THREADS];
#pragma unroll
    for (int i = 0; i < RUNS * 4; i++)
        shares[warp][i % 4 / 2][(i / 4 * MMA_TOKENS + 2 * quarter + i % 2) * CODED_HALF_ROWS + line] =
            sums[i / 4][i % 4];
    __syncthreads();
    Vector<float, 2> totals = {};
#pragma unroll
    for (int i = 0; i < 2 * WARPS; i++)
        totals.at[i % 2] += shares[i / 2][i % 2][threadIdx.x];
    return totals;
}
