/* The routes of an operator: health, aborts, the cache and profiling. */
#include <math.h>

#include "common/clock.h"
#include "tokenizer_proc/api/endpoints.h"
#include "tokenizer_proc/api/fields.h"

static const char plain_text[] = "text/plain; charset=utf-8";
static const struct timeval flush_retry_pause = {.tv_usec = 50000};

static void refuse(Call *call, ErrorKind kind, const char *message)
{
    Error error;
    error_write(&error, kind, "%s", message);
    call_fail(call, &error);
}

static void reply_with_text(Call *call, const char *text)
{
    text_buffer_append_string(&call->out, text);
    call_reply(call, plain_text);
}

static void serve_health(Call *call)
{
    Error error;
    if (engine_check_health(call->service->engine, &error))
        reply_with_text(call, "");
    else
        call_fail(call, &error);
}

const Endpoint health_endpoint = {.act = serve_health};

/* Under load the steps themselves show that all is well, and a probe would only wait in the queue. */
static void serve_health_generate(Call *call)
{
    const Engine *engine = call->service->engine;
    if (!engine_check_health(engine, &(Error){0}) || !engine_can_be_probed(engine) ||
        !ledger_is_open(&call->service->ledger)) {
        serve_health(call);
        return;
    }
    call->request = request_probe(call->model, &call->arena);
    call_generate(call);
}

const Endpoint health_generate_endpoint = {.act = serve_health_generate};

typedef struct {
    Text name;
    bool aborts_all;
} Abort;

static bool read_abort(Call *call, const Json *body, Error *error)
{
    Abort *order = call->state;
    return fields_read_name(call, json_get(body, "rid"), "rid", &order->name, error) &&
           json_field_bool(body, "abort_all", &order->aborts_all, error);
}

/* A name counts as a prefix only once no request that is still being read can turn out to have it whole. */
static void abort_what_has_started(Call *call, bool is_last)
{
    const Abort *order = call->state;
    Generator *generator = call->service->generator;
    bool is_found = !order->aborts_all && generator_abort(generator, order->name, text_equal, call->received_ns);
    if (order->aborts_all || (is_last && !is_found))
        generator_abort(generator, order->aborts_all ? TEXT("") : order->name, text_starts_with, call->received_ns);
    if ((is_found || is_last) && call_resume(call))
        reply_with_text(call, "");
}

static void serve_abort(Call *call)
{
    const Abort *order = call->state;
    if (order->aborts_all || order->name.length)
        call_follow_earlier(call, abort_what_has_started);
    else
        reply_with_text(call, "");
}

const Endpoint abort_endpoint = {.state_bytes = sizeof(Abort), .read = read_abort, .act = serve_abort};

typedef struct {
    int64_t start_ns;
    double patience_seconds;
    struct event *retry;
} Flush;

static void on_flush_answered(void *context, const char *refusal)
{
    Call *call = context;
    const Flush *flush = call->state;
    if (!call_resume(call))
        return;
    if (!refusal)
        reply_with_text(call, "Cache flushed.\n");
    else if (clock_seconds_since(flush->start_ns) < flush->patience_seconds)
        evtimer_add(flush->retry, &flush_retry_pause);
    else
        refuse(call, ERROR_BAD_REQUEST, refusal);
}

static void try_flush(evutil_socket_t descriptor, short events, void *context)
{
    (void)descriptor, (void)events;
    Call *call = context;
    Pb__Control control = PB__CONTROL__INIT;
    control.kind = PB__CONTROL__KIND__FLUSH_CACHE;
    call_hold(call);
    engine_control(call->service->engine, control, on_flush_answered, call);
}

static void serve_flush(Call *call)
{
    Flush *flush = call->state;
    const char *timeout = http_query(call->exchange, "timeout", &call->arena);
    char *end = "";
    flush->patience_seconds = timeout ? strtod(timeout, &end) : 0;
    if (*end || !isfinite(flush->patience_seconds) || flush->patience_seconds < 0) {
        refuse(call, ERROR_BAD_REQUEST, "timeout must be a number of seconds, at least 0.");
        return;
    }
    flush->start_ns = clock_now_ns();
    flush->retry = evtimer_new(call->service->loop, try_flush, call);
    CHECK(flush->retry);
    event_active(flush->retry, EV_TIMEOUT, 0);
}

static void release_flush(Call *call)
{
    const Flush *flush = call->state;
    if (flush->retry)
        event_free(flush->retry);
}

const Endpoint flush_cache_endpoint = {.state_bytes = sizeof(Flush), .act = serve_flush, .release = release_flush};

static bool read_profile_start(Call *call, const Json *body, Error *error)
{
    Pb__Profile *profile = call->state;
    Text folder = TEXT("");
    pb__profile__init(profile);
    profile->start = true;
    if (!fields_read_name(call, json_get(body, "output_dir"), "output_dir", &folder, error) ||
        !json_field_int32(body, "num_steps", 0, INT32_MAX, &profile->step_count, error))
        return false;
    profile->folder = folder.length ? (char *)folder.bytes : NULL;
    profile->has_step_count = profile->step_count > 0;
    return true;
}

static void on_profile_answered(void *context, const char *refusal)
{
    Call *call = context;
    const Pb__Profile *profile = call->state;
    if (!call_resume(call))
        return;
    if (refusal)
        refuse(call, ERROR_BAD_REQUEST, refusal);
    else
        reply_with_text(call, profile->start ? "Start profiling.\n" : "Stop profiling.\n");
}

static void serve_profile(Call *call)
{
    Pb__Control control = PB__CONTROL__INIT;
    control.kind = PB__CONTROL__KIND__PROFILE;
    control.profile = call->state;
    call_hold(call);
    engine_control(call->service->engine, control, on_profile_answered, call);
}

static void serve_profile_stop(Call *call)
{
    pb__profile__init(call->state);
    serve_profile(call);
}

const Endpoint start_profile_endpoint = {
    .state_bytes = sizeof(Pb__Profile), .read = read_profile_start, .act = serve_profile};
const Endpoint stop_profile_endpoint = {.state_bytes = sizeof(Pb__Profile), .act = serve_profile_stop};
