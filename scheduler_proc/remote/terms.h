/* What this instance tells a peer of itself, and whether the peer's pages mean the same as its own. */
#pragma once

#include <limits.h>

#include "proto/fact_list.h"
#include "proto/transfer.pb-c.h"
#include "scheduler_proc/state.h"

typedef struct {
    Arena arena;
    FactList facts;
    Pb__Build build;
    char host[HOST_NAME_MAX + 1];
    int32_t rank_count;
    RankSet heard;
    Pb__PagePort **ports; /* by rank, on the prefill side */
} Terms;

/* It then points into itself. The caller adds the facts that it knows, and the movers bring the rest. */
void terms_start(Terms *terms, int32_t rank_count);
void terms_release(Terms *terms);
void terms_take_hello(Terms *terms, int32_t rank, const Pb__MoverHello *hello);

/* Until then, no peer is spoken to. */
static inline bool terms_are_complete(const Terms *terms)
{
    return terms->heard.count == terms->rank_count;
}

/* Borrows from `terms`. */
Pb__Greeting terms_greeting(Terms *terms, const Scheduler *scheduler);
bool terms_check(const Terms *terms, const Scheduler *scheduler, const Pb__Greeting *theirs, Error *error);
