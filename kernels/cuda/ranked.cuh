/* A value and its token in one word, ordered by value and then by lowest id. Zero is below them all. */
#pragma once

#include <cfloat>

#include "kernels/cuda/instructions.cuh"

using Ranked = unsigned long long;

__device__ inline Ranked rank(float value, int token)
{
    const uint32_t bits = __float_as_uint(value + 0.0f);
    return Ranked(bits >> 31 ? ~bits : bits | 1u << 31) << 32 | ~uint32_t(token);
}

/* As kernels/sampling.h has it: NaN and -infinity are never drawn. */
__device__ inline Ranked rank_logit(float logit, int token)
{
    return logit > -INFINITY ? rank(fminf(logit, FLT_MAX), token) : 0;
}

__device__ inline int token_of(Ranked ranked)
{
    return int(~uint32_t(ranked));
}

__device__ inline float value_of(Ranked ranked)
{
    const uint32_t bits = ranked >> 32;
    return __uint_as_float(bits >> 31 ? bits ^ 1u << 31 : ~bits);
}

/* Over each aligned run of LANES lanes; all of them get the result. */
template <int LANES = WARP>
__device__ inline Ranked warp_best(Ranked ranked)
{
#pragma unroll
    for (int distance = LANES / 2; distance > 0; distance /= 2)
        ranked = max(ranked, __shfl_xor_sync(ALL_LANES, ranked, distance));
    return ranked;
}
