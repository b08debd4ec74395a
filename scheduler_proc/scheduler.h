/* The scheduler's core. Messages and times go in, and messages come out through the outlet; it does no I/O and reads
 * no clock, so a simulation can drive it exactly as the process does.
 *
 * Give it all the messages that have arrived, then call scheduler_advance. A function that returns false has met a
 * peer that broke the protocol or stalled, and the instance cannot go on. */
#pragma once

#include "common/options.h"
#include "proto/front.pb-c.h"
#include "proto/worker.pb-c.h"
#include "scheduler_proc/deadline.h"
#include "scheduler_proc/rank_set.h"

typedef struct Scheduler Scheduler;

/* A message is valid only during the call, which must not come back into the scheduler. */
typedef struct {
    void *context;
    void (*to_workers)(void *context, RankRange ranks, const Pb__ToWorker *message);
    void (*to_front)(void *context, const Pb__FromScheduler *message);
} SchedulerOutlet;

/* `options` must outlive it. */
Scheduler *scheduler_create(const Options *options, const Pb__Capacity *capacity, int32_t rank_count,
                            SchedulerOutlet outlet);
void scheduler_destroy(Scheduler *scheduler);

/* Prompt and output together. */
int32_t scheduler_request_tokens_max(const Scheduler *scheduler);

/* Neither borrows anything from the message. */
bool scheduler_take_from_front(Scheduler *scheduler, const Pb__ToScheduler *message, int64_t now_ns, Error *error);
bool scheduler_take_from_worker(Scheduler *scheduler, int32_t rank, const Pb__FromWorker *message, int64_t now_ns,
                                Error *error);

/* Issues the steps that there is room for, and only then reports to the front, so that the device never waits. */
bool scheduler_advance(Scheduler *scheduler, int64_t now_ns, Error *error);
/* When to advance again if no message comes, or NO_DEADLINE. */
int64_t scheduler_deadline_ns(const Scheduler *scheduler);
bool scheduler_has_shut_down(const Scheduler *scheduler);
