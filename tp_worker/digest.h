/* A hash by which ranks show that they hold the same model and drew the same tokens. It guards only against mistakes.
 */
#pragma once

#include "kernels/sampling.h"

/* A digest starts at 0. */
static inline uint64_t digest_add(uint64_t digest, int64_t value)
{
    return sampling_mix(digest + 1) ^ (uint64_t)value;
}

static inline uint64_t digest_add_float(uint64_t digest, float value)
{
    int exponent;
    float fraction = frexpf(value, &exponent);
    return digest_add(digest_add(digest, exponent), (int64_t)(fraction * 0x1p24f));
}
