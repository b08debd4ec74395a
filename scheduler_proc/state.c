#include "scheduler_proc/state.h"

#include "common/arithmetic.h"
#include "common/clock.h"
#include "scheduler_proc/remote/fetch.h"
#include "scheduler_proc/remote/supply.h"

static void enqueue(RequestQueue *queue, Request *request)
{
    Request *last = TAILQ_LAST(queue, RequestQueue);
    if (!last || request_goes_before(last, request)) {
        TAILQ_INSERT_TAIL(queue, request, queue_entry);
        return;
    }
    Request *next = TAILQ_FIRST(queue);
    while (request_goes_before(next, request))
        next = TAILQ_NEXT(next, queue_entry);
    TAILQ_INSERT_BEFORE(next, request, queue_entry);
}

static void count_waiting(Shard *shard, const Request *request, int32_t change)
{
    shard->waiting_count += change;
    shard->unstarted_count += request->has_run ? 0 : change;
    shard->waiting_tokens += (int64_t)change * request_known_tokens(request);
    shard->load_has_changed = true;
}

static void start_waiting(Shard *shard, Request *request)
{
    request->state = REQUEST_WAITING;
    request_set_epoch(request, shard->scheduler->weights_epoch);
    enqueue(&shard->waiting, request);
    count_waiting(shard, request, 1);
}

static void stop_waiting(Shard *shard, Request *request)
{
    TAILQ_REMOVE(&shard->waiting, request, queue_entry);
    count_waiting(shard, request, -1);
    if (!request->has_run)
        request->queued_seconds = (float)(shard->scheduler->now_ns - request->arrival_ns) / NS_PER_SECOND;
}

void state_flush_cache(Scheduler *scheduler)
{
    for (Shard *shard = scheduler->shards; shard < state_shards_end(scheduler); shard++) {
        page_pool_flush(shard->pool);
        shard->load_has_changed = true;
    }
}

int64_t state_pending_tokens(const Shard *shard)
{
    int64_t count = shard->waiting_tokens;
    for (Request *request = TAILQ_FIRST(&shard->running); request; request = TAILQ_NEXT(request, queue_entry))
        count += MAX(request->admitted_tokens - request->issued_rows, 0);
    return count;
}

void state_accept(Shard *shard, Request *request)
{
    request->shard = shard;
    request->arrival_number = shard->scheduler->arrival_count++;
    request->arrival_ns = shard->scheduler->now_ns;
    shard->unfinished_count++;
    if (request->adapter)
        request->adapter->request_count++;
    request_table_add(&shard->scheduler->requests, request);
    start_waiting(shard, request);
}

void state_start(Shard *shard, Request *request, PrefixMatch match)
{
    stop_waiting(shard, request);
    request->state = REQUEST_RUNNING;
    request->is_known_to_workers = false;
    if (!request->is_for_peer)
        array_push(&shard->scheduler->outbox.started, request->id);
    enqueue(&shard->running, request);
    request->slot = shard->free_slots.items[--shard->free_slots.count];
    if (request->adapter)
        adapters_note_start(&shard->scheduler->adapters, request);
    request->admitted_tokens = request_known_tokens(request);
    request->hit_tokens = match.page_count * shard->scheduler->page_tokens;
    request->issued_rows = MAX(request->hit_tokens, request->media.attended_tokens);

    int32_t page_count = DIVIDE_UP(request->admitted_tokens, shard->scheduler->page_tokens);
    page_pool_share(shard->pool, &request->table, match);
    request->told_window_end = match.window_first;
    CHECK(page_pool_extend(shard->pool, &request->table, page_count - match.page_count));
    page_pool_promise(shard->pool, &request->table, request_prefix(request, request->admitted_tokens));

    if (!request->has_run) {
        request->has_run = true;
        request->cached_tokens = request->hit_tokens;
        shard->load.prompt_tokens_cached += (uint64_t)request->cached_tokens;
    }
    if (shard->scheduler->fetcher)
        fetch_begin(shard->scheduler->fetcher, request);
}

void state_drain(Shard *shard, Request *request)
{
    CHECK(request->state == REQUEST_RUNNING);
    TAILQ_REMOVE(&shard->running, request, queue_entry);
    request->state = REQUEST_DRAINING;
    shard->draining_count++;
    if (request->fetch)
        fetch_abandon(shard->scheduler->fetcher, request);
}

static void give_up_slot(Shard *shard, Request *request)
{
    /* A row issued ahead for a request that then finished may hold a token that was never confirmed. */
    int32_t written = MIN(request->issued_rows, request_known_tokens(request));
    page_pool_release(shard->pool, &request->table, request_prefix(request, written));
    array_push(&shard->free_slots, request->slot);
    if (request->adapter)
        adapters_note_stop(&shard->scheduler->adapters, request);
    shard->draining_count--;
    shard->load_has_changed = true;
}

static void forget(Shard *shard, Request *request)
{
    if (request->has_grammar) {
        Pb__ToWorker message = PB__TO_WORKER__INIT;
        message.released_grammars = &request->id;
        message.n_released_grammars = 1;
        state_tell_shard(shard, &message);
    }
    if (request->adapter)
        adapters_note_end(shard->scheduler, request);
    request_table_remove(&shard->scheduler->requests, request);
}

void state_settle(Shard *shard, Request *request)
{
    if (request->state == REQUEST_DRAINING && request->steps_in_flight == 0 && !request->fetch && !request->shipment) {
        give_up_slot(shard, request);
        if (request->is_finished)
            request->state = REQUEST_DONE;
        else
            start_waiting(shard, request);
    }
    if (request->state == REQUEST_DONE && !state_awaits_grammar(request))
        forget(shard, request);
}

void state_preempt(Shard *shard, Request *request)
{
    request->preemptions++;
    shard->load.preemptions++;
    if (request->shipment)
        supply_revoke(shard->scheduler->supplier, request, "Its pages were needed for another request.");
    state_drain(shard, request);
    state_settle(shard, request);
}

void state_finish(Shard *shard, Request *request, Pb__Output *output, Pb__Finish__Reason reason, const char *message)
{
    CHECK(!request->is_finished);
    if (request->shipment && reason != PB__FINISH__REASON__LENGTH)
        supply_revoke(shard->scheduler->supplier, request, message ? message : "It was cancelled.");
    request->is_finished = true;
    shard->unfinished_count--;
    shard->load_has_changed = true;
    if (request->state == REQUEST_RUNNING) {
        state_drain(shard, request);
    } else if (request->state == REQUEST_WAITING) {
        stop_waiting(shard, request);
        request->state = REQUEST_DONE;
    }
    Outbox *outbox = &shard->scheduler->outbox;
    if (!request->is_for_peer)
        outbox_set_finish(outbox, output ? output : outbox_add_output(outbox, request), reason, message);
    state_settle(shard, request);
}
