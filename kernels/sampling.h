/* One pass of the head, as the device sees it: the rows that need logits, and what to do with each.
 *
 * For a row that draws, in this order:
 *   1. Penalties, over the tokens generated so far: repetition (divide a positive logit, multiply a negative one),
 *      then subtract frequency * count + presence. Then add the biases, and set masked tokens to -infinity.
 *   2. Divide by the temperature; greedy counts as 1. Log-probabilities are taken here.
 *   3. Keep a token if fewer than top_k are strictly likelier, those hold less than top_p of the whole probability,
 *      and it is at least min_p times as likely as the likeliest.
 *   4. Take the kept token with the largest logit + sampling_noise, or the largest logit when greedy. The lowest id
 *      wins a tie. It goes to the result and to the slot table.
 * A row with a given token skips 3 and 4. A NaN logit counts as -infinity. */
#pragma once

#include <math.h>
#include <stdbool.h>
#include <stdint.h>

enum {
    TOKEN_DRAW = -1,   /* in LogitRow.token */
    TOKEN_FAILED = -2, /* in LogitResult.token: no logit was finite. The slot table gets token 0. */
};

typedef struct {
    int32_t token;
    float logprob;
} LogitResult;

typedef struct {
    int32_t row; /* in the batch */
    int32_t slot;
    int32_t token;     /* to score, or TOKEN_DRAW */
    LogitResult *echo; /* if set, a drawn token is written here too, where it outlasts the pass */

    float temperature; /* 0 is greedy */
    int32_t top_k;     /* 0 keeps all */
    float top_p;
    float min_p;
    uint64_t seed;

    int32_t prompt_tokens; /* penalties count the positions from here up to the row's own */
    float frequency_penalty;
    float presence_penalty;
    float repetition_penalty;
    int32_t first_bias; /* in LogitPass.biases; no token twice */
    int32_t bias_count;
    int32_t mask; /* a row of LogitPass.masks, or -1 */

    int32_t scored;       /* whether to fill LogitResult.logprob and the following */
    int32_t top_count;    /* at most the vocabulary */
    int32_t first_chosen; /* in LogitPass.chosen_tokens */
    int32_t chosen_count;
    int32_t first_score; /* in LogitPass.scores: top_count entries, best first, then chosen_count */
} LogitRow;

typedef struct {
    int32_t token;
    float value;
} TokenValue;

/* Passes of the head are never captured, so the pointers (to device memory) may differ from one to the next. */
typedef struct {
    int32_t row_count;
    /* Whether any row needs these stages. A backend may skip a stage that none does. */
    bool adjusts;
    bool truncates;
    bool scores_rows;
    bool is_greedy; /* none does, and none has a temperature */

    const LogitRow *rows;
    const TokenValue *biases;
    const uint32_t *masks; /* rows of ceil(vocabulary / 32) words; a set bit allows its token */
    const int32_t *chosen_tokens;

    LogitResult *results; /* [row_count] */
    TokenValue *scores;
} LogitPass;

#ifdef __CUDACC__
#define SAMPLING_FUNCTION static inline __host__ __device__
#else
#define SAMPLING_FUNCTION static inline
#endif

SAMPLING_FUNCTION uint64_t sampling_mix(uint64_t bits)
{
    bits = (bits ^ bits >> 30) * UINT64_C(0xbf58476d1ce4e5b9);
    bits = (bits ^ bits >> 27) * UINT64_C(0x94d049bb133111eb);
    return bits ^ bits >> 31;
}

/* `position` is that of the row that the token is drawn from. */
SAMPLING_FUNCTION uint64_t sampling_stream(uint64_t seed, int32_t position)
{
    return sampling_mix(sampling_mix(seed) + (uint64_t)position);
}

SAMPLING_FUNCTION uint32_t sampling_bits(uint64_t stream, int32_t token)
{
    return (uint32_t)(sampling_mix(stream + (uint64_t)token * UINT64_C(0x9e3779b97f4a7c15)) >> 32);
}

/* Gumbel noise. The token with the largest logit + noise is a draw from the softmax, whatever else is in the batch.
 * Large noise comes from a small `uniform`, where a float is finest, so unlikely tokens keep their true odds. */
SAMPLING_FUNCTION float sampling_noise(uint64_t stream, int32_t token)
{
    float uniform = fminf(((float)sampling_bits(stream, token) + 0.5f) * 0x1p-32f, 0x1.fffffep-1f);
    return -logf(-log1pf(-uniform));
}
