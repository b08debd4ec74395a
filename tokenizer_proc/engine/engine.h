/* The schedulers, as the tokenizer process sees them: sequences go in, and their Outputs come back.
 *
 * A replica is what a sequence is placed on, and what the API calls a DP rank: an instance or, under DP attention, one
 * of its shards.
 *
 * Whatever is submitted or cancelled in one turn of the event loop leaves as one message for each instance. Callbacks
 * come from the loop, never from within a call to the engine. */
#pragma once

#include <event2/event.h>

#include "common/options.h"
#include "common/topology.h"
#include "proto/front.pb-c.h"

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

typedef struct {
    Pb__Capacity capacity;
    int64_t kv_tokens;
    int32_t request_tokens_max;
    Pb__Load load;            /* as last reported */
    double tokens_per_second; /* generated, over about the last busy second */
} ReplicaStatus;

double replica_token_usage(const ReplicaStatus *replica);    /* the part of the KV pool that requests hold */
double replica_cache_hit_rate(const ReplicaStatus *replica); /* over all prompt tokens since the start */
double replica_throughput(const ReplicaStatus *replica);     /* tokens_per_second, or 0 when idle */

/* The rest needs a ready engine. */
const ReplicaStatus *engine_replica(const Engine *engine, int32_t replica);
/* Whether every replica has work, so that engine_is_stalled would notice a fault in any of them. */
bool engine_is_busy(const Engine *engine);
/* Whether some replica has had work, and said nothing, for 20 seconds. */
bool engine_is_stalled(const Engine *engine);

/* `output` lasts for the call. The engine has forgotten the sequence by the time it delivers one with `finish`. */
typedef void OutputReceiver(void *context, const Pb__Output *output);

/* Sets submit->id, and returns the replica: `pinned`, or the router's choice if that is -1. The caller keeps the open
 * sequences within OPEN_SEQUENCES_MAX. */
int32_t engine_submit(Engine *engine, Pb__Submit *submit, int32_t pinned, OutputReceiver *receiver, void *context);
/* The receiver hears nothing more. The id of a finished sequence is ignored. */
void engine_cancel(Engine *engine, uint64_t id);

/* `refusal` is NULL if every instance agreed. */
typedef void ControlReceiver(void *context, const char *refusal);

/* Sends `control` to every instance. The receiver is called exactly once, at the latest by engine_destroy. */
void engine_control(Engine *engine, Pb__Control control, ControlReceiver *receiver, void *context);
