/* Decides which waiting requests start, and when.
 *
 * A request starts when there is a slot, and the pool holds its known tokens with room left for a share of the growth
 * that it and the running requests are allowed. Requests stop early and end at different times, so all of that growth
 * is rarely needed: the share rises with each preemption and sinks with each request that finishes. */
#pragma once

#include "scheduler_proc/state.h"

#define ADMISSION_FIRST_RESERVE_SHARE 0.5

enum {
    ADMISSION_CANDIDATES_MAX = 512, /* how far into the queue one step looks */
};

/* One step's pass over the waiting queue. It begins zeroed, but for `shard` and `step`. */
typedef struct {
    Shard *shard;
    Request *candidates[ADMISSION_CANDIDATES_MAX];
    size_t candidate_count;
    size_t next;
    const Step *step; /* being filled */
    int64_t reserved_pages;
    int64_t reserved_window_pages;
} Admission;

/* Without this, there are no candidates. */
void admission_gather(Admission *admission);
/* Starts the next request and returns it, or NULL if none can start. It must outrank `rival`, unless that is NULL. */
Request *admission_start_next(Admission *admission, const Request *rival);

/* Turns away the requests at the end of a queue that is longer than --max-queued-requests. */
void admission_trim_queue(Shard *shard);

void admission_note_shortage(Shard *shard);
void admission_note_completion(Shard *shard);
