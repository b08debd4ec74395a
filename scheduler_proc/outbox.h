/* Gathers the next message to the tokenizer process. Empty when zeroed. */
#pragma once

#include "scheduler_proc/request.h"

typedef struct {
    Arena arena;
    ARRAY(Pb__Output *) outputs;
    ARRAY(Pb__ControlResult *) control_results;
    ARRAY(Pb__Load *) loads; /* borrowed */
    ARRAY(uint64_t) started;
    Pb__PeerList *peer_list;
} Outbox;

/* A new Output, with whatever the request has yet to tell about its time in the queues. */
Pb__Output *outbox_add_output(Outbox *outbox, Request *request);
/* `message` may be NULL, and is copied. */
void outbox_set_finish(Outbox *outbox, Pb__Output *output, Pb__Finish__Reason reason, const char *message);
void outbox_add_refusal(Outbox *outbox, uint64_t id, const char *message);
/* Ends a request that is given no tokens, and was never queued. */
void outbox_add_empty_answer(Outbox *outbox, uint64_t id);
void outbox_add_control_result(Outbox *outbox, uint64_t id, bool ok, const char *message);
/* Begins a new list of up to `count` peers, which the second function fills. `reason` may be NULL. */
void outbox_list_peers(Outbox *outbox, size_t count);
void outbox_add_peer(Outbox *outbox, const char *name, Pb__Peer__State state, const char *reason);

bool outbox_is_empty(const Outbox *outbox);
/* Good until the outbox next changes. */
Pb__FromScheduler outbox_message(const Outbox *outbox);
void outbox_clear(Outbox *outbox);
void outbox_release(Outbox *outbox);
