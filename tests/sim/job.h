/* One request of a simulation: what is asked, and what has come back. */
#pragma once

#include <stdbool.h>

#include "common/memory.h"
#include "proto/front.pb-c.h"

typedef enum {
    GRAMMAR_NONE,
    GRAMMAR_GOOD,
    GRAMMAR_BAD,
} JobGrammar;

#define BAD_GRAMMAR_MESSAGE "The grammar has a fault."
#define FAILURE_MESSAGE "The logits are not numbers."

/* An image or a window of audio. The prompt has MEDIA_TOKEN at its positions. */
typedef struct {
    int32_t content; /* 0 for no item */
    int32_t position;
    int32_t token_count;
    bool is_attended;
} JobMedia;

enum {
    MEDIA_TOKEN = 0,
};

typedef struct {
    const int32_t *prompt;
    int32_t prompt_tokens;
    int32_t max_new_tokens;
    uint64_t seed;
    int32_t min_new_tokens; /* the toy model bans nothing, but no guess may be made before it */
    JobMedia media;
    int32_t salt;     /* 0 for none */
    uint64_t adapter; /* 0 for none */
    int32_t weights;  /* the fingerprint of those that it is owed */
    int64_t priority;
    int32_t shard;
    const char *prefill_host; /* or NULL */
    int32_t prefill_port;
    bool has_stop_token;
    int32_t stop_token;
    JobGrammar grammar;
    int32_t failing_position; /* the worker fails when it draws this one; 0 for never */

    bool scores_outputs;
    int32_t first_scored_position; /* of the prompt; 0 for none */
    int32_t top_count;
    Pb__Scoring__HiddenStates hidden_states;
} JobSpec;

/* Everything that a request yields. Each score and hidden state is preceded by its position. */
typedef struct {
    ARRAY(int32_t) tokens;
    ARRAY(float) scores;
    ARRAY(float) hidden_states;
    Pb__Finish__Reason reason;
} Yield;

typedef struct {
    uint64_t id;
    JobSpec spec;
    bool is_for_peer;
    bool was_cancelled;
    bool has_started;
    bool is_resumed; /* it had started before a restart */
    bool is_mixed;   /* the weights changed under it, so no output is expected of it */

    Yield received;
    int32_t output_count;
    int32_t cached_tokens;
    int32_t preemptions;
    bool is_finished;
    char *message;
    uint64_t finish_step; /* the count of steps retired by then */
} Job;

typedef ARRAY(Job *) JobList; /* by id */

static inline bool job_list_has_open(const JobList *jobs)
{
    for (size_t id = 0; id < jobs->count; id++)
        if (!jobs->items[id]->is_finished)
            return true;
    return false;
}
