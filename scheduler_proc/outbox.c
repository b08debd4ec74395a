#include "scheduler_proc/outbox.h"

static char *copy_message(Outbox *outbox, const char *message)
{
    return message ? arena_copy(&outbox->arena, message, strlen(message) + 1) : NULL;
}

static Pb__Output *add_output(Outbox *outbox, uint64_t id)
{
    Pb__Output *output = ARENA_NEW(&outbox->arena, Pb__Output);
    pb__output__init(output);
    output->id = id;
    array_push(&outbox->outputs, output);
    return output;
}

Pb__Output *outbox_add_output(Outbox *outbox, Request *request)
{
    Pb__Output *output = add_output(outbox, request->id);
    output->has_cached_tokens = output->has_queued_seconds = !request->has_reported;
    output->cached_tokens = request->cached_tokens;
    output->queued_seconds = request->queued_seconds;
    output->has_preemptions = request->preemptions > request->reported_preemptions;
    output->preemptions = request->reported_preemptions = request->preemptions;
    request->has_reported = true;
    return output;
}

void outbox_set_finish(Outbox *outbox, Pb__Output *output, Pb__Finish__Reason reason, const char *message)
{
    output->finish = ARENA_NEW(&outbox->arena, Pb__Finish);
    pb__finish__init(output->finish);
    output->finish->reason = reason;
    output->finish->message = copy_message(outbox, message);
}

void outbox_add_refusal(Outbox *outbox, uint64_t id, const char *message)
{
    outbox_set_finish(outbox, add_output(outbox, id), PB__FINISH__REASON__REFUSED, message);
}

void outbox_add_empty_answer(Outbox *outbox, uint64_t id)
{
    outbox_set_finish(outbox, add_output(outbox, id), PB__FINISH__REASON__LENGTH, NULL);
}

void outbox_add_control_result(Outbox *outbox, uint64_t id, bool ok, const char *message)
{
    Pb__ControlResult *result = ARENA_NEW(&outbox->arena, Pb__ControlResult);
    pb__control_result__init(result);
    result->id = id;
    result->ok = ok;
    result->message = copy_message(outbox, message);
    array_push(&outbox->control_results, result);
}

void outbox_list_peers(Outbox *outbox, size_t count)
{
    outbox->peer_list = ARENA_NEW(&outbox->arena, Pb__PeerList);
    pb__peer_list__init(outbox->peer_list);
    outbox->peer_list->peers = ARENA_ARRAY(&outbox->arena, Pb__Peer *, count);
}

void outbox_add_peer(Outbox *outbox, const char *name, Pb__Peer__State state, const char *reason)
{
    Pb__Peer *peer = ARENA_NEW(&outbox->arena, Pb__Peer);
    pb__peer__init(peer);
    peer->name = copy_message(outbox, name);
    peer->state = state;
    peer->reason = copy_message(outbox, reason);
    outbox->peer_list->peers[outbox->peer_list->n_peers++] = peer;
}

bool outbox_is_empty(const Outbox *outbox)
{
    return !outbox->outputs.count && !outbox->control_results.count && !outbox->loads.count && !outbox->started.count &&
           !outbox->peer_list;
}

Pb__FromScheduler outbox_message(const Outbox *outbox)
{
    Pb__FromScheduler message = PB__FROM_SCHEDULER__INIT;
    message.outputs = outbox->outputs.items;
    message.n_outputs = outbox->outputs.count;
    message.control_results = outbox->control_results.items;
    message.n_control_results = outbox->control_results.count;
    message.loads = outbox->loads.items;
    message.n_loads = outbox->loads.count;
    message.started = outbox->started.items;
    message.n_started = outbox->started.count;
    message.peer_list = outbox->peer_list;
    return message;
}

void outbox_clear(Outbox *outbox)
{
    outbox->outputs.count = outbox->control_results.count = outbox->loads.count = outbox->started.count = 0;
    outbox->peer_list = NULL;
    arena_reset(&outbox->arena);
}

void outbox_release(Outbox *outbox)
{
    free(outbox->outputs.items);
    free(outbox->control_results.items);
    free(outbox->loads.items);
    free(outbox->started.items);
    arena_release(&outbox->arena);
}
