/* How decode blocks hand each other partial results. A Letter is four columns, each cut to its top 23 bits and followed
 * by a set bit and one byte of the head's log-sum. So every word shows by itself that it has arrived, and there is no
 * fence and no counter: the delay is one write to L2 and one read. The receiver leaves zeros behind. */
#pragma once

#include "kernels/cuda/attention/blend.cuh"

__device__ inline void send_letter(Letter *letter, const Blend &blend)
{
    const Vector<float, 4> columns = blend.result();
    const uint32_t log_sum = __float_as_uint(blend.log_sum());
    auto word = [&](int i) { return (__float_as_uint(columns.at[i]) & ~0xffu) | 0x100 | (log_sum >> 8 * i & 0xff); };
    asm volatile("st.relaxed.gpu.global.v4.b32 [%0], {%1,%2,%3,%4};" ::"l"(letter), "r"(word(0)), "r"(word(1)),
                 "r"(word(2)), "r"(word(3))
                 : "memory");
}

__device__ inline Letter peek_letter(const Letter *letter)
{
    Letter seen;
    asm volatile("ld.relaxed.gpu.global.v4.b32 {%0,%1,%2,%3}, [%4];"
                 : "=r"(seen.x), "=r"(seen.y), "=r"(seen.z), "=r"(seen.w)
                 : "l"(letter)
                 : "memory");
    return seen;
}

__device__ inline float letter_log_sum(Letter letter)
{
    return __uint_as_float(
        __byte_perm(__byte_perm(letter.x, letter.y, 0x40), __byte_perm(letter.z, letter.w, 0x40), 0x5410));
}

__device__ inline float4 letter_columns(Letter letter)
{
    auto column = [](uint32_t word) { return __uint_as_float(word & ~0xffu); };
    return {column(letter.x), column(letter.y), column(letter.z), column(letter.w)};
}

/* Waits for the letters at `first`, `first + stride` and so on, and adds them in that order. */
__device__ inline void receive_letters(Blend &blend, Letter *first, int stride, int count)
{
    constexpr int AT_ONCE = 8;
#pragma unroll 1
    for (; count > 0; count -= AT_ONCE, first += AT_ONCE * stride) {
        Letter seen[AT_ONCE] = {};
        for (bool complete = false; !complete;) {
#pragma unroll
            for (int i = 0; i < AT_ONCE; i++)
                if (i < count)
                    seen[i] = peek_letter(first + i * stride);
            complete = true;
#pragma unroll
            for (int i = 0; i < AT_ONCE; i++)
                complete &= i >= count || (seen[i].x & seen[i].y & seen[i].z & seen[i].w) != 0;
        }
#pragma unroll
        for (int i = 0; i < AT_ONCE; i++) {
            blend.add(letter_columns(seen[i]), i < count ? letter_log_sum(seen[i]) : -INFINITY);
            if (i < count)
                first[i * stride] = {};
        }
    }
}
