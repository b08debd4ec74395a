/* The engine's events: messages from the schedulers, notices from the supervisor, and the watch for silence. */
#include "tokenizer_proc/engine/engine.h"

#include "common/clock.h"
#include "common/notice.h"
#include "proto/folding.h"
#include "proto/message.h"
#include "tokenizer_proc/engine/state.h"

enum {
    STALL_SECONDS = 20,
    WATCH_PERIOD_SECONDS = 5,
};

static void fail(Engine *engine, const Error *error)
{
    if (engine->has_failed)
        return;
    engine->has_failed = true;
    event_del(engine->on_input);
    engine->handler.failed(engine->handler.context, error);
}

static void on_output(evutil_socket_t descriptor, short events, void *context)
{
    (void)descriptor, (void)events;
    Engine *engine = context;
    for (int32_t instance = 0; instance < engine->instance_count; instance++) {
        instances_send(engine, instance);
        Error *error = &engine->instances[instance].send_error;
        if (error->kind == ERROR_UNAVAILABLE) {
            error_write_prefix(error, "Scheduler %d is lost", instance);
            instances_report_fault(engine, instance, error);
        } else if (error->kind) {
            fail(engine, error);
        }
    }
    if (!engine->has_failed && link_has_input(engine->link))
        event_active(engine->on_input, EV_READ, 0);
}

static bool take_loads(Engine *engine, int32_t instance, const Pb__FromScheduler *message, Error *error)
{
    for (size_t i = 0; i < message->n_loads; i++) {
        const Pb__Load *load = message->loads[i];
        if (load->shard < 0 || load->shard >= engine->shard_count)
            return error_set(error, ERROR_SYSTEM, "Instance %d has no shard %d to report on.", instance, load->shard);
        int32_t replica = instance * engine->shard_count + load->shard;
        replica_take_load(&engine->replicas[replica], replica, load, engine->options->decode_log_interval,
                          engine->instances[instance].heard_ns);
    }
    return true;
}

static bool take_message(Engine *engine, int32_t number, const Pb__FromScheduler *message, Error *error)
{
    Instance *instance = &engine->instances[number];
    instance->heard_ns = clock_now_ns();
    if (message->ready && !instances_take_ready(engine, number, message->ready, error))
        return false;
    if (instance->state == INSTANCE_LOADING)
        return true;
    if (!take_loads(engine, number, message, error))
        return false;
    if (message->peer_list) {
        arena_reset(&instance->peers_arena);
        instance->peer_list = message_copy(&instance->peers_arena, &message->peer_list->base);
    }
    for (size_t i = 0; i < message->n_started; i++)
        sequences_take_start(engine, message->started[i]);
    for (size_t i = 0; i < message->n_outputs; i++)
        sequences_take_output(engine, message->outputs[i]);
    for (size_t i = 0; i < message->n_control_results; i++) {
        if (instance->state == INSTANCE_RESTORING)
            instances_take_result(engine, number, message->control_results[i]);
        else if (instance->state == INSTANCE_LIVE)
            controls_take_result(engine, number, message->control_results[i]);
    }
    return true;
}

/* All that has arrived is read before any stream is written. A loop that falls behind therefore puts several steps'
 * tokens into one event, and catches up. */
static void on_input(evutil_socket_t descriptor, short events, void *context)
{
    (void)descriptor, (void)events;
    Engine *engine = context;
    while (!engine->has_failed) {
        arena_reset(&engine->message_arena);
        ProtobufCMessage *message = NULL;
        int32_t instance;
        Error error;
        LinkStatus status = link_receive(engine->link, &pb__from_scheduler__descriptor, &engine->message_arena,
                                         &message, &instance, &error);
        if (status == LINK_EMPTY)
            return;
        Pb__FromScheduler *report = (Pb__FromScheduler *)message;
        if (status == LINK_FAILED || !outputs_unfold(report, &engine->message_arena, &error) ||
            !take_message(engine, instance, report, &error))
            fail(engine, &error);
    }
}

/* A scheduler's last messages say which requests it had started, so they are read first. */
static void on_notice(evutil_socket_t descriptor, short events, void *context)
{
    Engine *engine = context;
    on_input(descriptor, events, engine);
    for (Notice notice; notice_receive(engine->supervisor, &notice);) {
        engine->instances[notice.instance].last_fault = notice.reason;
        instances_end_life(engine, notice.instance, notice.life);
    }
}

static bool is_silent(const Engine *engine, int32_t instance, double seconds)
{
    return !engine->is_paused && instances_has_work(engine, instance) &&
           clock_seconds_since(engine->instances[instance].heard_ns) > seconds;
}

/* A scheduler watches its ranks, and this watches the scheduler. The margin lets a live one name a stalled rank first.
 */
static void on_watch(evutil_socket_t descriptor, short events, void *context)
{
    Engine *engine = context;
    on_input(descriptor, events, engine);
    double seconds = engine->options->watchdog_timeout + STALL_SECONDS;
    for (int32_t instance = 0; instance < engine->instance_count; instance++) {
        if (!is_silent(engine, instance, seconds))
            continue;
        Error reason;
        error_write(&reason, ERROR_UNAVAILABLE,
                    "Scheduler %d has work, and has said nothing for %g s (--watchdog-timeout).", instance, seconds);
        instances_report_fault(engine, instance, &reason);
    }
}

Engine *engine_create(struct event_base *loop, const Options *options, const Topology *topology, EngineHandler handler,
                      Error *error)
{
    Link *link = link_bind(&topology->front, topology->instance_count, error);
    if (!link)
        return NULL;
    int32_t shard_count = options_shard_count(options), replica_count = topology->instance_count * shard_count;
    Engine *engine = NEW(Engine);
    *engine =
        (Engine){.options = options,
                 .handler = handler,
                 .supervisor = topology->supervisor,
                 .link = link,
                 .on_input = event_new(loop, link_descriptor(link), EV_READ | EV_PERSIST, on_input, engine),
                 .on_output = event_new(loop, -1, 0, on_output, engine),
                 /* By edges, since the socket of a dead supervisor stays readable. */
                 .on_notice = event_new(loop, topology->supervisor, EV_READ | EV_PERSIST | EV_ET, on_notice, engine),
                 .on_watch = event_new(loop, -1, EV_PERSIST, on_watch, engine),
                 .instance_count = topology->instance_count,
                 .instances = NEW_ARRAY(Instance, topology->instance_count),
                 .shard_count = shard_count,
                 .replica_count = replica_count,
                 .replicas = NEW_ARRAY(ReplicaStatus, replica_count),
                 .backlogs = NEW_ARRAY(Backlog, replica_count)};
    TAILQ_INIT(&engine->controls);
    CHECK(engine->on_input && engine->on_output && event_add(engine->on_input, NULL) == 0);
    CHECK(engine->on_notice && event_add(engine->on_notice, NULL) == 0);
    CHECK(engine->on_watch && event_add(engine->on_watch, &(struct timeval){.tv_sec = WATCH_PERIOD_SECONDS}) == 0);
    event_active(engine->on_input, EV_READ, 0); /* the descriptor signals nothing until a receive has found it empty */
    return engine;
}

void engine_destroy(Engine *engine)
{
    if (!engine)
        return;
    controls_refuse_all(engine, "The server is shutting down.");
    event_free(engine->on_input);
    event_free(engine->on_output);
    event_free(engine->on_notice);
    event_free(engine->on_watch);
    link_close(engine->link);
    router_destroy(engine->router);
    for (int32_t i = 0; i < engine->instance_count; i++) {
        text_buffer_release(&engine->instances[i].outbox);
        arena_release(&engine->instances[i].orders_arena);
        arena_release(&engine->instances[i].peers_arena);
        free(engine->instances[i].orders.items);
    }
    arena_release(&engine->message_arena);
    arena_release(&engine->submit_arena);
    arena_release(&engine->status_arena);
    free(engine->instances);
    free(engine->replicas);
    free(engine->backlogs);
    free(engine->sequences.items);
    free(engine->free_rows.items);
    free(engine->order_sources.items);
    free(engine);
}

InstanceStatus engine_instance(const Engine *engine, int32_t number)
{
    const Instance *instance = &engine->instances[number];
    return (InstanceStatus){
        .health = instance->state != INSTANCE_LIVE           ? HEALTH_RESTARTING
                  : is_silent(engine, number, STALL_SECONDS) ? HEALTH_STALLED
                                                             : HEALTH_LIVE,
        .restarts = instance->life,
        .last_fault = *instance->last_fault.message ? instance->last_fault.message : NULL,
        .ready = instance->ready,
        .peer_list = instance->peer_list,
    };
}

const ReplicaStatus *engine_replica(const Engine *engine, int32_t replica)
{
    return &engine->replicas[replica];
}

bool engine_can_be_probed(const Engine *engine)
{
    bool has_idle_replica = false;
    for (int32_t i = 0; i < engine->replica_count; i++)
        has_idle_replica |= engine->backlogs[i].sequences == 0;
    return has_idle_replica && engine_live_count(engine) == engine->instance_count;
}

bool engine_check_health(const Engine *engine, Error *error)
{
    if (engine_live_count(engine) == 0)
        return error_set(error, ERROR_UNAVAILABLE, "The server is restarting after a fault. Requests wait for it.");
    for (int32_t instance = 0; instance < engine->instance_count; instance++)
        if (is_silent(engine, instance, STALL_SECONDS))
            return error_set(error, ERROR_UNAVAILABLE,
                             "A replica has work, and has not finished a step for %d seconds.", STALL_SECONDS);
    return true;
}

void engine_set_paused(Engine *engine, bool is_paused)
{
    engine->is_paused = is_paused;
    for (int32_t instance = 0; instance < engine->instance_count; instance++)
        engine->instances[instance].heard_ns = clock_now_ns();
}
