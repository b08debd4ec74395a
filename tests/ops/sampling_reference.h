/* The rules of sampling.h for one row, by sorting, in double precision. */
#pragma once

#include "kernels/sampling.h"

typedef struct {
    LogitRow row; /* its offsets are ignored */
    int32_t vocabulary_size;
    const float *logits;
    const int32_t *generated;
    int32_t generated_count;
    const TokenValue *biases;
    const uint32_t *mask; /* or NULL */
} SamplingInput;

typedef struct {
    double logprob;
    int32_t token;
} Ranked;

typedef struct {
    double *logprobs; /* by token */
    Ranked *ranked;   /* likeliest first, then by id */
    /* How many of `ranked` are kept however f32 rounds near a limit, and how many can be. */
    int32_t surely_kept;
    int32_t possibly_kept;
    double error; /* of a log-probability computed in f32 */
} Distribution;

Distribution distribution_compute(const SamplingInput *input);
void distribution_release(Distribution *distribution);
