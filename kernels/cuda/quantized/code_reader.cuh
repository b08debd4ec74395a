/* A warpgroup's product of 64 rows of codes, as copy_tile leaves them in shared memory, with tiles of 16-bit inputs.
 *
 * Codes become wgmma's register operand. Scales never touch them: a round of 128 inputs is summed apart, and then added
 * to the total with its group's scale. */
#pragma once

#include "kernels/cuda/quantized/code_pairs.cuh"
#include "kernels/cuda/wgmma.cuh"

#if COMPILING_FOR_HOPPER

/* A thread's rounds, each loaded one ahead of their use. */
template <WeightCode CODE>
class Rounds
{
  public:
    __device__ Rounds(const CodeScales &m, int warp_first_row, int first_round) : m(m), number(first_round)
    {
        constexpr int SECTOR_PAIR_BYTES = 64;
#pragma unroll
        for (int h = 0; h < 2; h++) {
            rows[h] = m.of_row(warp_first_row + 8 * h + threadIdx.x % WARP / 4);
            const int bytes = m.zeros_distance + (CODE == CODE_INT4 ? m.groups : 0);
            for (int at = threadIdx.x % 4 * SECTOR_PAIR_BYTES; at < bytes; at += 4 * SECTOR_PAIR_BYTES)
                asm volatile("prefetch.global.L2 [%0];" ::"l"(rows[h] + at));
        }
        next = m.of_round<CODE>(rows, number);
    }

    __device__ Round take()
    {
        const Round taken = next;
        if (m.groups > 1)
            next = m.of_round<CODE>(rows, ++number);
        return taken;
    }

  private:
    const CodeScales &m;
    const uint8_t *rows[2];
    int number;
    Round next;
};

template <typename T, WeightCode CODE>
class CodeReader
{
  public:
    __device__ CodeReader(const CodeScales &scales, int warp_first_row, int first_tile)
        : rounds(scales, warp_first_row, first_tile * TILE_ROUNDS)
    {
    }

    /* For the next tile of codes along the rows, and INPUT_TILES tiles at `in`. Both have been read when it returns. */
    template <int COUNT>
    __device__ void multiply(float (&sums)[COUNT], const void *codes, const void *in)
    {
        constexpr int TILE_STEPS = 4, IN_TILE_PIECES = 2 * COUNT * TILE_ROW_BYTES / 16;
#pragma unroll
        for (int r = 0; r < TILE_ROUNDS; r++) {
            const Round round = rounds.take();
            uint32_t spread[ROUND_PIECES][4], values[ROUND_STEPS][4];
#pragma unroll
            for (int piece = 0; piece < ROUND_PIECES; piece++)
                read_piece(spread[piece], codes, r * ROUND_PIECES + piece);
            float partial[COUNT];
#pragma unroll
            for (int step = 0; step < ROUND_STEPS; step++) {
                const int in_step = r * ROUND_STEPS + step;
#pragma unroll
                for (int i = 0; i < 4; i++)
                    values[step][i] =
                        Pairs::widen(spread[step / TILE_ROUNDS][i], step % TILE_ROUNDS, round.zeros[i % 2]);
                wgmma_pin(values[step]);
                wgmma_begin();
                wgmma<T>(partial, values[step],
                         wgmma_operand(in) + in_step / TILE_STEPS * IN_TILE_PIECES + in_step % TILE_STEPS * 2,
                         step > 0);
            }
            wgmma_commit();
            wgmma_wait<0>();
            wgmma_pin(partial);
            round.add(sums, partial);
        }
    }

  private:
    using Pairs = CodePairs<T, CODE>;
    static constexpr int TILE_ROUNDS = INPUT_TILES<CODE> / 2; /* and the steps that a piece of 16 bytes makes */
    static constexpr int ROUND_STEPS = ROUND_INPUTS / 16;
    static constexpr int ROUND_PIECES = ROUND_STEPS / TILE_ROUNDS;

    Rounds<CODE> rounds;

    /* The operand's four registers, with a byte of codes in each half, extended by its sign. */
    static __device__ void read_piece(uint32_t (&spread)[4], const void *codes, int piece)
    {
        const int line = threadIdx.x % WARP / 4, row = threadIdx.x % WARPGROUP / WARP * 16 + line;
        const uint32_t *words = static_cast<const uint32_t *>(codes) + row * (TILE_ROW_BYTES / 4) + (piece ^ line) * 4 +
                                threadIdx.x % 4 / 2;
#pragma unroll
        for (int i = 0; i < 4; i++)
            spread[i] = Pairs::spread(words[i % 2 * 8 * (TILE_ROW_BYTES / 4) + i / 2 * 2], threadIdx.x % 2);
    }
};

#endif
