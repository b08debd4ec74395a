#include "scheduler_proc/state.h"

#include "common/arithmetic.h"
#include "common/clock.h"

static bool goes_before(const Request *a, const Request *b)
{
    return a->priority != b->priority ? a->priority > b->priority : a->arrival_number < b->arrival_number;
}

static void enqueue(RequestQueue *queue, Request *request)
{
    Request *last = TAILQ_LAST(queue, RequestQueue);
    if (!last || goes_before(last, request)) {
        TAILQ_INSERT_TAIL(queue, request, queue_entry);
        return;
    }
    Request *next = TAILQ_FIRST(queue);
    while (goes_before(next, request))
        next = TAILQ_NEXT(next, queue_entry);
    TAILQ_INSERT_BEFORE(next, request, queue_entry);
}

static void count_waiting(Scheduler *scheduler, const Request *request, int32_t change)
{
    scheduler->waiting_count += change;
    scheduler->unstarted_count += request->has_run ? 0 : change;
    scheduler->waiting_tokens += (int64_t)change * request_known_tokens(request);
    scheduler->load_has_changed = true;
}

static void start_waiting(Scheduler *scheduler, Request *request)
{
    request->state = REQUEST_WAITING;
    enqueue(&scheduler->waiting, request);
    count_waiting(scheduler, request, 1);
}

static void stop_waiting(Scheduler *scheduler, Request *request)
{
    TAILQ_REMOVE(&scheduler->waiting, request, queue_entry);
    count_waiting(scheduler, request, -1);
    if (!request->has_run)
        request->queued_seconds = (float)(scheduler->now_ns - request->arrival_ns) / NS_PER_SECOND;
}

void state_accept(Scheduler *scheduler, Request *request)
{
    request->arrival_number = scheduler->arrival_count++;
    request->arrival_ns = scheduler->now_ns;
    scheduler->unfinished_count++;
    request_table_add(&scheduler->requests, request);
    start_waiting(scheduler, request);
}

void state_start(Scheduler *scheduler, Request *request, PrefixMatch match)
{
    stop_waiting(scheduler, request);
    request->state = REQUEST_RUNNING;
    enqueue(&scheduler->running, request);
    request->slot = scheduler->free_slots.items[--scheduler->free_slots.count];
    request->admitted_tokens = request_known_tokens(request);
    request->issued_rows = match.page_count * scheduler->page_tokens;

    int32_t page_count = DIVIDE_UP(request->admitted_tokens, scheduler->page_tokens);
    page_pool_share(scheduler->pool, &request->table, match);
    CHECK(page_pool_extend(scheduler->pool, &request->table, page_count - match.page_count));
    page_pool_promise(scheduler->pool, &request->table, request_prefix(request, request->admitted_tokens));

    if (!request->has_run) {
        request->has_run = true;
        request->cached_tokens = request->issued_rows;
        scheduler->load.prompt_tokens_cached += (uint64_t)request->cached_tokens;
    }
}

void state_drain(Scheduler *scheduler, Request *request)
{
    CHECK(request->state == REQUEST_RUNNING);
    TAILQ_REMOVE(&scheduler->running, request, queue_entry);
    request->state = REQUEST_DRAINING;
    scheduler->draining_count++;
}

static void give_up_slot(Scheduler *scheduler, Request *request)
{
    /* A row issued ahead for a request that then finished may hold a token that was never confirmed. */
    int32_t written = MIN(request->issued_rows, request_known_tokens(request));
    page_pool_release(scheduler->pool, &request->table, request_prefix(request, written));
    array_push(&scheduler->free_slots, request->slot);
    scheduler->draining_count--;
    scheduler->load_has_changed = true;
}

static void forget(Scheduler *scheduler, Request *request)
{
    if (request->has_grammar) {
        Pb__ToWorker message = PB__TO_WORKER__INIT;
        message.released_grammars = &request->id;
        message.n_released_grammars = 1;
        scheduler->outlet.to_workers(scheduler->outlet.context, &message);
    }
    request_table_remove(&scheduler->requests, request);
}

void state_settle(Scheduler *scheduler, Request *request)
{
    if (request->state == REQUEST_DRAINING && request->steps_in_flight == 0) {
        give_up_slot(scheduler, request);
        if (request->is_finished)
            request->state = REQUEST_DONE;
        else
            start_waiting(scheduler, request);
    }
    if (request->state == REQUEST_DONE && !state_awaits_grammar(scheduler, request))
        forget(scheduler, request);
}

void state_preempt(Scheduler *scheduler, Request *request)
{
    request->preemptions++;
    scheduler->load.preemptions++;
    state_drain(scheduler, request);
    state_settle(scheduler, request);
}

void state_finish(Scheduler *scheduler, Request *request, Pb__Output *output, Pb__Finish__Reason reason,
                  const char *message)
{
    CHECK(!request->is_finished);
    request->is_finished = true;
    scheduler->unfinished_count--;
    if (request->state == REQUEST_RUNNING) {
        state_drain(scheduler, request);
    } else if (request->state == REQUEST_WAITING) {
        stop_waiting(scheduler, request);
        request->state = REQUEST_DONE;
    }
    outbox_set_finish(&scheduler->outbox, output ? output : outbox_add_output(&scheduler->outbox, request), reason,
                      message);
    state_settle(scheduler, request);
}
