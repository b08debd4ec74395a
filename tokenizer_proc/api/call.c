#include "tokenizer_proc/api/call.h"

#include <event2/buffer.h>

#include "common/clock.h"
#include "tokenizer_proc/api/adapters.h"
#include "tokenizer_proc/api/fields.h"
#include "tokenizer_proc/api/prompt_media.h"
#include "tokenizer_proc/limits.h"

enum {
    QUICK_BODY_BYTES = 16 << 10,
    QUICK_REPLY_TOKENS = 4096,
    STATUS_OK = 200,
};

static void destroy(Call *call)
{
    if (call->generation)
        generation_stop(call->generation);
    if (call->endpoint->release)
        call->endpoint->release(call);
    if (call->generation)
        generation_destroy(call->generation);
    if (call->raw_body)
        evbuffer_free(call->raw_body);
    json_release(call->body);
    text_buffer_release(&call->out);
    arena_release(&call->arena);
    LIST_REMOVE(call, links);
    if (call->follower)
        LIST_REMOVE(call, follower_links);
    call->service->call_count--;
    call->service->body_bytes -= call->counted_bytes;
    free(call);
}

static void lose_exchange(void *context)
{
    Call *call = context;
    call->exchange = NULL;
    call->has_lost_client = true;
    if (!call->is_held)
        destroy(call);
}

void call_hold(Call *call)
{
    call->is_held = true;
}

bool call_resume(Call *call)
{
    call->is_held = false;
    if (call->exchange)
        return true;
    destroy(call);
    return false;
}

void call_reply_with_status(Call *call, int status, const char *content_type)
{
    http_reply(call->exchange, status, content_type, &call->out);
    destroy(call);
}

void call_reply(Call *call, const char *content_type)
{
    call_reply_with_status(call, STATUS_OK, content_type);
}

void call_reply_json(Call *call)
{
    call_reply(call, "application/json");
}

void call_fail(Call *call, const Error *error)
{
    if (error->kind == ERROR_SYSTEM)
        log_error("A request failed: %s", error->message);
    Dialect dialect = call->endpoint->dialect;
    /* SGLang's own streams report even a bad value as an event. A pool may be writing the request of a held call. */
    bool is_bad_native_stream = dialect == DIALECT_NATIVE && !call->is_held && call->request.is_streamed &&
                                (error->kind == ERROR_BAD_REQUEST || error->kind == ERROR_UNSUPPORTED);
    if (http_stream_has_begun(call->exchange) || is_bad_native_stream)
        failure_end_stream(call->exchange, dialect, error);
    else
        failure_reply(call->exchange, dialect, error);
    lose_exchange(call);
}

void service_fail_calls(Service *service, const Error *error)
{
    for (Call *call = LIST_FIRST(&service->calls), *next; call; call = next) {
        next = LIST_NEXT(call, links);
        if (call->exchange)
            call_fail(call, error);
    }
}

static void send_to_pool(Call *call, WorkPool *pool, void (*run)(void *), void (*done)(void *))
{
    call_hold(call);
    call->job = (Job){.run = run, .done = done, .context = call};
    work_pool_give(pool, &call->job);
}

/* Replies */

JsonWriter call_begin_event(Call *call, const char *name)
{
    if (name)
        text_buffer_format(&call->out, "event: %s\n", name);
    text_buffer_append(&call->out, TEXT("data: "));
    JsonWriter writer = {.out = &call->out};
    json_begin_object(&writer, NULL);
    return writer;
}

void call_end_event(JsonWriter *writer)
{
    json_end_object(writer);
    text_buffer_append(writer->out, TEXT("\n\n"));
}

void call_write_done(Call *call)
{
    text_buffer_append(&call->out, TEXT("data: [DONE]\n\n"));
}

/* Nothing is written for a congested client. Its choices grow meanwhile, and one event later covers all that is new. */
static void continue_stream(Call *call)
{
    bool has_ended = generation_has_ended(call->generation);
    if (!has_ended && http_stream_is_congested(call->exchange))
        return;
    for (size_t i = 0; i < generation_choice_count(call->generation); i++) {
        Choice *choice = generation_choice(call->generation, i);
        if (choice->has_news)
            call->endpoint->write_news(call, choice);
        choice->has_news = false;
    }
    if (has_ended)
        call->endpoint->write_stream_end(call);
    if (call->out.length)
        http_stream_write(call->exchange, text_buffer_view(&call->out));
    text_buffer_truncate(&call->out, 0);
    if (has_ended) {
        http_stream_end(call->exchange);
        destroy(call);
    }
}

static void write_whole_reply(void *context)
{
    Call *call = context;
    if (call->endpoint->write_reply)
        call->endpoint->write_reply(call, &(JsonWriter){.out = &call->out});
}

static void send_whole_reply(void *context)
{
    Call *call = context;
    if (call_resume(call))
        call_reply(call, call->reply_type ? call->reply_type : "application/json");
}

static bool has_small_reply(const Call *call)
{
    size_t tokens = 0;
    for (size_t i = 0; i < generation_choice_count(call->generation); i++) {
        const Choice *choice = generation_choice(call->generation, i);
        const Pb__Scoring *scoring = &choice->prompt->scoring;
        if (scoring->has_prompt_start || scoring->top_count || scoring->n_chosen_tokens || scoring->hidden_states)
            return false;
        tokens += choice->tokens.count + 1;
    }
    return tokens <= QUICK_REPLY_TOKENS;
}

static void on_progress(void *context)
{
    Call *call = context;
    const Error *failure = generation_failure(call->generation);
    if (failure) {
        call_fail(call, failure);
    } else if (call->request.is_streamed) {
        continue_stream(call);
    } else if (call->endpoint->begin_next_round && call->endpoint->begin_next_round(call)) {
        generation_stop(call->generation);
        generation_destroy(call->generation);
        call->generation = NULL;
        call_generate(call);
    } else {
        generation_stop(call->generation);
        send_to_pool(call, has_small_reply(call) ? call->service->quick_work : call->service->bulk_work,
                     write_whole_reply, send_whole_reply);
    }
}

/* Requests */

static bool prepare_generation(Call *call)
{
    for (size_t i = 0; i < call->request.prompt_count && call->pinned_replica >= 0; i++)
        call->request.prompts[i].replica = call->pinned_replica;
    if (!request_finish(&call->request, call->model, &call->arena, &call->error))
        return false;
    call->generation = generation_create(&call->request, call->model, &call->arena, &call->error);
    return call->generation != NULL;
}

void call_generate(Call *call)
{
    if ((!call->generation && !prepare_generation(call)) ||
        !generation_start(call->generation, call->service->generator, call->received_ns, on_progress, call,
                          &call->error))
        call_fail(call, &call->error);
}

static void act(Call *call)
{
    if (call->endpoint->act)
        call->endpoint->act(call);
    else if (call->generation)
        call_generate(call);
    else
        call_reply_json(call);
}

/* The next five run on a pool. They do nothing for a client that left while it waited for a thread. */

static Text body_text(const Call *call)
{
    return (Text){(const char *)evbuffer_pullup(call->raw_body, -1), evbuffer_get_length(call->raw_body)};
}

static void finish_reading(Call *call, bool ok)
{
    if (ok && (call->request.prompt_count == 0 ||
               (adapters_read_choice(call, call->body, &call->error) && prepare_generation(call))))
        call->error.kind = ERROR_NONE;
    json_release(call->body);
    call->body = NULL;
    if (call->raw_body)
        evbuffer_free(call->raw_body);
    call->raw_body = NULL;
}

static void read_form(void *context)
{
    Call *call = context;
    Form form;
    finish_reading(call, !call->has_lost_client && form_parse(&form, call->body_type, body_text(call), &call->error) &&
                             call->endpoint->read_form(call, &form, &call->error));
}

static void read_json(void *context)
{
    Call *call = context;
    finish_reading(call, !call->has_lost_client && call->endpoint->read(call, call->body, &call->error));
}

/* It reads the body too, unless that is for the pool of media. */
static void parse_json(void *context)
{
    Call *call = context;
    if (call->has_lost_client || !fields_parse_body(body_text(call), &call->body, &call->error))
        finish_reading(call, false);
    else if (!prompt_media_may_be_in(call->model, call->body))
        read_json(call);
}

void call_follow_earlier(Call *call, CallFollower *follower)
{
    for (const Call *other = LIST_NEXT(call, links); other; other = LIST_NEXT(other, links))
        call->awaited_calls += other->is_coming && other->received_ns < call->received_ns;
    call->follower = follower;
    LIST_INSERT_HEAD(&call->service->followers, call, follower_links);
    call_hold(call);
    follower(call, call->awaited_calls == 0);
}

static void tell_followers(Service *service, int64_t received_ns)
{
    for (Call *call = LIST_FIRST(&service->followers), *next; call; call = next) {
        next = LIST_NEXT(call, follower_links);
        if (received_ns < call->received_ns)
            call->follower(call, --call->awaited_calls == 0);
    }
}

/* A short body can stand for a great deal: a URL for its pixels, or a query for its copy beside each item. */
static bool count_prompts(Call *call, Error *error)
{
    Service *service = call->service;
    size_t bytes = call->arena.used_bytes, others = service->body_bytes - call->counted_bytes;
    if (!call->generation || bytes <= SMALL_PROMPTS_BYTES + call->counted_bytes)
        return true;
    int32_t limit_mib = service->options->max_open_bodies_mib;
    if (others && others + bytes > (size_t)limit_mib << 20)
        return error_set(error, ERROR_UNAVAILABLE,
                         "Its prompts take %zu MiB, and large requests already take %zu of %d (--max-open-bodies-mib).",
                         bytes >> 20, others >> 20, limit_mib);
    call->counted_bytes = bytes;
    service->body_bytes = others + bytes;
    return true;
}

static void go_on_after_reading(Call *call)
{
    if (!call_resume(call))
        return;
    if (call->error.kind || !count_prompts(call, &call->error))
        call_fail(call, &call->error);
    else
        act(call);
}

static void after_reading(void *context)
{
    Call *call = context;
    Service *service = call->service;
    int64_t received_ns = call->received_ns;
    bool was_coming = call->is_coming;
    call->is_coming = false;
    go_on_after_reading(call);
    if (was_coming)
        tell_followers(service, received_ns);
}

static void after_parsing(void *context)
{
    Call *call = context;
    if (call->body && call->exchange)
        send_to_pool(call, call->service->media_work, read_json, after_reading);
    else
        after_reading(call);
}

static void take_in_body(Call *call)
{
    Service *service = call->service;
    const char *type = http_header(call->exchange, "Content-Type");
    call->body_type = arena_text(&call->arena, text_of(type ? type : ""));
    call->raw_body = http_take_body(call->exchange);
    size_t bytes = evbuffer_get_length(call->raw_body);
    call->counted_bytes = bytes > SMALL_REQUEST_BYTES ? bytes : 0;
    service->body_bytes += call->counted_bytes;
    call->is_coming = call->endpoint->write_reply != NULL;
    if (call->endpoint->read_form)
        send_to_pool(call, service->media_work, read_form, after_reading);
    else
        send_to_pool(call, bytes <= QUICK_BODY_BYTES ? service->quick_work : service->bulk_work, parse_json,
                     after_parsing);
}

static bool read_pinning_header(Call *call)
{
    const char *header = http_header(call->exchange, "X-Data-Parallel-Rank");
    if (!header || (!call->endpoint->read && !call->endpoint->read_form))
        return true;
    char *end;
    long replica = strtol(header, &end, 10);
    if (end == header || *end || replica < 0 || replica >= call->model->replica_count)
        return error_set(&call->error, ERROR_BAD_REQUEST, "X-Data-Parallel-Rank must be between 0 and %d, got \"%s\".",
                         call->model->replica_count - 1, header);
    call->pinned_replica = (int32_t)replica;
    return true;
}

void call_start(Service *service, const Endpoint *endpoint, HttpExchange *exchange)
{
    Call *call = NEW(Call);
    call->service = service;
    call->model = service->model;
    call->endpoint = endpoint;
    call->exchange = exchange;
    call->path = http_path(exchange, &call->arena);
    call->downloads.is_unwanted = &call->has_lost_client;
    call->pinned_replica = -1;
    call->received_unix_seconds = time(NULL);
    call->received_ns = clock_now_ns();
    call->state = arena_allocate(&call->arena, 1, endpoint->state_bytes);
    LIST_INSERT_HEAD(&service->calls, call, links);
    service->call_count++;
    http_watch(exchange, (HttpWatcher){.left = lose_exchange, .caught_up = on_progress, .context = call});

    if (!read_pinning_header(call))
        call_fail(call, &call->error);
    else if (endpoint->read || endpoint->read_form)
        take_in_body(call);
    else
        act(call);
}
