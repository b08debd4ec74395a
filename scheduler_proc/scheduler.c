#include "scheduler_proc/scheduler.h"

#include <inttypes.h>

#include "common/arithmetic.h"
#include "scheduler_proc/admission.h"
#include "scheduler_proc/controls.h"
#include "scheduler_proc/planner.h"
#include "scheduler_proc/results.h"
#include "scheduler_proc/submit_check.h"

Scheduler *scheduler_create(const Options *options, const Pb__Capacity *capacity, int32_t rank_count,
                            SchedulerOutlet outlet)
{
    int64_t pool_tokens = (int64_t)(capacity->page_count - 1) * capacity->page_tokens;
    Scheduler *scheduler = NEW(Scheduler);
    *scheduler = (Scheduler){
        .options = options,
        .outlet = outlet,
        .rank_count = rank_count,
        .vocabulary_size = capacity->vocabulary_size,
        .page_tokens = capacity->page_tokens,
        .step_rows_max = capacity->step_tokens,
        .request_tokens_max = (int32_t)MIN(pool_tokens, capacity->context_tokens),
        .pool = page_pool_create(capacity->page_count, capacity->page_tokens, !options->disable_radix_cache),
        .reserve_share = ADMISSION_FIRST_RESERVE_SHARE,
        .load = PB__LOAD__INIT,
    };
    TAILQ_INIT(&scheduler->waiting);
    TAILQ_INIT(&scheduler->running);
    for (int32_t slot = capacity->slot_count - 1; slot >= 0; slot--)
        array_push(&scheduler->free_slots, slot);
    return scheduler;
}

void scheduler_destroy(Scheduler *scheduler)
{
    if (!scheduler)
        return;
    for (size_t i = 0; i < COUNT_OF(scheduler->steps); i++)
        step_release(&scheduler->steps[i]);
    request_table_release(&scheduler->requests);
    page_pool_destroy(scheduler->pool);
    outbox_release(&scheduler->outbox);
    free(scheduler->free_slots.items);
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

/* From the front */

static int64_t priority_of(const Options *options, const Pb__Submit *submit)
{
    if (!options->enable_priority_scheduling)
        return 0;
    /* The complement reverses the order, and unlike negation cannot overflow. */
    return options->schedule_low_priority_values_first ? ~submit->priority : submit->priority;
}

/* A grammar goes by the id of its request. */
static void send_prepare(const Scheduler *scheduler, const Request *request, Pb__Grammar *grammar)
{
    Pb__Prepare prepare = PB__PREPARE__INIT;
    prepare.grammar_id = request->id;
    prepare.grammar = grammar;
    prepare.stop_tokens = request->sampling->stop_tokens;
    prepare.n_stop_tokens = request->sampling->n_stop_tokens;
    Pb__ToWorker message = PB__TO_WORKER__INIT;
    message.prepares = (Pb__Prepare *[]){&prepare};
    message.n_prepares = 1;
    scheduler->outlet.to_workers(scheduler->outlet.context, &message);
}

static bool take_submit(Scheduler *scheduler, const Pb__Submit *submit, Error *error)
{
    if (request_table_find(&scheduler->requests, submit->id))
        return error_set(error, ERROR_SYSTEM, "The tokenizer process used request id %" PRIu64 " twice.", submit->id);
    Error fault;
    if (!submit_check(submit, scheduler->vocabulary_size, scheduler->request_tokens_max, &fault)) {
        outbox_add_refusal(&scheduler->outbox, submit->id, fault.message);
        return true;
    }
    Request *request = request_create(submit, scheduler->vocabulary_size);
    request->priority = priority_of(scheduler->options, submit);
    state_accept(scheduler, request);
    if (request->has_grammar)
        send_prepare(scheduler, request, submit->sampling->grammar);
    return true;
}

bool scheduler_take_from_front(Scheduler *scheduler, const Pb__ToScheduler *message, int64_t now_ns, Error *error)
{
    scheduler->now_ns = now_ns;
    for (size_t i = 0; i < message->n_submits; i++)
        if (!take_submit(scheduler, message->submits[i], error))
            return false;
    for (size_t i = 0; i < message->n_cancels; i++) {
        Request *request = request_table_find(&scheduler->requests, message->cancels[i]);
        if (request && !request->is_finished)
            state_finish(scheduler, request, NULL, PB__FINISH__REASON__CANCELLED, NULL);
    }
    for (size_t i = 0; i < message->n_controls && !scheduler->has_shut_down; i++)
        controls_take(scheduler, message->controls[i]);
    return true;
}

/* From the workers */

static bool take_prepared(Scheduler *scheduler, int32_t rank, const Pb__Done *done, Error *error)
{
    Request *request = request_table_find(&scheduler->requests, done->grammar_id);
    if (!request || !request->has_grammar || !rank_set_add(&request->prepared_ranks, rank))
        return error_set(error, ERROR_SYSTEM,
                         "Rank %d answered for grammar %" PRIu64 ", which was not awaited from it.", rank,
                         done->grammar_id);
    if (!done->ok && !request->is_finished)
        state_finish(scheduler, request, NULL, PB__FINISH__REASON__REFUSED,
                     done->message ? done->message : "The grammar could not be compiled.");
    else
        state_settle(scheduler, request);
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
    for (size_t i = 0; i < message->n_done; i++) {
        const Pb__Done *done = message->done[i];
        if (!(done->has_grammar_id ? take_prepared(scheduler, rank, done, error)
                                   : controls_take_done(scheduler, rank, done, error)))
            return false;
    }
    return true;
}

/* Advancing */

static uint64_t steps_in_flight(const Scheduler *scheduler)
{
    return scheduler->issued_steps - scheduler->retired_steps;
}

/* Returns false if there was nothing to run. */
static bool issue_step(Scheduler *scheduler)
{
    Step *step = state_step(scheduler, scheduler->issued_steps);
    step_begin(step, scheduler->issued_steps);
    planner_fill(scheduler, step);
    if (!step->row_count)
        return false;
    if (!steps_in_flight(scheduler))
        scheduler->busy_since_ns = scheduler->now_ns;
    scheduler->issued_steps++;

    Pb__Step plan = step_message(step);
    Pb__ToWorker message = PB__TO_WORKER__INIT;
    message.step = &plan;
    scheduler->outlet.to_workers(scheduler->outlet.context, &message);
    return true;
}

static void issue_steps(Scheduler *scheduler)
{
    uint64_t depth = scheduler->options->disable_overlap_schedule ? 1 : STEPS_IN_FLIGHT_MAX;
    if (steps_in_flight(scheduler) == depth)
        return;
    while (issue_step(scheduler) && steps_in_flight(scheduler) < depth)
        continue;
    /* Only here, so that no request is turned away before it has had a chance to start. */
    admission_trim_queue(scheduler);
}

static void measure_load(Scheduler *scheduler)
{
    Pb__Load *load = &scheduler->load;
    load->running_requests = scheduler->unfinished_count - scheduler->waiting_count;
    load->waiting_requests = scheduler->waiting_count;
    load->used_tokens = (int64_t)page_pool_held_count(scheduler->pool) * scheduler->page_tokens;
    load->cached_tokens = (int64_t)page_pool_idle_count(scheduler->pool) * scheduler->page_tokens;
    load->pending_tokens = scheduler->waiting_tokens;
    for (Request *request = TAILQ_FIRST(&scheduler->running); request; request = TAILQ_NEXT(request, queue_entry))
        load->pending_tokens += MAX(request->admitted_tokens - request->issued_rows, 0);
}

static void report_to_front(Scheduler *scheduler)
{
    if (outbox_is_empty(&scheduler->outbox) && !scheduler->load_has_changed)
        return;
    measure_load(scheduler);
    Pb__FromScheduler message = outbox_message(&scheduler->outbox);
    message.load = &scheduler->load;
    scheduler->outlet.to_front(scheduler->outlet.context, &message);
    outbox_clear(&scheduler->outbox);
    scheduler->load_has_changed = false;
}

int64_t scheduler_deadline_ns(const Scheduler *scheduler)
{
    if (!steps_in_flight(scheduler))
        return NO_DEADLINE;
    return deadline_after(scheduler->busy_since_ns, scheduler->options->watchdog_timeout);
}

static bool check_watchdog(Scheduler *scheduler, Error *error)
{
    if (scheduler->now_ns < scheduler_deadline_ns(scheduler))
        return true;
    const Step *step = state_step(scheduler, scheduler->retired_steps);
    RankNames stalled = rank_set_name_missing(&step->reported, scheduler->rank_count);
    return error_set(error, ERROR_UNAVAILABLE,
                     "Step %" PRIu64 " stalled: %s did not report it within %g s (--watchdog-timeout).", step->number,
                     stalled.text, scheduler->options->watchdog_timeout);
}

bool scheduler_advance(Scheduler *scheduler, int64_t now_ns, Error *error)
{
    scheduler->now_ns = now_ns;
    if (scheduler->has_shut_down)
        return true;
    if (controls_complete_flushes(scheduler))
        issue_steps(scheduler);
    report_to_front(scheduler);
    return check_watchdog(scheduler, error);
}
