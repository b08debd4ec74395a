#include "tokenizer_proc/engine/engine.h"

#include <inttypes.h>
#include <sys/queue.h>

#include "common/clock.h"
#include "common/memory.h"
#include "proto/link.h"
#include "tokenizer_proc/engine/router.h"
#include "tokenizer_proc/limits.h"

enum {
    OUTBOX_BYTES_MAX = 4 << 20, /* a scheduler reads a whole message between two steps */
    STALL_SECONDS = 20,
    WATCH_PERIOD_SECONDS = 5,
};

/* An id is a serial number times OPEN_SEQUENCES_MAX plus a row of Engine.sequences, so it finds its row directly and
 * a late Output cannot reach the row's next owner. */
typedef struct {
    uint64_t id; /* 0 in a free row */
    int32_t replica;
    int32_t tokens;
    OutputReceiver *receiver;
    void *context;
} Sequence;

typedef struct PendingControl {
    uint64_t id;
    Pb__Control__Kind kind;
    int32_t missing_answers;
    char *refusal;
    ControlReceiver *receiver;
    void *context;
    LIST_ENTRY(PendingControl) links;
} PendingControl;

typedef struct {
    bool is_ready;
    TextBuffer outbox; /* packed ToScheduler messages, which protobuf reads as one when they are joined */
} Instance;

typedef struct {
    ReplicaStatus status;
    int64_t heard_ns; /* or when it was given work while idle, if that is later */

    int64_t window_start_ns; /* for tokens_per_second */
    uint64_t window_start_tokens;
    uint64_t logged_steps;
} Replica;

struct Engine {
    const Options *options;
    EngineHandler handler;
    Link *link;
    struct event *on_input;
    struct event *on_output;
    struct event *on_watch;
    Error send_error;
    bool has_failed;
    Arena message_arena;
    Arena status_arena;

    int32_t instance_count;
    int32_t ready_count;
    Instance *instances;

    int32_t shard_count; /* of each instance */
    int32_t replica_count;
    Replica *replicas;
    Backlog *backlogs;
    Router *router;

    uint64_t serial;
    ARRAY(Sequence) sequences;
    ARRAY(uint32_t) free_rows;
    LIST_HEAD(, PendingControl) controls;
};

static void fail(Engine *engine, const Error *error)
{
    if (engine->has_failed)
        return;
    engine->has_failed = true;
    event_del(engine->on_input);
    engine->handler.failed(engine->handler.context, error);
}

static void send_outbox(Engine *engine, int32_t instance)
{
    TextBuffer *outbox = &engine->instances[instance].outbox;
    if (outbox->length && !engine->send_error.kind)
        link_send_bytes(engine->link, instance, outbox->bytes, outbox->length, &engine->send_error);
    text_buffer_truncate(outbox, 0);
}

static void post(Engine *engine, int32_t instance, const Pb__ToScheduler *message)
{
    TextBuffer *outbox = &engine->instances[instance].outbox;
    pb__to_scheduler__pack(message, (uint8_t *)text_buffer_extend(outbox, pb__to_scheduler__get_packed_size(message)));
    if (outbox->length > OUTBOX_BYTES_MAX)
        send_outbox(engine, instance);
    event_active(engine->on_output, 0, 0);
}

static void on_output(evutil_socket_t descriptor, short events, void *context)
{
    (void)descriptor, (void)events;
    Engine *engine = context;
    for (int32_t instance = 0; instance < engine->instance_count; instance++)
        send_outbox(engine, instance);
    if (engine->send_error.kind)
        fail(engine, &engine->send_error);
    else if (link_has_input(engine->link))
        event_active(engine->on_input, EV_READ, 0);
}

static Sequence *find_sequence(Engine *engine, uint64_t id)
{
    size_t row = id % OPEN_SEQUENCES_MAX;
    return id && row < engine->sequences.count && engine->sequences.items[row].id == id ? &engine->sequences.items[row]
                                                                                        : NULL;
}

static Sequence *add_sequence(Engine *engine)
{
    if (!engine->free_rows.count) {
        CHECK(engine->sequences.count < OPEN_SEQUENCES_MAX);
        array_push(&engine->free_rows, (uint32_t)engine->sequences.count);
        array_push(&engine->sequences, (Sequence){0});
    }
    uint32_t row = engine->free_rows.items[--engine->free_rows.count];
    engine->sequences.items[row].id = ++engine->serial * OPEN_SEQUENCES_MAX + row;
    return &engine->sequences.items[row];
}

static void forget_sequence(Engine *engine, Sequence *sequence)
{
    engine->backlogs[sequence->replica].sequences--;
    engine->backlogs[sequence->replica].tokens -= sequence->tokens;
    array_push(&engine->free_rows, (uint32_t)(sequence->id % OPEN_SEQUENCES_MAX));
    sequence->id = 0;
}

static void start_window(Replica *replica, int64_t now_ns)
{
    replica->window_start_ns = now_ns;
    replica->window_start_tokens = replica->status.load.tokens_generated;
}

int32_t engine_submit(Engine *engine, Pb__Submit *submit, int32_t pinned, OutputReceiver *receiver, void *context)
{
    RoutedPrompt prompt = {submit->prompt, submit->n_prompt,
                           (Text){(const char *)submit->cache_salt.data, submit->cache_salt.len}};
    int32_t replica = router_place(engine->router, prompt, engine->backlogs, pinned);
    Sequence *sequence = add_sequence(engine);
    *sequence = (Sequence){sequence->id, replica, (int32_t)prompt.count + submit->max_new_tokens, receiver, context};
    submit->id = sequence->id;

    engine->backlogs[replica].tokens += sequence->tokens;
    if (engine->backlogs[replica].sequences++ == 0) {
        engine->replicas[replica].heard_ns = clock_now_ns();
        start_window(&engine->replicas[replica], engine->replicas[replica].heard_ns);
    }

    Pb__ToScheduler message = PB__TO_SCHEDULER__INIT;
    message.n_submits = 1;
    message.submits = &submit;
    submit->shard = replica % engine->shard_count;
    post(engine, replica / engine->shard_count, &message);
    return replica;
}

void engine_cancel(Engine *engine, uint64_t id)
{
    Sequence *sequence = find_sequence(engine, id);
    if (!sequence)
        return;
    Pb__ToScheduler message = PB__TO_SCHEDULER__INIT;
    message.n_cancels = 1;
    message.cancels = &id;
    post(engine, sequence->replica / engine->shard_count, &message);
    forget_sequence(engine, sequence);
}

static uint64_t post_control(Engine *engine, Pb__Control *control)
{
    control->id = ++engine->serial;
    Pb__ToScheduler message = PB__TO_SCHEDULER__INIT;
    message.n_controls = 1;
    message.controls = &control;
    for (int32_t instance = 0; instance < engine->instance_count; instance++)
        if (engine->instances[instance].is_ready)
            post(engine, instance, &message);
    return control->id;
}

void engine_control(Engine *engine, Pb__Control control, ControlReceiver *receiver, void *context)
{
    PendingControl *pending = NEW(PendingControl);
    *pending = (PendingControl){.id = post_control(engine, &control),
                                .kind = control.kind,
                                .missing_answers = engine->instance_count,
                                .receiver = receiver,
                                .context = context};
    LIST_INSERT_HEAD(&engine->controls, pending, links);
}

void engine_shut_down(Engine *engine)
{
    Pb__Control control = PB__CONTROL__INIT;
    control.kind = PB__CONTROL__KIND__SHUT_DOWN;
    post_control(engine, &control);
    for (int32_t instance = 0; instance < engine->instance_count; instance++)
        send_outbox(engine, instance);
}

static void end_control(PendingControl *pending, const char *refusal)
{
    LIST_REMOVE(pending, links);
    pending->receiver(pending->context, refusal);
    free(pending->refusal);
    free(pending);
}

static void take_control_result(Engine *engine, const Pb__ControlResult *result)
{
    PendingControl *pending = LIST_FIRST(&engine->controls);
    while (pending && pending->id != result->id)
        pending = LIST_NEXT(pending, links);
    if (!pending)
        return;
    if (!result->ok && !pending->refusal)
        pending->refusal = string_copy(result->message ? result->message : "The scheduler refused.");
    if (--pending->missing_answers > 0)
        return;
    if (pending->kind == PB__CONTROL__KIND__FLUSH_CACHE && !pending->refusal)
        router_forget_prefixes(engine->router);
    end_control(pending, pending->refusal);
}

static void take_output(Engine *engine, const Pb__Output *output)
{
    Sequence *found = find_sequence(engine, output->id);
    if (!found)
        return;
    Sequence sequence = *found;
    if (output->finish)
        forget_sequence(engine, found);
    sequence.receiver(sequence.context, output);
}

static void log_throughput(const Engine *engine, int32_t number)
{
    const ReplicaStatus *status = &engine->replicas[number].status;
    const Pb__Load *load = &status->load;
    log_info("Replica %d: #running-req: %d, #queue-req: %d, #token: %" PRId64
             ", token usage: %.2f, gen throughput (token/s): %.1f",
             number, load->running_requests, load->waiting_requests, load->used_tokens, replica_token_usage(status),
             status->tokens_per_second);
}

static void take_load(Engine *engine, int32_t number, const Pb__Load *load)
{
    Replica *replica = &engine->replicas[number];
    replica->status.load = *load;
    int64_t elapsed_ns = replica->heard_ns - replica->window_start_ns;
    uint64_t generated = load->tokens_generated - replica->window_start_tokens;
    bool has_gone_idle = load->running_requests + load->waiting_requests == 0 && generated > 0;
    if (elapsed_ns < (has_gone_idle ? 1 : NS_PER_SECOND))
        return;
    replica->status.tokens_per_second = (double)generated * NS_PER_SECOND / (double)elapsed_ns;
    start_window(replica, replica->heard_ns);
    if (!has_gone_idle && load->steps - replica->logged_steps >= (uint64_t)engine->options->decode_log_interval) {
        replica->logged_steps = load->steps;
        log_throughput(engine, number);
    }
}

static bool take_ready(Engine *engine, int32_t instance, const Pb__Ready *ready, Error *error)
{
    if (engine->instances[instance].is_ready)
        return error_set(error, ERROR_SYSTEM, "The scheduler of instance %d reported twice that it is ready.",
                         instance);
    if (!link_check_build(ready->build, "A scheduler", error))
        return false;
    engine->instances[instance].is_ready = true;

    Pb__Capacity capacity = *ready->capacity;
    char **strings[] = {&capacity.device, &capacity.device_name, &capacity.dtype, &capacity.attention_backend};
    for (size_t i = 0; i < COUNT_OF(strings); i++)
        *strings[i] = arena_format(&engine->status_arena, "%s", *strings[i]);
    ReplicaStatus status = {.capacity = capacity,
                            .kv_tokens = (int64_t)(capacity.page_count - 1) * capacity.page_tokens,
                            .request_tokens_max = ready->request_tokens_max,
                            .load = PB__LOAD__INIT};
    for (int32_t shard = 0; shard < engine->shard_count; shard++)
        engine->replicas[instance * engine->shard_count + shard].status = status;

    if (++engine->ready_count == engine->instance_count) {
        int64_t cache_tokens = engine->options->disable_radix_cache ? 0 : status.kv_tokens;
        engine->router = router_create(engine->options->load_balance_method, engine->replica_count, cache_tokens);
        engine->handler.ready(engine->handler.context);
    }
    return true;
}

static bool take_message(Engine *engine, int32_t instance, const Pb__FromScheduler *message, Error *error)
{
    int32_t first_replica = instance * engine->shard_count;
    int64_t now_ns = clock_now_ns();
    for (int32_t shard = 0; shard < engine->shard_count; shard++)
        engine->replicas[first_replica + shard].heard_ns = now_ns;
    if (message->ready && !take_ready(engine, instance, message->ready, error))
        return false;
    for (size_t i = 0; i < message->n_loads; i++) {
        const Pb__Load *load = message->loads[i];
        if (load->shard < 0 || load->shard >= engine->shard_count)
            return error_set(error, ERROR_SYSTEM, "Instance %d has no shard %d to report on.", instance, load->shard);
        take_load(engine, first_replica + load->shard, load);
    }
    for (size_t i = 0; i < message->n_outputs; i++)
        take_output(engine, message->outputs[i]);
    for (size_t i = 0; i < message->n_control_results; i++)
        take_control_result(engine, message->control_results[i]);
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
        ProtobufCMessage *message;
        int32_t instance;
        Error error;
        LinkStatus status = link_receive(engine->link, &pb__from_scheduler__descriptor, &engine->message_arena,
                                         &message, &instance, &error);
        if (status == LINK_EMPTY)
            return;
        if (status == LINK_FAILED || !take_message(engine, instance, (Pb__FromScheduler *)message, &error))
            fail(engine, &error);
    }
}

/* Returns a replica that has had work, and said nothing, for longer than `seconds`; or -1. */
static int32_t find_silent(const Engine *engine, double seconds)
{
    for (int32_t i = 0; i < engine->replica_count; i++)
        if (engine->backlogs[i].sequences > 0 && clock_seconds_since(engine->replicas[i].heard_ns) > seconds)
            return i;
    return -1;
}

/* A scheduler watches its ranks, and this watches the scheduler. The margin lets a live one name a stalled rank first.
 */
static void on_watch(evutil_socket_t descriptor, short events, void *context)
{
    Engine *engine = context;
    on_input(descriptor, events, engine);
    double seconds = engine->options->watchdog_timeout + STALL_SECONDS;
    int32_t replica = find_silent(engine, seconds);
    if (replica < 0)
        return;
    Error error;
    error_write(&error, ERROR_UNAVAILABLE, "Scheduler %d has work, and has said nothing for %g s (--watchdog-timeout).",
                replica / engine->shard_count, seconds);
    fail(engine, &error);
}

Engine *engine_create(struct event_base *loop, const Options *options, const Topology *topology, EngineHandler handler,
                      Error *error)
{
    Link *link = link_bind(&topology->front, topology->instance_count, error);
    if (!link)
        return NULL;
    int32_t shard_count = options_shard_count(options), replica_count = topology->instance_count * shard_count;
    Engine *engine = NEW(Engine);
    *engine = (Engine){.options = options,
                       .handler = handler,
                       .link = link,
                       .on_input = event_new(loop, link_descriptor(link), EV_READ | EV_PERSIST, on_input, engine),
                       .on_output = event_new(loop, -1, 0, on_output, engine),
                       .on_watch = event_new(loop, -1, EV_PERSIST, on_watch, engine),
                       .instance_count = topology->instance_count,
                       .instances = NEW_ARRAY(Instance, topology->instance_count),
                       .shard_count = shard_count,
                       .replica_count = replica_count,
                       .replicas = NEW_ARRAY(Replica, replica_count),
                       .backlogs = NEW_ARRAY(Backlog, replica_count)};
    CHECK(engine->on_input && engine->on_output && event_add(engine->on_input, NULL) == 0);
    CHECK(engine->on_watch && event_add(engine->on_watch, &(struct timeval){.tv_sec = WATCH_PERIOD_SECONDS}) == 0);
    event_active(engine->on_input, EV_READ, 0); /* the descriptor signals nothing until a receive has found it empty */
    return engine;
}

void engine_destroy(Engine *engine)
{
    if (!engine)
        return;
    for (PendingControl *pending = LIST_FIRST(&engine->controls), *next; pending; pending = next) {
        next = LIST_NEXT(pending, links);
        end_control(pending, "The server is shutting down.");
    }
    event_free(engine->on_input);
    event_free(engine->on_output);
    event_free(engine->on_watch);
    link_close(engine->link);
    router_destroy(engine->router);
    for (int32_t i = 0; i < engine->instance_count; i++)
        text_buffer_release(&engine->instances[i].outbox);
    arena_release(&engine->message_arena);
    arena_release(&engine->status_arena);
    free(engine->instances);
    free(engine->replicas);
    free(engine->backlogs);
    free(engine->sequences.items);
    free(engine->free_rows.items);
    free(engine);
}

double replica_token_usage(const ReplicaStatus *replica)
{
    return (double)replica->load.used_tokens / (double)replica->kv_tokens;
}

double replica_cache_hit_rate(const ReplicaStatus *replica)
{
    uint64_t cached = replica->load.prompt_tokens_cached, all = cached + replica->load.prompt_tokens_computed;
    return all ? (double)cached / (double)all : 0;
}

double replica_throughput(const ReplicaStatus *replica)
{
    return replica->load.running_requests ? replica->tokens_per_second : 0;
}

const ReplicaStatus *engine_replica(const Engine *engine, int32_t replica)
{
    return &engine->replicas[replica].status;
}

bool engine_is_busy(const Engine *engine)
{
    for (int32_t i = 0; i < engine->replica_count; i++)
        if (engine->backlogs[i].sequences == 0)
            return false;
    return true;
}

bool engine_is_stalled(const Engine *engine)
{
    return find_silent(engine, STALL_SECONDS) >= 0;
}
