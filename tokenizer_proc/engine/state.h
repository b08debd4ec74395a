/* The engine's parts, and what they call of each other. Private to this folder. */
#pragma once

#include <sys/queue.h>

#include "common/memory.h"
#include "proto/link.h"
#include "tokenizer_proc/engine/engine.h"
#include "tokenizer_proc/engine/router.h"

enum {
    CRASHES_MAX = 2, /* a sequence or a command that has been in this many is taken for their cause */
};

typedef enum {
    INSTANCE_LOADING,   /* nothing but the Ready of its next life is heeded */
    INSTANCE_RESTORING, /* it is being given the standing orders */
    INSTANCE_LIVE,
} InstanceState;

typedef struct {
    InstanceState state;
    int32_t life;      /* the present one, or the one awaited */
    int64_t heard_ns;  /* or when it was given work while idle, if that is later */
    TextBuffer outbox; /* packed ToScheduler messages, which protobuf reads as one when they are joined */
    Error send_error;

    Error last_fault;
    Pb__Ready *ready;
    Arena peers_arena;
    Pb__PeerList *peer_list;

    Arena orders_arena;
    ARRAY(Pb__Control *) orders;
    size_t obeyed_orders;
} Instance;

/* An id is a serial number times OPEN_SEQUENCES_MAX plus a row of Engine.sequences, so it finds its row directly and
 * a late Output cannot reach the row's next owner. */
typedef struct {
    uint64_t id;     /* 0 in a free row */
    int32_t replica; /* -1 while no live one can take it */
    int32_t pinned;
    int32_t tokens;
    int32_t crashes;
    bool is_running; /* on its present replica */
    SequenceOwner owner;
} Sequence;

typedef struct PendingControl PendingControl;

typedef struct {
    StandingOrders *list;
    void *context;
} OrderSource;

struct Engine {
    const Options *options;
    EngineHandler handler;
    int supervisor;
    Link *link;
    struct event *on_input;
    struct event *on_output;
    struct event *on_notice;
    struct event *on_watch;
    bool has_failed;
    bool is_paused;
    Arena message_arena;
    Arena submit_arena;
    Arena status_arena;

    int32_t instance_count;
    Instance *instances;

    int32_t shard_count; /* of each instance */
    int32_t replica_count;
    ReplicaStatus *replicas;
    Backlog *backlogs;
    Router *router; /* NULL until every instance has been ready */

    uint64_t serial;
    ARRAY(Sequence) sequences;
    ARRAY(uint32_t) free_rows;
    TAILQ_HEAD(, PendingControl) controls;
    ARRAY(OrderSource) order_sources;
};

/* instances.c */

/* Leaves with the rest of this turn's messages, or at instances_send. */
void instances_post(Engine *engine, int32_t instance, const Pb__ToScheduler *message);
void instances_send(Engine *engine, int32_t instance);
bool instances_has_work(const Engine *engine, int32_t instance);
bool instances_take_ready(Engine *engine, int32_t instance, const Pb__Ready *ready, Error *error);
/* For the answer to a standing order. */
void instances_take_result(Engine *engine, int32_t instance, const Pb__ControlResult *result);
/* Takes back all that the instance was given, unless it is past `life` already. */
void instances_end_life(Engine *engine, int32_t instance, int32_t life);
/* Ends the present life, and asks the supervisor for another. */
void instances_report_fault(Engine *engine, int32_t instance, const Error *reason);

/* sequences.c */

void sequences_take_start(Engine *engine, uint64_t id);
void sequences_take_output(Engine *engine, const Pb__Output *output);
void sequences_take_back(Engine *engine, int32_t instance);
/* Submits those that have no replica and can have one, oldest first. */
void sequences_place_waiting(Engine *engine);

/* controls.c */

/* At once, so that nothing posted later can overtake it. */
void controls_send(Engine *engine, int32_t instance, Pb__Control *control);
void controls_take_result(Engine *engine, int32_t instance, const Pb__ControlResult *result);
void controls_take_back(Engine *engine, int32_t instance);
/* Sends a restarted instance the commands that it has yet to answer. */
void controls_repeat(Engine *engine, int32_t instance);
void controls_refuse_all(Engine *engine, const char *refusal);
