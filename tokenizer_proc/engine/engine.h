/* The schedulers, as the tokenizer process sees them: sequences go in, and their Outputs come back.
 *
 * An instance that is lost takes no sequence with it: each is submitted again, to a live one or when one is back.
 *
 * Whatever is submitted or cancelled in one turn of the event loop leaves as one message for each instance. Callbacks
 * come from the loop, never from within a call to the engine. */
#pragma once

#include <event2/event.h>

#include "common/arena.h"
#include "common/options.h"
#include "common/topology.h"
#include "tokenizer_proc/engine/replica.h"

typedef struct Engine Engine;

typedef struct {
    void (*ready)(void *context);                      /* every instance has loaded its model */
    void (*failed)(void *context, const Error *error); /* the link is broken for good */
    void *context;
} EngineHandler;

Engine *engine_create(struct event_base *loop, const Options *options, const Topology *topology, EngineHandler handler,
                      Error *error);
void engine_destroy(Engine *engine);

/* Tells every instance that has been heard from to exit. */
void engine_shut_down(Engine *engine);

typedef enum {
    HEALTH_LIVE,
    HEALTH_STALLED, /* as engine_check_health counts it */
    HEALTH_RESTARTING,
} InstanceHealth;

/* Good until the event loop's next turn. */
typedef struct {
    InstanceHealth health;
    int32_t restarts;
    const char *last_fault;        /* or NULL */
    const Pb__Ready *ready;        /* of the latest life that got so far */
    const Pb__PeerList *peer_list; /* or NULL */
} InstanceStatus;

/* The rest needs a ready engine. */
InstanceStatus engine_instance(const Engine *engine, int32_t instance);
const ReplicaStatus *engine_replica(const Engine *engine, int32_t replica);
/* The instances that are not being restarted. */
int32_t engine_live_count(const Engine *engine);
/* Fails when no instance is live, or one has had work and said nothing for 20 seconds. */
bool engine_check_health(const Engine *engine, Error *error);
/* Whether a request to each replica would show more than that, and would not wait for a restart. */
bool engine_can_be_probed(const Engine *engine);
/* While the schedulers are told to hold their work, their silence is no fault. */
void engine_set_paused(Engine *engine, bool is_paused);

typedef struct {
    /* Fills in all but the id and the shard, and submit->resume if that is set. It is called each time the sequence
     * goes to a replica, the first time perhaps from within engine_submit. */
    void (*describe)(void *context, Pb__Submit *submit, Arena *arena);
    /* `output` lasts for the call. The engine has forgotten the sequence by the time it delivers one with `finish`. */
    void (*receive)(void *context, const Pb__Output *output);
    void *context;
    int32_t *replica; /* the engine writes here where the sequence has gone */
} SequenceOwner;

/* Returns the sequence's id. It runs on replica `pinned`, or on the router's choice if that is -1. The caller keeps the
 * open sequences within OPEN_SEQUENCES_MAX. */
uint64_t engine_submit(Engine *engine, SequenceOwner owner, int32_t pinned);
/* The owner hears nothing more. The id of a finished sequence is ignored. */
void engine_cancel(Engine *engine, uint64_t id);

/* `refusal` is NULL if every instance agreed. */
typedef void ControlReceiver(void *context, const char *refusal);

/* Sends a copy of `control` to every instance, and again to one that restarts before all have answered. The receiver is
 * called exactly once, at the latest by engine_destroy. */
void engine_control(Engine *engine, Pb__Control control, ControlReceiver *receiver, void *context);

/* Lists the commands that bring a fresh instance to the state of the others, and returns their number. */
typedef size_t StandingOrders(void *context, Arena *arena, Pb__Control **controls);

/* A restarted instance is given each list's commands, one at a time, before anything else. */
void engine_keep_standing_orders(Engine *engine, StandingOrders *list, void *context);
