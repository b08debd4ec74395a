/* The lives of the instances: loading, being restored after a restart, serving and being lost. */
#include "common/clock.h"
#include "common/notice.h"
#include "proto/message.h"
#include "tokenizer_proc/engine/state.h"

enum {
    OUTBOX_BYTES_MAX = 4 << 20, /* a scheduler reads a whole message between two steps */
};

void instances_send(Engine *engine, int32_t number)
{
    Instance *instance = &engine->instances[number];
    if (instance->outbox.length && !instance->send_error.kind)
        link_send_bytes(engine->link, number, instance->outbox.bytes, instance->outbox.length, &instance->send_error);
    text_buffer_truncate(&instance->outbox, 0);
}

void instances_post(Engine *engine, int32_t instance, const Pb__ToScheduler *message)
{
    TextBuffer *outbox = &engine->instances[instance].outbox;
    pb__to_scheduler__pack(message, (uint8_t *)text_buffer_extend(outbox, pb__to_scheduler__get_packed_size(message)));
    if (outbox->length > OUTBOX_BYTES_MAX)
        instances_send(engine, instance);
    event_active(engine->on_output, 0, 0);
}

bool instances_has_work(const Engine *engine, int32_t instance)
{
    for (int32_t shard = 0; shard < engine->shard_count; shard++)
        if (engine->backlogs[instance * engine->shard_count + shard].sequences > 0)
            return true;
    return false;
}

int32_t engine_live_count(const Engine *engine)
{
    int32_t count = 0;
    for (int32_t i = 0; i < engine->instance_count; i++)
        count += engine->instances[i].state == INSTANCE_LIVE;
    return count;
}

static void enter(Engine *engine, int32_t instance, InstanceState state)
{
    engine->instances[instance].state = state;
    for (int32_t shard = 0; shard < engine->shard_count; shard++)
        engine->backlogs[instance * engine->shard_count + shard].is_down = state != INSTANCE_LIVE;
}

/* Coming up */

static void go_live(Engine *engine, int32_t instance)
{
    enter(engine, instance, INSTANCE_LIVE);
    if (engine->router) {
        notice_send(
            engine->supervisor,
            &(Notice){.kind = NOTICE_RECOVERED, .instance = instance, .life = engine->instances[instance].life});
        controls_repeat(engine, instance);
        sequences_place_waiting(engine);
    } else if (engine_live_count(engine) == engine->instance_count) {
        int64_t cache_tokens = engine->options->disable_radix_cache ? 0 : engine->replicas[0].kv_tokens;
        engine->router = router_create(engine->options->load_balance_method, engine->replica_count, cache_tokens);
        engine->handler.ready(engine->handler.context);
    }
}

void engine_keep_standing_orders(Engine *engine, StandingOrders *list, void *context)
{
    array_push(&engine->order_sources, (OrderSource){list, context});
}

/* They are copied, because their sources may change before the last has been sent. */
static void gather_orders(Engine *engine, Instance *instance)
{
    arena_reset(&instance->orders_arena);
    instance->orders.count = instance->obeyed_orders = 0;
    for (size_t i = 0; engine->router && i < engine->order_sources.count; i++) {
        const OrderSource *source = &engine->order_sources.items[i];
        Pb__Control *controls = NULL;
        size_t count = source->list(source->context, &instance->orders_arena, &controls);
        for (size_t j = 0; j < count; j++) {
            controls[j].id = ++engine->serial;
            array_push(&instance->orders, message_copy(&instance->orders_arena, &controls[j].base));
        }
    }
}

static void give_next_order(Engine *engine, int32_t number)
{
    const Instance *instance = &engine->instances[number];
    if (instance->obeyed_orders < instance->orders.count)
        controls_send(engine, number, instance->orders.items[instance->obeyed_orders]);
    else
        go_live(engine, number);
}

void instances_take_result(Engine *engine, int32_t number, const Pb__ControlResult *result)
{
    Instance *instance = &engine->instances[number];
    if (result->id != instance->orders.items[instance->obeyed_orders]->id)
        return;
    if (result->ok) {
        instance->obeyed_orders++;
        give_next_order(engine, number);
        return;
    }
    Error reason;
    error_write(&reason, ERROR_SYSTEM, "Instance %d could not be given its adapters and weights again: %s", number,
                result->message ? result->message : "The scheduler refused.");
    instances_report_fault(engine, number, &reason);
}

static void describe_replicas(Engine *engine, int32_t instance, const Pb__Ready *ready)
{
    engine->instances[instance].ready = message_copy(&engine->status_arena, &ready->base);
    const Pb__Capacity *capacity = engine->instances[instance].ready->capacity;
    for (int32_t shard = 0; shard < engine->shard_count; shard++)
        engine->replicas[instance * engine->shard_count + shard] =
            (ReplicaStatus){.capacity = *capacity,
                            .kv_tokens = (int64_t)(capacity->page_count - 1) * capacity->page_tokens,
                            .request_tokens_max = ready->request_tokens_max,
                            .restarts = ready->life,
                            .load = PB__LOAD__INIT};
}

bool instances_take_ready(Engine *engine, int32_t number, const Pb__Ready *ready, Error *error)
{
    Instance *instance = &engine->instances[number];
    if (ready->life < instance->life)
        return true;
    instances_end_life(engine, number, ready->life - 1); /* in case this has overtaken the supervisor's notice */
    if (instance->state != INSTANCE_LOADING)
        return error_set(error, ERROR_SYSTEM, "The scheduler of instance %d reported twice that it is ready.", number);
    if (!link_check_build(ready->build, "A scheduler", error))
        return false;
    if (instance->ready && instance->ready->capacity->settings_digest != ready->capacity->settings_digest) {
        Error reason;
        error_write(&reason, ERROR_SYSTEM,
                    "Instance %d would compute another model: config.json has changed since the server started.",
                    number);
        instances_report_fault(engine, number, &reason);
        return true;
    }
    describe_replicas(engine, number, ready);
    enter(engine, number, INSTANCE_RESTORING);
    gather_orders(engine, instance);
    give_next_order(engine, number);
    return true;
}

/* Going down */

void instances_end_life(Engine *engine, int32_t number, int32_t life)
{
    Instance *instance = &engine->instances[number];
    if (life < instance->life)
        return;
    bool has_served = instance->state == INSTANCE_LIVE && engine->router;
    instance->life = life + 1;
    instance->send_error.kind = ERROR_NONE;
    instance->peer_list = NULL;
    text_buffer_truncate(&instance->outbox, 0);
    enter(engine, number, INSTANCE_LOADING);
    if (!has_served)
        return;
    for (int32_t replica = number * engine->shard_count; replica < (number + 1) * engine->shard_count; replica++) {
        engine->replicas[replica].load = (Pb__Load)PB__LOAD__INIT;
        router_forget_prefixes(engine->router, replica);
    }
    controls_take_back(engine, number);
    sequences_take_back(engine, number);
    sequences_place_waiting(engine);
}

void instances_report_fault(Engine *engine, int32_t instance, const Error *reason)
{
    int32_t life = engine->instances[instance].life;
    notice_send(engine->supervisor, &(Notice){NOTICE_FAULT, instance, life, *reason});
    instances_end_life(engine, instance, life);
}
