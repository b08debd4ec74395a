/* What one request asks of the head: how its tokens are drawn, and what is reported beside them. */
#pragma once

#include "common/memory.h"
#include "kernels/sampling.h"
#include "proto/worker.pb-c.h"
#include "tp_worker/grammar/grammar.h"

/* What the worker can offer a request. */
typedef struct {
    int32_t vocabulary_size;
    bool returns_hidden_states;
    Grammars *grammars; /* NULL without structured output */
} SamplerContext;

/* Empty when zeroed. */
typedef struct {
    LogitRow rule; /* the fields that are the same for all of the request's draws */
    int32_t min_new_tokens;

    /* Bans on the stop tokens, then biases on other tokens, then biases on stop tokens. A draw takes the first two
     * runs or the last two. */
    ARRAY(TokenValue) biases;
    int32_t ban_count;
    int32_t stop_bias_count;

    bool scores_outputs;
    int32_t first_scored_position; /* in the prompt; INT32_MAX for none */
    ARRAY(int32_t) chosen_tokens;
    Pb__Scoring__HiddenStates hidden_states;

    Matcher *matcher;
    char *failure; /* why the request cannot go on, or NULL */
} Sampler;

typedef struct {
    const TokenValue *items;
    int32_t count;
} Biases;

/* A request that cannot be served gets a `failure`, and harmless rules until it has left. */
Sampler sampler_make(const Pb__Admission *admission, const SamplerContext *context);
void sampler_release(Sampler *sampler);

/* For the token that is drawn from the row at `position`. */
Biases sampler_biases(const Sampler *sampler, int32_t position);

/* Takes note of a drawn token, or of TOKEN_FAILED. Returns whether it completes the grammar. */
bool sampler_accept(Sampler *sampler, int32_t token);
