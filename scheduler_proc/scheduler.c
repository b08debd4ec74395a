#include "scheduler_proc/scheduler.h"

#include <inttypes.h>

#include "common/arithmetic.h"
#include "common/window_pages.h"
#include "scheduler_proc/admission.h"
#include "scheduler_proc/controls.h"
#include "scheduler_proc/intake.h"
#include "scheduler_proc/planner.h"
#include "scheduler_proc/results.h"

static void start_shard(Scheduler *scheduler, int32_t number, const Pb__Capacity *capacity)
{
    int32_t rank_count = scheduler->layout.shard_ranks;
    Shard *shard = &scheduler->shards[number];
    *shard = (Shard){
        .scheduler = scheduler,
        .ranks = {number * rank_count, rank_count},
        .pool = page_pool_create(capacity->page_count, capacity->page_tokens,
                                 !scheduler->options->disable_radix_cache && !capacity->keeps_prompts_whole),
        .reserve_share = ADMISSION_FIRST_RESERVE_SHARE,
        .load = PB__LOAD__INIT,
    };
    if (capacity->window_tokens)
        page_pool_add_windows(shard->pool, capacity->window_page_count, capacity->window_tokens);
    shard->load.shard = number;
    TAILQ_INIT(&shard->waiting);
    TAILQ_INIT(&shard->running);
    for (int32_t slot = capacity->slot_count - 1; slot >= 0; slot--)
        array_push(&shard->free_slots, slot);
}

static void release_shard(Shard *shard)
{
    for (size_t i = 0; i < COUNT_OF(shard->steps); i++)
        step_release(&shard->steps[i]);
    page_pool_destroy(shard->pool);
    free(shard->free_slots.items);
}

Scheduler *scheduler_create(const Options *options, const Pb__Capacity *capacity, int32_t rank_count,
                            SchedulerOutlet outlet)
{
    int64_t pool_tokens = (int64_t)(capacity->page_count - 1) * capacity->page_tokens;
    Scheduler *scheduler = NEW(Scheduler);
    *scheduler = (Scheduler){
        .options = options,
        .outlet = outlet,
        .layout = layout_make(options, rank_count, capacity->graph_tokens, capacity->step_tokens),
        .rank_count = rank_count,
        .vocabulary_size = capacity->vocabulary_size,
        .page_tokens = capacity->page_tokens,
        .window_span_pages =
            capacity->window_tokens ? window_span_pages(capacity->window_tokens, capacity->page_tokens) : 0,
        .keeps_prompts_whole = capacity->keeps_prompts_whole,
        .step_rows_max = capacity->step_tokens,
        .request_tokens_max = (int32_t)MIN(pool_tokens, capacity->context_tokens),
        .guess_policy = {speculation_of(options), .is_fixed = options->speculative_fixed_depth},
        .shards = NEW_ARRAY(Shard, options_shard_count(options)),
        .adapters = adapters_make(options),
        .weights_fingerprint = capacity->weights_fingerprint,
    };
    for (int32_t number = 0; number < scheduler->layout.shard_count; number++)
        start_shard(scheduler, number, capacity);
    return scheduler;
}

void scheduler_destroy(Scheduler *scheduler)
{
    if (!scheduler)
        return;
    for (Shard *shard = scheduler->shards; shard < state_shards_end(scheduler); shard++)
        release_shard(shard);
    request_table_release(&scheduler->requests);
    outbox_release(&scheduler->outbox);
    upkeep_release(&scheduler->upkeep);
    adapters_release(&scheduler->adapters);
    free(scheduler->shards);
    free(scheduler->pending_flushes.items);
    free(scheduler->profile.failure);
    free(scheduler);
}

int32_t scheduler_request_tokens_max(const Scheduler *scheduler)
{
    return scheduler->request_tokens_max;
}

bool scheduler_has_shut_down(const Scheduler *scheduler)
{
    return scheduler->has_shut_down;
}

/* Messages */

bool scheduler_take_from_front(Scheduler *scheduler, const Pb__ToScheduler *message, int64_t now_ns, Error *error)
{
    scheduler->now_ns = now_ns;
    for (size_t i = 0; i < message->n_submits; i++)
        if (!intake_submit(scheduler, message->submits[i], error))
            return false;
    for (size_t i = 0; i < message->n_cancels; i++) {
        Request *request = request_table_find(&scheduler->requests, message->cancels[i]);
        if (request && !request->is_finished)
            state_finish(request->shard, request, NULL, PB__FINISH__REASON__CANCELLED, NULL);
    }
    for (size_t i = 0; i < message->n_controls && !scheduler->has_shut_down; i++)
        controls_take(scheduler, message->controls[i]);
    return true;
}

bool scheduler_take_from_worker(Scheduler *scheduler, int32_t rank, const Pb__FromWorker *message, int64_t now_ns,
                                Error *error)
{
    scheduler->now_ns = now_ns;
    if (message->hello || message->has_started)
        return error_set(error, ERROR_SYSTEM, "Rank %d began its handshake again.", rank);
    if (message->step_result && !results_take(scheduler, rank, message->step_result, error))
        return false;
    if (message->upkeep_done && !upkeep_take_done(scheduler, rank, message->upkeep_done, error))
        return false;
    for (size_t i = 0; i < message->n_done; i++) {
        const Pb__Done *done = message->done[i];
        if (!(done->has_grammar_id ? intake_take_prepared(scheduler, rank, done, error)
                                   : controls_take_done(scheduler, rank, done, error)))
            return false;
    }
    return true;
}

/* Advancing */

/* Each shard is sent its own rows, under one header. A lone shard needs none, unless its step is split. */
static void send_step(Scheduler *scheduler, uint64_t number)
{
    const Layout *layout = &scheduler->layout;
    int32_t shard_rows[RANKS_MAX], sizes[2 * RANKS_MAX];
    bool has_long = false;
    for (int32_t i = 0; i < layout->shard_count; i++) {
        const Step *step = state_step(&scheduler->shards[i], number);
        shard_rows[i] = step->row_count;
        has_long |= step->has_long;
    }
    StepSize size = layout_size_step(layout, shard_rows, has_long, sizes);
    Pb__StepHeader header = PB__STEP_HEADER__INIT;
    header.shard_rows = sizes;
    header.n_shard_rows = (size_t)size.size_count;
    header.has_long = has_long;
    header.is_captured = size.is_captured;

    for (Shard *shard = scheduler->shards; shard < state_shards_end(scheduler); shard++) {
        Pb__Step plan = step_message(state_step(shard, number));
        plan.header = size.size_count > 1 ? &header : NULL;
        Pb__ToWorker message = PB__TO_WORKER__INIT;
        message.step = &plan;
        state_tell_shard(shard, &message);
    }
}

/* Returns false if there was nothing to run. */
static bool issue_step(Scheduler *scheduler)
{
    uint64_t number = scheduler->issued_steps;
    if (!planner_fill(scheduler, number))
        return false;
    if (!state_steps_in_flight(scheduler))
        scheduler->busy_since_ns = scheduler->now_ns;
    scheduler->issued_steps++;
    *state_reported(scheduler, number) = (RankSet){0};
    send_step(scheduler, number);
    return true;
}

static void issue_steps(Scheduler *scheduler)
{
    uint64_t depth = scheduler->options->disable_overlap_schedule ? 1 : STEPS_IN_FLIGHT_MAX;
    if (state_steps_in_flight(scheduler) == depth)
        return;
    adapters_arrange(scheduler);
    while (issue_step(scheduler) && state_steps_in_flight(scheduler) < depth)
        continue;
    /* Only here, so that no request is turned away before it has had a chance to start. */
    for (Shard *shard = scheduler->shards; shard < state_shards_end(scheduler); shard++)
        admission_trim_queue(shard);
}

static void measure_load(Shard *shard)
{
    Pb__Load *load = &shard->load;
    load->running_requests = shard->unfinished_count - shard->waiting_count;
    load->waiting_requests = shard->waiting_count;
    load->used_tokens = (int64_t)page_pool_held_count(shard->pool) * shard->scheduler->page_tokens;
    load->cached_tokens = (int64_t)page_pool_idle_count(shard->pool) * shard->scheduler->page_tokens;
    load->pending_tokens = state_pending_tokens(shard);
}

static void report_to_front(Scheduler *scheduler)
{
    for (Shard *shard = scheduler->shards; shard < state_shards_end(scheduler); shard++) {
        if (shard->load_has_changed) {
            measure_load(shard);
            array_push(&scheduler->outbox.loads, &shard->load);
            shard->load_has_changed = false;
        }
    }
    if (outbox_is_empty(&scheduler->outbox))
        return;
    Pb__FromScheduler message = outbox_message(&scheduler->outbox);
    scheduler->outlet.to_front(scheduler->outlet.context, &message);
    outbox_clear(&scheduler->outbox);
}

static int64_t step_deadline_ns(const Scheduler *scheduler)
{
    if (!state_steps_in_flight(scheduler))
        return NO_DEADLINE;
    return deadline_after(scheduler->busy_since_ns, scheduler->options->watchdog_timeout);
}

int64_t scheduler_deadline_ns(const Scheduler *scheduler)
{
    return MIN(step_deadline_ns(scheduler), upkeep_deadline_ns(scheduler));
}

static bool check_watchdog(Scheduler *scheduler, Error *error)
{
    if (scheduler->now_ns < step_deadline_ns(scheduler))
        return true;
    uint64_t number = scheduler->retired_steps;
    RankNames stalled = rank_set_name_missing(state_reported(scheduler, number), scheduler->rank_count);
    return error_set(error, ERROR_UNAVAILABLE,
                     "Step %" PRIu64 " stalled: %s did not report it within %g s (--watchdog-timeout).", number,
                     stalled.text, scheduler->options->watchdog_timeout);
}

bool scheduler_advance(Scheduler *scheduler, int64_t now_ns, Error *error)
{
    scheduler->now_ns = now_ns;
    if (scheduler->has_shut_down)
        return true;
    bool may_issue = upkeep_advance(scheduler);
    if (controls_complete_flushes(scheduler) && may_issue)
        issue_steps(scheduler);
    report_to_front(scheduler);
    return check_watchdog(scheduler, error) && upkeep_check_deadline(scheduler, error);
}
