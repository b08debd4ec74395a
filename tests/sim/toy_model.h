/* A model made of hashes. A position's KV depends on all the KV before it, and everything that a row yields depends on
 * all the KV up to it, so one stale or wrongly shared entry changes the output. */
#pragma once

#include "tests/sim/job.h"
#include "tests/sim/random.h"

enum {
    HIDDEN_WIDTH = 2,
};

/* A context is the digest of the KV so far; it starts at 0. */
static inline uint64_t toy_attend(uint64_t context, uint64_t kv)
{
    return context * UINT64_C(0x100000001b3) + kv;
}

/* A real model never sees the salt. Here it marks the KV, so that a hit across salts shows. */
static inline uint64_t toy_kv(const JobSpec *spec, int32_t weights, uint64_t context, int32_t input)
{
    return mix(mix(context, (uint64_t)input), spec->adapter << 32 | (uint64_t)weights << 16 | (uint64_t)spec->salt);
}

static inline bool toy_media_covers(JobMedia media, int32_t position)
{
    return position >= media.position && position < media.position + media.token_count;
}

/* What a position computes its KV from. */
static inline int32_t toy_input(JobMedia media, int32_t position, int32_t token)
{
    return toy_media_covers(media, position) ? -(media.content << 16 | media.token_count) : token;
}

static inline int32_t toy_draw(uint64_t context, uint64_t seed, uint64_t grammar_state, int32_t vocabulary_size)
{
    return (int32_t)(mix(mix(context, seed), grammar_state) % (uint64_t)vocabulary_size);
}

/* The state starts at 0, and stays there without a grammar. */
static inline uint64_t toy_grammar_accept(uint64_t state, int32_t token)
{
    return mix(state, (uint64_t)token);
}

static inline bool toy_grammar_has_ended(uint64_t state)
{
    return state % 24 == 1;
}

/* Rank 0 is the token's own score, and the rest are the top ones. */
static inline float toy_score(uint64_t context, int32_t token, int32_t rank)
{
    return (float)(mix(mix(context, (uint64_t)token), (uint64_t)rank) >> 44);
}

static inline float toy_hidden_state(uint64_t context, int32_t column)
{
    return toy_score(context, -1, column);
}

/* What the request yields when it runs alone and in one piece, with no pages. */
Yield toy_run_alone(const JobSpec *spec, int32_t vocabulary_size);
void yield_release(Yield *yield);
