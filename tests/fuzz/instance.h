/* A very small scheduler, whose one rank is played by the fuzzer. */
#pragma once

#include "common/arena.h"
#include "common/memory.h"
#include "scheduler_proc/scheduler.h"

enum {
    VOCABULARY_SIZE = 32,
    CONTEXT_TOKENS = 48,
    PAGE_TOKENS = 2,
    PAGES = 24,
    SLOTS = 3,
    STEP_ROWS = 16,
};

typedef struct {
    Options options;
    Scheduler *scheduler;
    Arena arena;
    ARRAY(Pb__Step *) steps;
    size_t answered_steps;
    uint64_t submits;
    int64_t now_ns;
} Instance;

/* It must not move afterwards. */
void instance_start(Instance *instance, int flag_count, char **flags);
void instance_release(Instance *instance);

/* Both return false as the scheduler does. */

/* Under the next id, and for the one shard, so that it is not refused for either. */
bool instance_submit(Instance *instance, Pb__Submit *submit, Error *error);
/* The oldest step's result, if any is owed. It has the right number and count of tokens, so that its other parts are
 * looked at. */
bool instance_answer_step(Instance *instance, Text *input, Error *error);
