/* What the parts of the core share, and the only moves that a request can make (state.c):
 *
 *   WAITING -> RUNNING    it takes a slot and pages
 *   RUNNING -> DRAINING   its last row is issued, or it finishes, or it is preempted
 *   DRAINING -> WAITING   no step names it any more, and it has not finished
 *   DRAINING or WAITING -> DONE
 *
 * Slots and pages are given up in one place, on leaving DRAINING. That is the lifetime rule: nothing is reused while
 * a step or a transfer that names it is unreported. */
#pragma once

#include "dp_attention/layout.h"
#include "scheduler_proc/adapters.h"
#include "scheduler_proc/outbox.h"
#include "scheduler_proc/request_table.h"
#include "scheduler_proc/scheduler.h"
#include "scheduler_proc/step.h"
#include "scheduler_proc/upkeep.h"

typedef struct Fetcher Fetcher;
typedef struct Supplier Supplier;

/* Ordered by priority, then by arrival. */
typedef TAILQ_HEAD(RequestQueue, Request) RequestQueue;

typedef struct {
    bool is_pending;
    uint64_t control_id;
    RankSet answered;
    char *failure;
} ProfileCall;

/* The requests, slots and pages of the ranks that attend together. Without DP attention there is one. */
struct Shard {
    Scheduler *scheduler;
    RankRange ranks;

    RequestQueue waiting;
    RequestQueue running;
    int32_t unfinished_count;
    int32_t waiting_count;
    int32_t unstarted_count; /* of the waiting; the others were preempted */
    int32_t draining_count;
    int64_t waiting_tokens;

    PagePool *pool;
    ARRAY(int32_t) free_slots;
    double reserve_share; /* of the growth that running requests are allowed, how much admission sets aside */

    Step steps[STEPS_IN_FLIGHT_MAX]; /* a ring, by number */
    bool has_room;                   /* in the step being planned, every request that decodes has found a page */
    int32_t stream_count;            /* under speculation: those requests */
    int32_t spare_guess_rows;        /* and the room that is left for their guesses */

    Pb__Load load; /* its totals are always current */
    bool load_has_changed;
};

struct Scheduler {
    const Options *options;
    SchedulerOutlet outlet;
    Layout layout;
    int32_t rank_count;
    int32_t vocabulary_size;
    int32_t page_tokens;
    int32_t window_span_pages; /* 0 unless sliding layers have pages of their own */
    int32_t step_rows_max;     /* of a shard */
    int32_t request_tokens_max;
    bool keeps_prompts_whole;
    int64_t now_ns;

    Shard *shards;
    RequestTable requests;
    uint64_t arrival_count;

    RankSet reported[STEPS_IN_FLIGHT_MAX]; /* a ring, by the step's number */
    uint64_t issued_steps;
    uint64_t retired_steps;
    int64_t busy_since_ns; /* when the device could start on the oldest step in flight */
    int64_t row_cost_ns;   /* in the last large step; 0 before there is one */
    GuessPolicy guess_policy;

    ARRAY(uint64_t) pending_flushes; /* control ids */
    ProfileCall profile;
    Upkeep upkeep;
    Adapters adapters;
    uint64_t weights_epoch; /* counts the updates */
    uint64_t weights_fingerprint;
    bool has_shut_down;

    Fetcher *fetcher; /* under disaggregation, one of the two; borrowed */
    Supplier *supplier;
    Outbox outbox;
};

static inline Shard *state_shards_end(const Scheduler *scheduler)
{
    return scheduler->shards + scheduler->layout.shard_count;
}

static inline Step *state_step(Shard *shard, uint64_t number)
{
    return &shard->steps[number % STEPS_IN_FLIGHT_MAX];
}

static inline RankSet *state_reported(Scheduler *scheduler, uint64_t step_number)
{
    return &scheduler->reported[step_number % STEPS_IN_FLIGHT_MAX];
}

static inline uint64_t state_steps_in_flight(const Scheduler *scheduler)
{
    return scheduler->issued_steps - scheduler->retired_steps;
}

static inline bool state_awaits_grammar(const Request *request)
{
    return request->has_grammar && request->prepared_ranks.count < request->shard->ranks.count;
}

static inline void state_tell_shard(const Shard *shard, const Pb__ToWorker *message)
{
    const SchedulerOutlet *outlet = &shard->scheduler->outlet;
    outlet->to_workers(outlet->context, shard->ranks, message);
}

static inline void state_tell_all_ranks(const Scheduler *scheduler, const Pb__ToWorker *message)
{
    scheduler->outlet.to_workers(scheduler->outlet.context, (RankRange){0, scheduler->rank_count}, message);
}

/* Frees the idle pages of every shard. */
void state_flush_cache(Scheduler *scheduler);
/* Prompt tokens that are not yet computed. */
int64_t state_pending_tokens(const Shard *shard);

/* The request stays with this shard, and the functions below must be given the same one. */
void state_accept(Shard *shard, Request *request);
/* There must be a free slot, and available pages for the known tokens that `match` leaves. */
void state_start(Shard *shard, Request *request, PrefixMatch match);
void state_drain(Shard *shard, Request *request);

/* These may destroy the request. */
void state_preempt(Shard *shard, Request *request);
/* `output` is the request's latest, or NULL to add one. */
void state_finish(Shard *shard, Request *request, Pb__Output *output, Pb__Finish__Reason reason, const char *message);
/* Makes any move that was waiting for a step, a transfer or a grammar. */
void state_settle(Shard *shard, Request *request);
