#include "scheduler_proc/controls.h"

static void refuse(Scheduler *scheduler, const Pb__Control *control, const char *message)
{
    outbox_add_control_result(&scheduler->outbox, control->id, false, message);
}

static void start_flush(Scheduler *scheduler, const Pb__Control *control)
{
    int32_t unfinished_count = 0, waiting_count = 0;
    for (const Shard *shard = scheduler->shards; shard < state_shards_end(scheduler); shard++) {
        unfinished_count += shard->unfinished_count;
        waiting_count += shard->waiting_count;
    }
    if (unfinished_count > (scheduler->upkeep.is_paused ? waiting_count : 0))
        refuse(scheduler, control,
               arena_format(&scheduler->outbox.arena, "The cache was not flushed: %d running and %d waiting.",
                            unfinished_count - waiting_count, waiting_count));
    else
        array_push(&scheduler->pending_flushes, control->id);
}

bool controls_complete_flushes(Scheduler *scheduler)
{
    if (!scheduler->pending_flushes.count)
        return true;
    for (const Shard *shard = scheduler->shards; shard < state_shards_end(scheduler); shard++)
        if (shard->draining_count)
            return false;
    state_flush_cache(scheduler);
    for (size_t i = 0; i < scheduler->pending_flushes.count; i++)
        outbox_add_control_result(&scheduler->outbox, scheduler->pending_flushes.items[i], true, NULL);
    scheduler->pending_flushes.count = 0;
    return true;
}

static void start_profile(Scheduler *scheduler, const Pb__Control *control)
{
    if (!control->profile) {
        refuse(scheduler, control, "The profiling command says neither start nor stop.");
    } else if (scheduler->profile.is_pending) {
        refuse(scheduler, control, "The workers have not yet answered the last profiling command.");
    } else {
        scheduler->profile = (ProfileCall){.is_pending = true, .control_id = control->id};
        Pb__ToWorker message = PB__TO_WORKER__INIT;
        message.profile = control->profile;
        state_tell_all_ranks(scheduler, &message);
    }
}

bool controls_take_done(Scheduler *scheduler, int32_t rank, const Pb__Done *done, Error *error)
{
    ProfileCall *call = &scheduler->profile;
    if (!call->is_pending || !rank_set_add(&call->answered, rank))
        return error_set(error, ERROR_SYSTEM, "Rank %d answered a profiling command that it was not given.", rank);
    if (!done->ok && !call->failure)
        call->failure = string_copy(done->message ? done->message : "A worker could not profile.");
    if (call->answered.count == scheduler->rank_count) {
        outbox_add_control_result(&scheduler->outbox, call->control_id, !call->failure,
                                  call->failure ? call->failure : done->message);
        free(call->failure);
        *call = (ProfileCall){0};
    }
    return true;
}

static void shut_down(Scheduler *scheduler)
{
    Pb__ToWorker message = PB__TO_WORKER__INIT;
    message.has_shut_down = message.shut_down = true;
    scheduler->has_shut_down = true;
    state_tell_all_ranks(scheduler, &message);
}

void controls_take(Scheduler *scheduler, const Pb__Control *control)
{
    switch (control->kind) {
    case PB__CONTROL__KIND__FLUSH_CACHE:
        start_flush(scheduler, control);
        break;
    case PB__CONTROL__KIND__PROFILE:
        start_profile(scheduler, control);
        break;
    case PB__CONTROL__KIND__SHUT_DOWN:
        shut_down(scheduler);
        break;
    case PB__CONTROL__KIND__PAUSE:
    case PB__CONTROL__KIND__RETRACT:
    case PB__CONTROL__KIND__CONTINUE:
    case PB__CONTROL__KIND__UPKEEP:
        upkeep_take_control(scheduler, control);
        break;
    default:
        refuse(scheduler, control, "The scheduler does not know this command.");
    }
}
