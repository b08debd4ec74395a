/* How deep each request guesses. A guess is made while the tokens that it is likely to win exceed those that the time
 * of its rows would have yielded. Both sides are measured: each request's record of hits, and the duration of steps
 * with and without guesses at each size of batch. So a full batch or a poor draft turns guessing down, and off. */
#pragma once

#include "common/speculation.h"

enum {
    GUESS_COST_BUCKETS = 68, /* four for each doubling of the batch */
};

/* How often a guess was right, given that those before it were. Recent ones count most. Empty when zeroed. */
typedef struct {
    float hits;
    float trials;
} GuessRecord;

typedef struct {
    double plain_ns;  /* of a step without guesses; 0 until one is seen */
    double row_share; /* of that, what a guessed row adds, with its drafting; 0 until it is seen */
    uint32_t planned_steps;
} GuessCosts;

/* Fill in the first two fields, and zero the rest. */
typedef struct {
    Speculation speculation;
    bool is_fixed; /* always the greatest depth */

    GuessCosts costs[GUESS_COST_BUCKETS];
    GuessRecord record; /* of all requests: what is expected of a new one */
    double speedup;     /* over plain decoding, lately */
    double probe_credit;

    /* For the step being planned. */
    double row_price; /* in tokens */
    int32_t least_depth;
    int32_t most_depth;
} GuessPolicy;

/* What a step that had only decoding requests came to, over all shards. */
typedef struct {
    int64_t streams;
    int64_t rows;
    int64_t tokens;
    int64_t duration_ns;
} GuessOutcome;

void guess_policy_begin_step(GuessPolicy *policy, int32_t streams);
int32_t guess_policy_depth(const GuessPolicy *policy, GuessRecord record);

void guess_policy_note_guesses(GuessPolicy *policy, GuessRecord *record, int32_t depth, int32_t accepted);
void guess_policy_note_step(GuessPolicy *policy, GuessOutcome outcome);
