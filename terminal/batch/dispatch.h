/* Sends the requests of a batch that have no result yet, many at once, and writes each result as it comes. */
#pragma once

#include "terminal/batch/output.h"
#include "terminal/batch/tally.h"
#include "terminal/target.h"

typedef struct {
    Target *target; /* open, unless every entry that is left is bad */
    BatchInput *input;
    BatchOutput *output;
    Tally *tally;
    int32_t concurrency;
    int32_t retry_seconds; /* how long the server may be away, or refuse everything as busy */
} DispatchPlan;

/* Returns true once every entry has a result. Otherwise, as after an interrupt, those in flight get none. */
bool dispatch_run(const DispatchPlan *plan, Error *error);
