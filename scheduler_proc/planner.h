/* Decides what a step computes: a row for each decoding request, then prompts under way, then new ones. */
#pragma once

#include "scheduler_proc/state.h"

/* Plans every shard's part of a step. Returns whether any has rows. */
bool planner_fill(Scheduler *scheduler, uint64_t number);
/* `row_count` is over all shards. */
void planner_note_duration(Scheduler *scheduler, int64_t row_count, int64_t duration_ns);
