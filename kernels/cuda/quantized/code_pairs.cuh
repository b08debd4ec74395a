/* Codes become pairs of 16-bit values, as the tensor cores take them, by a few operations that are exact. */
#pragma once

#include "kernels/cuda/quantized/code_tiles.cuh"

template <typename T, WeightCode CODE>
class CodePairs
{
  public:
    /* Pair 0 or 1 of a word's bytes, one in each half and extended by its sign. */
    static __device__ uint32_t spread(uint32_t word, int pair)
    {
        uint32_t picked;
        asm("prmt.b32 %0, %1, 0, %2;" : "=r"(picked) : "r"(word), "r"(pair ? 0xb3a2 : 0x9180));
        return picked;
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

  private:
    static constexpr uint32_t BOTH = 0x10001;
    /* 1024 in float16 and 128 in bfloat16 count in ones, so an integer put in their low bits needs no conversion. */
    static constexpr uint32_t COUNTER = (IS_HALF<T> ? 0x6400 : 0x4300) * BOTH;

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
};
