/* How decode blocks hand each other partial results. Every word of a Letter shows by itself that it has arrived, so
 * there is no fence and no counter: the delay is one write to L2 and one read. The receiver leaves zeros behind. */
#pragma once

#include "kernels/cuda/attention/blend.cuh"

__device__ inline void send_letter(Letter *letter, const Blend &blend)
{
    /* Setting the lowest bit keeps a word from being zero, and is far below the output's precision. */
    auto word = [](float value) { return __float_as_uint(value) | 1; };
    const Vector<float, 4> result = blend.result();
    asm volatile(
        "st.relaxed.gpu.global.v4.b32 [%0], {%1,%2,%3,%4}; st.relaxed.gpu.global.b32 [%0+16], %5;" ::"l"(letter),
        "r"(word(result.at[0])), "r"(word(result.at[1])), "r"(word(result.at[2])), "r"(word(result.at[3])),
        "r"(word(blend.log_sum()))
        : "memory");
}

__device__ inline Letter peek_letter(const Letter *letter)
{
    Letter seen;
    asm volatile("ld.relaxed.gpu.global.v4.b32 {%0,%1,%2,%3}, [%5]; ld.relaxed.gpu.global.b32 %4, [%5+16];"
                 : "=&r"(seen.columns.x), "=&r"(seen.columns.y), "=&r"(seen.columns.z), "=&r"(seen.columns.w),
                   "=r"(seen.log_sum)
                 : "l"(letter)
                 : "memory");
    return seen;
}

/* Waits for the letters at `first`, `first + stride` and so on, and adds them in that order. */
__device__ inline void receive_letters(Blend &blend, Letter *first, int stride, int count)
{
    constexpr int AT_ONCE = 8;
#pragma unroll 1
    for (; count > 0; count -= AT_ONCE, first += AT_ONCE * stride) {
        Letter seen[AT_ONCE];
        for (bool complete = false; !complete;) {
#pragma unroll
            for (int i = 0; i < AT_ONCE; i++)
                seen[i] = peek_letter(first + min(i, count - 1) * stride);
            complete = true;
#pragma unroll
            for (const Letter &letter : seen)
                complete &= min(min(min(letter.columns.x, letter.columns.y), min(letter.columns.z, letter.columns.w)),
                                letter.log_sum) != 0;
        }
#pragma unroll
        for (int i = 0; i < AT_ONCE; i++) {
            const uint4 words = seen[i].columns;
            blend.add({__uint_as_float(words.x), __uint_as_float(words.y), __uint_as_float(words.z),
                       __uint_as_float(words.w)},
                      i < count ? __uint_as_float(seen[i].log_sum) : -INFINITY);
            if (i < count) {
                first[i * stride].columns = {};
                first[i * stride].log_sum = 0;
            }
        }
    }
}
