/* Decides what a step computes: a row for each decoding request, then prompts under way, then new ones. */
#pragma once

#include "scheduler_proc/state.h"

/* Fills a step that has been begun. It stays empty when nothing can run. */
void planner_fill(Scheduler *scheduler, Step *step);
/* Learns from how long the device took over a step. */
void planner_note_duration(Scheduler *scheduler, const Step *step, int64_t duration_ns);
