/* Steps that yield several tokens. The scheduler plans a step before it knows how many of the last one's guesses were
 * right, so it counts a whole path of them as issued, and takes the wrong ones back when it is told. */
#pragma once

#include "scheduler_proc/state.h"

/* Before any shard's part of a step is planned. */
void guesses_begin_step(Scheduler *scheduler);

/* Issues a decoding request's next row together with guesses, or returns false and does nothing. The row must have
 * its page. Nobody is preempted for the guesses'. */
bool guesses_issue(Shard *shard, Step *step, Request *request);

/* Given a shard's result, makes the positions of the step's sequences exact. Results must come in order. */
bool guesses_settle(Shard *shard, Step *step, const Pb__StepResult *result, Error *error);

/* Counts what a settled sequence has yielded. */
void guesses_report(Shard *shard, const StepSequence *sequence, Pb__Output *output);

/* Tells the policy how long a step took, once all shards have settled it. */
void guesses_note_duration(Scheduler *scheduler, uint64_t number, int64_t duration_ns);
