/* A warpgroup's product of 64 rows of codes, as copy_tile leaves them in shared memory, with tiles of 16-bit inputs.
 *
 * Codes become wgmma's register operand by a few operations on pairs, which are exact. Scales never touch them: a round
 * of 128 inputs is summed apart, and then added to the total with its group's scale. */
#pragma once

#include "kernels/cuda/quantized/code_tiles.cuh"
#include "kernels/cuda/wgmma.cuh"

#if COMPILING_FOR_HOPPER

struct Round {
    float scales[2];
    uint32_t zeros[2];

    template <int COUNT>
    __device__ void add(float (&sums)[COUNT], float (&partial)[COUNT]) const
    {
        wgmma_wait<0>();
        wgmma_pin(partial);
#pragma unroll
        for (int i = 0; i < COUNT; i++)
            sums[i] = fmaf(partial[i], scales[i / 2 % 2], sums[i]);
    }
};

/* Those of a thread's two weight rows, loaded one ahead of their use. */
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
        load();
    }

    __device__ Round take()
    {
        const Round taken = next;
        number++;
        load();
        return taken;
    }

  private:
    const CodeScales &m;
    const uint8_t *rows[2];
    int number;
    Round next;

    __device__ void load()
    {
        const int group = min(number >> m.round_shift, m.groups - 1);
#pragma unroll
        for (int h = 0; h < 2; h++) {
            next.scales[h] = __ldg(reinterpret_cast<const float *>(rows[h]) + group);
            next.zeros[h] = CODE == CODE_INT4 ? __ldg(rows[h] + m.zeros_distance + group) : 0;
        }
    }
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
                    values[step][i] = widen(spread[step / TILE_ROUNDS][i], step % TILE_ROUNDS, round.zeros[i % 2]);
                wgmma_pin(values[step]);
                wgmma_begin();
                wgmma<T>(partial, values[step],
                         wgmma_operand(in) + in_step / TILE_STEPS * IN_TILE_PIECES + in_step % TILE_STEPS * 2,
                         step > 0);
            }
            wgmma_commit();
            round.add(sums, partial);
        }
    }

  private:
    static constexpr int TILE_ROUNDS = INPUT_TILES<CODE> / 2; /* and the steps that a piece of 16 bytes makes */
    static constexpr int ROUND_STEPS = ROUND_INPUTS / 16;
    static constexpr int ROUND_PIECES = ROUND_STEPS / TILE_ROUNDS;
    static constexpr uint32_t BOTH = 0x10001;
    /* 1024 in float16 and 128 in bfloat16 count in ones, so an integer put in their low bits needs no conversion. */
    static constexpr uint32_t COUNTER = (IS_HALF<T> ? 0x6400 : 0x4300) * BOTH;

    Rounds<CODE> rounds;

    /* The operand's four registers, with a byte of codes in each half, extended by its sign. */
    static __device__ void read_piece(uint32_t (&spread)[4], const void *codes, int piece)
    {
        const int line = threadIdx.x % WARP / 4, row = threadIdx.x % WARPGROUP / WARP * 16 + line;
        const uint32_t *words = static_cast<const uint32_t *>(codes) + row * (TILE_ROW_BYTES / 4) + (piece ^ line) * 4 +
                                threadIdx.x % 4 / 2;
#pragma unroll
        for (int i = 0; i < 4; i++)
            spread[i] =
                pick_bytes(words[i % 2 * 8 * (TILE_ROW_BYTES / 4) + i / 2 * 2], threadIdx.x % 2 ? 0xb3a2 : 0x9180);
    }

    static __device__ uint32_t pick_bytes(uint32_t word, uint32_t selectors)
    {
        uint32_t picked;
        asm("prmt.b32 %0, %1, 0, %2;" : "=r"(picked) : "r"(word), "r"(selectors));
        return picked;
    }

    static __device__ uint32_t counted(uint32_t bits, uint32_t mask)
    {
        uint32_t joined; /* (bits & mask) | COUNTER, which the compiler would make two instructions */
        asm("lop3.b32 %0, %1, %2, %3, 0xea;" : "=r"(joined) : "r"(bits), "r"(mask), "r"(COUNTER));
        return joined;
    }

    template <typename Operation>
    static __device__ uint32_t on_pairs(uint32_t a, uint32_t b, Operation operation)
    {
        using Pair = std::conditional_t<IS_HALF<T>, __half2, __nv_bfloat162>;
        const Pair result = operation(reinterpret_cast<Pair &>(a), reinterpret_cast<Pair &>(b));
        return reinterpret_cast<const uint32_t &>(result);
    }

    static __device__ uint32_t widen(uint32_t spread, int nibble, uint32_t zero)
    {
        auto subtract = [](auto a, auto b) { return __hsub2(a, b); };
        if constexpr (CODE == CODE_INT4) {
            return on_pairs(counted(spread >> 4 * nibble, 0xf * BOTH), zero * BOTH + COUNTER, subtract);
        } else if constexpr (CODE == CODE_INT8) {
            return on_pairs(counted(spread, 0x7f * BOTH), counted(spread, 0x80 * BOTH), subtract);
        } else {
            /* The fields go to those of a T, and a power of two then corrects the exponent's bias. */
            constexpr int SHIFT = IS_HALF<T> ? 7 : 4;
            constexpr uint32_t CORRECTION = IS_HALF<T> ? 0x5c00 /* 2^8 */ : 0x7b80 /* 2^120 */;
            return on_pairs(spread << SHIFT & (0x8000 | 0x7f << SHIFT) * BOTH, CORRECTION * BOTH,
                            [](auto a, auto b) { return __hmul2(a, b); });
        }
    }
};

#endif
