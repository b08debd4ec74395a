/* What one compute thread of stream.cu does with a stage: two pieces of two weight rows, against one row of the input.
 *
 * A sum does not care in what order its terms come, so a lane's piece of 16 bytes makes steps of mma as it lies. Four
 * lanes take neighbouring pieces, which lie within one round of a quantized weight. Columns of the mma beyond the batch
 * repeat its last row, and are never stored. */
#pragma once

#include "kernels/cuda/linear/product.cuh"
#include "kernels/cuda/quantized/code_pairs.cuh"

constexpr int STREAM_TILE_ROWS = 16;
constexpr int STREAM_WARPS = 8;
constexpr int STREAM_THREADS = STREAM_WARPS * WARP;
constexpr int PIECE_STRIDE = 4;
constexpr int STAGE_PIECES = STREAM_WARPS * 2 * PIECE_STRIDE;

enum StreamBarrier {
    TILE_BARRIER = 1,
    FIRST_TILE_BARRIER, /* also waits for the norm's scales */
};

struct StreamStage {
    uint4 pieces[STREAM_TILE_ROWS][STAGE_PIECES];
};

struct StreamWork {
    int tiles;
    int tile_stages;
    int ring_size;
    /* For a CopyShare, in pieces: what follows the ring is a copy of each row of the input, and then the scales
     * of each of the block's weight rows. */
    int input_pieces;
    int scale_pieces;
};

/* The inputs that go with one piece of the weight. */
constexpr __host__ __device__ int piece_inputs(WeightCode code)
{
    return code == CODE_NONE ? 8 : code == CODE_INT4 ? 32 : 16;
}

struct SharePlace {
    const int row = threadIdx.x % WARP / 4;
    const int first_piece = threadIdx.x / WARP * 2 * PIECE_STRIDE + threadIdx.x % 4;

    /* Calls body(piece, low, high) with each piece of the two rows. */
    template <typename Body>
    __device__ void for_each_piece(const StreamStage &stage, Body body) const
    {
        /* Odd rows read their two pieces in the other order, which keeps each quarter of a warp on distinct banks. */
        const int odd = row % 2;
        auto select = [&](uint4 a, uint4 b) -> uint4 {
            return {odd ? a.x : b.x, odd ? a.y : b.y, odd ? a.z : b.z, odd ? a.w : b.w};
        };
        uint4 read[2][2];
#pragma unroll
        for (int i = 0; i < 4; i++)
            read[i / 2][i % 2] = stage.pieces[row + i / 2 * 8][first_piece + (i % 2 ^ odd) * PIECE_STRIDE];
#pragma unroll
        for (int piece = 0; piece < 2; piece++)
            body(piece, select(read[0][piece ^ 1], read[0][piece]), select(read[1][piece ^ 1], read[1][piece]));
    }
};

/* Adds one piece of each of the two rows, unscaled. `inputs(part)` gives each 8 of the piece's inputs. */
template <typename T, WeightCode CODE, typename Inputs>
__device__ inline void multiply_codes(float (&sums)[4], uint4 low, uint4 high, const Round &round, Inputs inputs)
{
    using Pairs = CodePairs<T, CODE>;
    const uint32_t words[2][4] = {{low.x, low.y, low.z, low.w}, {high.x, high.y, high.z, high.w}};
#pragma unroll
    for (int part = 0; part < piece_inputs(CODE) / 8; part++) {
        const uint4 own = inputs(part);
#pragma unroll
        for (int step = 0; step < 2; step++) {
            uint32_t values[4];
#pragma unroll
            for (int i = 0; i < 4; i++)
                values[i] =
                    Pairs::widen(Pairs::spread(words[i % 2][part % 2 * 2 + step], i / 2), part / 2, round.zeros[i % 2]);
            mma_16x8x16<T>(sums, values, step ? own.z : own.x, step ? own.w : own.y);
        }
    }
}

/* For a weight that is plain, or has a byte for each value and a scale for each row. The input runs a few stages ahead,
 * in registers. Where that is all of it, it is loaded only once. */
template <typename T, WeightCode CODE>
class WindowShare : SharePlace
{
    static constexpr int PIECE_INPUTS = piece_inputs(CODE), PARTS = PIECE_INPUTS / 8;

  public:
    static constexpr int WINDOW_STAGES = 4 / PARTS;

    __device__ WindowShare(const Product &p, const CodeScales &scales, const StreamWork &work, uint4 *)
        : p(p), scales(scales), tile_stages(work.tile_stages), inputs_left(p.inputs - first_piece * PIECE_INPUTS),
          in(static_cast<const T *>(p.in) + min(row, p.rows - 1) * p.inputs + first_piece * PIECE_INPUTS)
    {
    }

    __device__ void take_input()
    {
#pragma unroll
        for (int place = 0; place < WINDOW_STAGES; place++)
            load(place, place);
    }

    __device__ void begin_tile([[maybe_unused]] int tile)
    {
        if constexpr (CODE != CODE_NONE)
            whole_rows = scales.of_round<CODE>({scales.of_row(half_start<STREAM_TILE_ROWS>(p, tile, 0) + row),
                                                scales.of_row(half_start<STREAM_TILE_ROWS>(p, tile, 1) + row)},
                                               0);
    }

    __device__ void multiply(float (&sums)[4], const StreamStage &stage, int, int place) const
    {
        for_each_piece(stage, [&](int piece, uint4 low, uint4 high) {
            const auto &inputs = window[place][piece];
            if constexpr (CODE == CODE_NONE) {
                mma_16x8x16<T>(sums, {low.x, high.x, low.y, high.y}, inputs[0].x, inputs[0].y);
                mma_16x8x16<T>(sums, {low.z, high.z, low.w, high.w}, inputs[0].z, inputs[0].w);
            } else {
                multiply_codes<T, CODE>(sums, low, high, {}, [&](int part) { return inputs[part]; });
            }
        });
    }

    __device__ void end_stage(int number, int place)
    {
        if (tile_stages > WINDOW_STAGES)
            load(place, number + WINDOW_STAGES < tile_stages ? number + WINDOW_STAGES : place);
    }

    __device__ void end_tile([[maybe_unused]] float (&sums)[4]) const
    {
#pragma unroll
        for (int i = 0; i < 4 && CODE != CODE_NONE; i++)
            sums[i] *= whole_rows.scales[i / 2];
    }

  private:
    const Product &p;
    const CodeScales &scales;
    int tile_stages;
    int inputs_left; /* from its first piece on */
    const T *in;
    uint4 window[WINDOW_STAGES][2][PARTS];
    Round whole_rows;

    __device__ void load(int place, int number)
    {
#pragma unroll
        for (int i = 0; i < 2 * PARTS; i++) {
            const int input = (number * STAGE_PIECES + i / PARTS * PIECE_STRIDE) * PIECE_INPUTS + i % PARTS * 8;
            window[place][i / PARTS][i % PARTS] =
                input < inputs_left ? *reinterpret_cast<const uint4 *>(in + input) : uint4{};
        }
    }
};

/* Other codes need more inputs and scales than registers can hold ahead, and a small read from global memory queues
 * behind the weights. So the input and the scales are first copied to shared memory. */
template <typename T, WeightCode CODE>
class CopyShare : SharePlace
{
  public:
    static constexpr int WINDOW_STAGES = 1;

    __device__ CopyShare(const Product &p, const CodeScales &scales, const StreamWork &work, uint4 *copies)
        : p(p), scales(scales), work(work), copies(copies), tile_scales(copies + p.rows * work.input_pieces)
    {
        uint4 *to = tile_scales;
        for (int tile = blockIdx.x; tile < work.tiles; tile += gridDim.x, to += STREAM_TILE_ROWS * work.scale_pieces) {
            constexpr int ROW_THREADS = STREAM_THREADS / STREAM_TILE_ROWS, HALF_ROWS = STREAM_TILE_ROWS / 2;
            const int own = threadIdx.x / ROW_THREADS;
            const uint8_t *from =
                scales.of_row(half_start<STREAM_TILE_ROWS>(p, tile, own / HALF_ROWS) + own % HALF_ROWS);
            for (int i = threadIdx.x % ROW_THREADS; i < work.scale_pieces; i += ROW_THREADS)
                request_piece(&to[own * work.scale_pieces + i], from + i * sizeof(uint4), true);
        }
    }

    /* A stage's inputs are laid out as [PARTS][STAGE_PIECES], so that neighbouring lanes read neighbouring ones. */
    __device__ void take_input()
    {
        for (int in_row = 0; in_row < p.rows; in_row++) {
            const T *from = static_cast<const T *>(p.in) + in_row * p.inputs;
            uint4 *to = copies + in_row * work.input_pieces;
            for (int i = threadIdx.x; i < work.tile_stages * STAGE_PARTS; i += STREAM_THREADS)
                request_piece(&to[i - i % STAGE_PARTS + i % PARTS * STAGE_PIECES + i % STAGE_PARTS / PARTS],
                              from + min(8 * i, p.inputs - 8), 8 * i < p.inputs);
        }
        asm volatile("cp.async.wait_all;" ::: "memory");
        sync_named<STREAM_THREADS>(TILE_BARRIER);
    }

    __device__ void multiply(float (&sums)[4], const StreamStage &stage, int number, int) const
    {
        const uint4 *inputs = copies + min(row, p.rows - 1) * work.input_pieces + number * STAGE_PARTS + first_piece;
        const auto *low_scales = reinterpret_cast<const uint8_t *>(tile_scales + row * work.scale_pieces);
        const uint8_t *const starts[] = {low_scales, low_scales + 8 * work.scale_pieces * sizeof(uint4)};
        const int warp_piece = number * STAGE_PIECES + threadIdx.x / WARP * 2 * PIECE_STRIDE;
        auto add_piece = [&](int piece, uint4 low, uint4 high) {
            const Round round =
                scales.of_round<CODE>(starts, (warp_piece + piece * PIECE_STRIDE) * piece_inputs(CODE) / ROUND_INPUTS);
            float partial[4] = {};
            multiply_codes<T, CODE>(partial, low, high, round,
                                    [&](int part) { return inputs[piece * PIECE_STRIDE + part * STAGE_PIECES]; });
            round.add(sums, partial);
        };
        if constexpr (CODE != CODE_INT4) {
            for_each_piece(stage, add_piece);
        } else {
            /* The registers hold one piece at a time. */
#pragma unroll 1
            for (int piece = 0, at = first_piece; piece < 2; piece++, at += PIECE_STRIDE)
                add_piece(piece, stage.pieces[row][at], stage.pieces[row + 8][at]);
        }
    }

    __device__ void begin_tile(int)
    {
    }

    __device__ void end_stage(int, int)
    {
    }

    __device__ void end_tile(float (&)[4])
    {
        tile_scales += STREAM_TILE_ROWS * work.scale_pieces;
    }

  private:
    static constexpr int PARTS = piece_inputs(CODE) / 8; /* of a piece's inputs, each of 16 bytes */
    static constexpr int STAGE_PARTS = STAGE_PIECES * PARTS;

    const Product &p;
    const CodeScales &scales;
    const StreamWork &work;
    uint4 *copies;
    uint4 *tile_scales;

    static __device__ void request_piece(uint4 *to, const void *from, bool is_inside)
    {
        asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(shared_address(to)), "l"(from),
                     "r"(is_inside ? 16 : 0)
                     : "memory");
    }
};
