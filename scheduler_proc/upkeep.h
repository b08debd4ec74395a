/* Pausing, and the orders of upkeep.proto: the scheduler passes them to its ranks one at a time, and keeps its steps
 * and its prefix cache in line with what they change. */
#pragma once

#include "common/memory.h"
#include "scheduler_proc/rank_set.h"
#include "scheduler_proc/scheduler.h"

/* Idle when zeroed. */
typedef struct {
    ARRAY(Pb__Control *) controls; /* the first is under way */
    Arena arena;
    bool has_begun;
    RankSet answered;
    char *refusal;
    double allowed_seconds; /* for the order that has begun */
    int64_t begun_ns;
    bool has_staged_weights;

    bool is_paused;
    bool lacks_weights;
    bool lacks_kv_cache;
} Upkeep;

void upkeep_release(Upkeep *upkeep);

/* For PAUSE, RETRACT, CONTINUE and UPKEEP. */
void upkeep_take_control(Scheduler *scheduler, const Pb__Control *control);
bool upkeep_take_done(Scheduler *scheduler, int32_t rank, const Pb__UpkeepDone *done, Error *error);

/* Goes on with whatever was waiting for the steps in flight. Returns whether more steps may be issued. */
bool upkeep_advance(Scheduler *scheduler);

/* An order that reads no files has --watchdog-timeout, like a step. NO_DEADLINE for any other. */
int64_t upkeep_deadline_ns(const Scheduler *scheduler);
bool upkeep_check_deadline(const Scheduler *scheduler, Error *error);

void upkeep_tell_ranks(const Scheduler *scheduler, Pb__Upkeep *order);
