#include "scheduler_proc/upkeep.h"

#include "proto/message.h"
#include "scheduler_proc/state.h"

void upkeep_release(Upkeep *upkeep)
{
    free(upkeep->controls.items);
    free(upkeep->refusal);
    arena_release(&upkeep->arena);
}

void upkeep_take_control(Scheduler *scheduler, const Pb__Control *control)
{
    Upkeep *upkeep = &scheduler->upkeep;
    if (control->kind == PB__CONTROL__KIND__UPKEEP && !control->upkeep)
        outbox_add_control_result(&scheduler->outbox, control->id, false, "The command holds no order.");
    else
        array_push(&upkeep->controls, (Pb__Control *)message_copy(&upkeep->arena, &control->base));
}

void upkeep_tell_ranks(const Scheduler *scheduler, Pb__Upkeep *order)
{
    Pb__ToWorker message = PB__TO_WORKER__INIT;
    message.upkeep = order;
    state_tell_all_ranks(scheduler, &message);
}

static void end_control(Scheduler *scheduler, const char *refusal)
{
    Upkeep *upkeep = &scheduler->upkeep;
    outbox_add_control_result(&scheduler->outbox, upkeep->controls.items[0]->id, !refusal, refusal);
    memmove(upkeep->controls.items, upkeep->controls.items + 1, --upkeep->controls.count * sizeof(Pb__Control *));
    if (!upkeep->controls.count)
        arena_reset(&upkeep->arena);
    free(upkeep->refusal);
    upkeep->refusal = NULL;
    upkeep->answered = (RankSet){0};
    upkeep->has_begun = false;
}

/* No step is in flight for any of what follows. */

static void retract_all(Scheduler *scheduler)
{
    for (Shard *shard = scheduler->shards; shard < state_shards_end(scheduler); shard++)
        while (!TAILQ_EMPTY(&shard->running))
            state_preempt(shard, TAILQ_LAST(&shard->running, RequestQueue));
}

/* Requests that are paused in place keep their old key, so the KV that they leave is never a hit for a new one. */
static void begin_epoch(Scheduler *scheduler, uint64_t fingerprint)
{
    scheduler->weights_fingerprint = fingerprint;
    scheduler->weights_epoch++;
    for (Shard *shard = scheduler->shards; shard < state_shards_end(scheduler); shard++)
        for (Request *request = TAILQ_FIRST(&shard->waiting); request; request = TAILQ_NEXT(request, queue_entry))
            request_set_epoch(request, scheduler->weights_epoch);
    state_flush_cache(scheduler);
}

static void release_memory(Scheduler *scheduler, const Pb__Upkeep *order)
{
    scheduler->upkeep.lacks_weights |= order->weights;
    scheduler->upkeep.lacks_kv_cache |= order->kv_cache;
    if (order->kv_cache) {
        retract_all(scheduler);
        state_flush_cache(scheduler);
    }
}

static bool reads_files(const Upkeep *upkeep, Pb__Upkeep__Kind kind)
{
    return kind == PB__UPKEEP__KIND__STAGE_WEIGHTS || kind == PB__UPKEEP__KIND__REFILL_WEIGHTS ||
           kind == PB__UPKEEP__KIND__LOAD_ADAPTER ||
           (kind == PB__UPKEEP__KIND__COMMIT_WEIGHTS && !upkeep->has_staged_weights);
}

int64_t upkeep_deadline_ns(const Scheduler *scheduler)
{
    const Upkeep *upkeep = &scheduler->upkeep;
    return upkeep->has_begun ? deadline_after(upkeep->begun_ns, upkeep->allowed_seconds) : NO_DEADLINE;
}

bool upkeep_check_deadline(const Scheduler *scheduler, Error *error)
{
    if (scheduler->now_ns < upkeep_deadline_ns(scheduler))
        return true;
    RankNames stalled = rank_set_name_missing(&scheduler->upkeep.answered, scheduler->rank_count);
    return error_set(error, ERROR_UNAVAILABLE,
                     "A change of weights or memory stalled: %s did not answer within %g s (--watchdog-timeout).",
                     stalled.text, scheduler->upkeep.allowed_seconds);
}

static void begin_order(Scheduler *scheduler, Pb__Upkeep *order)
{
    switch (order->kind) {
    case PB__UPKEEP__KIND__CHECK_WEIGHTS:
        end_control(scheduler, order->fingerprint == scheduler->weights_fingerprint
                                   ? NULL
                                   : "The model's files have changed since the server started.");
        return;
    case PB__UPKEEP__KIND__UNLOAD_ADAPTER:
        adapters_unload(scheduler, order->adapter_id);
        end_control(scheduler, NULL);
        return;
    case PB__UPKEEP__KIND__PLACE_ADAPTER:
        end_control(scheduler, "Only the scheduler places adapters.");
        return;
    case PB__UPKEEP__KIND__COMMIT_WEIGHTS:
        begin_epoch(scheduler, order->fingerprint);
        break;
    case PB__UPKEEP__KIND__RELEASE_MEMORY:
        release_memory(scheduler, order);
        break;
    default:
        break;
    }
    scheduler->upkeep.has_begun = true;
    scheduler->upkeep.allowed_seconds = scheduler->options->watchdog_timeout;
    if (scheduler->upkeep.allowed_seconds > 0 && reads_files(&scheduler->upkeep, order->kind))
        scheduler->upkeep.allowed_seconds += scheduler->options->dist_timeout;
    scheduler->upkeep.begun_ns = scheduler->now_ns;
    upkeep_tell_ranks(scheduler, order);
}

/* Every rank has agreed. */
static void complete_order(Scheduler *scheduler, const Pb__Upkeep *order)
{
    scheduler->upkeep.has_staged_weights = order->kind == PB__UPKEEP__KIND__STAGE_WEIGHTS;
    if (order->kind == PB__UPKEEP__KIND__LOAD_ADAPTER)
        adapters_add(&scheduler->adapters, order);
    if (order->kind == PB__UPKEEP__KIND__RESUME_MEMORY) {
        scheduler->upkeep.lacks_weights &= !order->weights;
        scheduler->upkeep.lacks_kv_cache &= !order->kv_cache;
    }
}

bool upkeep_take_done(Scheduler *scheduler, int32_t rank, const Pb__UpkeepDone *done, Error *error)
{
    Upkeep *upkeep = &scheduler->upkeep;
    if (done->has_adapter_slot)
        return adapters_take_placed(scheduler, rank, done->adapter_slot, error);
    if (!upkeep->has_begun || !rank_set_add(&upkeep->answered, rank))
        return error_set(error, ERROR_SYSTEM, "Rank %d answered an order that it was not given.", rank);
    if (done->refusal && !upkeep->refusal)
        upkeep->refusal =
            scheduler->rank_count > 1 ? string_format("Rank %d: %s", rank, done->refusal) : string_copy(done->refusal);
    if (upkeep->answered.count < scheduler->rank_count)
        return true;
    if (!upkeep->refusal)
        complete_order(scheduler, upkeep->controls.items[0]->upkeep);
    end_control(scheduler, upkeep->refusal);
    return true;
}

static bool stops_steps(const Pb__Control *control)
{
    if (control->kind != PB__CONTROL__KIND__UPKEEP)
        return control->kind != PB__CONTROL__KIND__CONTINUE;
    Pb__Upkeep__Kind kind = control->upkeep->kind;
    return kind == PB__UPKEEP__KIND__COMMIT_WEIGHTS || kind == PB__UPKEEP__KIND__RELEASE_MEMORY ||
           kind == PB__UPKEEP__KIND__REFILL_WEIGHTS;
}

static void begin_control(Scheduler *scheduler, const Pb__Control *control)
{
    if (control->kind == PB__CONTROL__KIND__UPKEEP) {
        begin_order(scheduler, control->upkeep);
        return;
    }
    if (control->kind == PB__CONTROL__KIND__RETRACT)
        retract_all(scheduler);
    scheduler->upkeep.is_paused = control->kind != PB__CONTROL__KIND__CONTINUE;
    end_control(scheduler, NULL);
}

bool upkeep_advance(Scheduler *scheduler)
{
    const Upkeep *upkeep = &scheduler->upkeep;
    bool is_still = state_steps_in_flight(scheduler) == 0;
    while (upkeep->controls.count && !upkeep->has_begun && (is_still || !stops_steps(upkeep->controls.items[0])))
        begin_control(scheduler, upkeep->controls.items[0]);
    return !upkeep->is_paused && !upkeep->lacks_weights && !upkeep->lacks_kv_cache &&
           !(upkeep->controls.count && stops_steps(upkeep->controls.items[0]));
}
