/* The commands of the tokenizer process: flushing the cache, profiling and shutting down. The rest go to upkeep.h. */
#pragma once

#include "scheduler_proc/state.h"

void controls_take(Scheduler *scheduler, const Pb__Control *control);
/* Takes a rank's answer to a Profile. */
bool controls_take_done(Scheduler *scheduler, int32_t rank, const Pb__Done *done, Error *error);
/* A flush waits for the steps that still name finished requests. Returns false while one does; nothing may start. */
bool controls_complete_flushes(Scheduler *scheduler);
