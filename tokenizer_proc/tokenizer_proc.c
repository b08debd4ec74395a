/* The life of the process: loading, warming up, serving, draining and stopping. */
#include "tokenizer_proc/tokenizer_proc.h"

#include <errno.h>
#include <signal.h>
#include <sys/signalfd.h>
#include <unistd.h>

#include "common/arithmetic.h"
#include "common/clock.h"
#include "common/lora_options.h"
#include "common/notice.h"
#include "tokenizer_proc/api/failure.h"
#include "tokenizer_proc/api/parameters.h"
#include "tokenizer_proc/api/service.h"

enum {
    QUICK_THREADS = 2,
    BULK_THREADS = 4,
    MEDIA_THREADS = 4,
};

/* For the last errors to reach their clients. The launcher kills a process that lingers. */
static const struct timeval farewell_time = {.tv_usec = 250000};

typedef struct {
    const Topology *topology;
    Service service;
    HttpServer *http;
    int signals;
    struct event *on_signal;
    struct event *on_deadline;
    bool is_stopping; /* draining included */
    bool has_failed_calls;
    Error failure;

    ServedModel model;
    Job load_job;
    Error load_error;
    int missing_parts; /* of the two that load side by side: the model's text tools and the engine */
    size_t missing_adapters;

    Arena warm_up_arena;
    Request warm_up_request;
    Generation *warm_up;
} Process;

/* Stopping */

static void stop_if_idle(void *context)
{
    Process *process = context;
    if (process->is_stopping && process->http && http_server_open_exchanges(process->http) == 0)
        event_base_loopbreak(process->service.loop);
}

static void begin_stopping(Process *process, struct timeval deadline)
{
    process->is_stopping = true;
    if (process->service.state == SERVICE_SERVING)
        process->service.state = SERVICE_DRAINING;
    evtimer_add(process->on_deadline, &deadline);
    if (process->service.steward)
        steward_wind_down(process->service.steward);
    stop_if_idle(process);
}

static void fail_calls_and_stop(Process *process, const char *reason)
{
    Error error;
    error_write(&error, ERROR_UNAVAILABLE, "%s", reason);
    process->has_failed_calls = true;
    service_fail_calls(&process->service, &error);
    begin_stopping(process, farewell_time);
}

static void fail(void *context, const Error *error)
{
    Process *process = context;
    if (process->failure.kind)
        return;
    process->failure = *error;
    fail_calls_and_stop(process, "The server has failed and is stopping. Its log says why.");
}

static void on_deadline(evutil_socket_t descriptor, short events, void *context)
{
    (void)descriptor, (void)events;
    Process *process = context;
    if (process->has_failed_calls) {
        event_base_loopbreak(process->service.loop);
        return;
    }
    log_warning("Giving up on %zu requests after draining for %d s.", http_server_open_exchanges(process->http),
                TOKENIZER_DRAIN_SECONDS);
    fail_calls_and_stop(process, "The server shut down before the request had finished.");
}

static void on_signal(evutil_socket_t signals, short events, void *context)
{
    (void)events;
    Process *process = context;
    struct signalfd_siginfo signal;
    if (read(signals, &signal, sizeof signal) != sizeof signal)
        return;
    if (signal.ssi_signo == SIGQUIT) {
        fail(process, &(Error){ERROR_UNAVAILABLE, "Stopping, because another process has ended."});
    } else if (!process->is_stopping) {
        if (process->service.call_count)
            log_info("Finishing %zu open requests before stopping.", process->service.call_count);
        begin_stopping(process, (struct timeval){.tv_sec = TOKENIZER_DRAIN_SECONDS});
    }
}

/* Starting */

static void begin_serving(Process *process)
{
    if (process->is_stopping)
        return;
    process->service.model = &process->model;
    process->service.state = SERVICE_SERVING;
    if (!notice_send(process->topology->supervisor, &(Notice){.kind = NOTICE_SERVING}))
        log_warning("Cannot tell the launcher that the server is ready: %s.", strerror(errno));
}

static void end_warm_up(Process *process)
{
    if (process->warm_up) {
        generation_stop(process->warm_up);
        generation_destroy(process->warm_up);
    }
    process->warm_up = NULL;
    arena_release(&process->warm_up_arena);
}

static void on_warmed_up(void *context)
{
    Process *process = context;
    const Error *failure = generation_failure(process->warm_up);
    if (failure) {
        Error error = *failure;
        error_write_prefix(&error, "The warm-up request failed");
        fail(process, &error);
    }
    end_warm_up(process);
    begin_serving(process);
}

static bool start_warm_up(Process *process, Error *error)
{
    Request *request = &process->warm_up_request;
    *request = request_probe(&process->model, &process->warm_up_arena);
    if (!request_finish(request, &process->model, &process->warm_up_arena, error))
        return false;
    process->warm_up = generation_create(request, &process->model, &process->warm_up_arena, error);
    return process->warm_up &&
           generation_start(process->warm_up, process->service.generator, clock_now_ns(), on_warmed_up, process, error);
}

static void warm_up(Process *process)
{
    Error error;
    if (process->model.options->skip_server_warmup)
        begin_serving(process);
    else if (!start_warm_up(process, &error))
        fail(process, &error);
}

static void on_adapter_loaded(void *context, const char *refusal)
{
    Process *process = context;
    if (process->is_stopping)
        return;
    if (refusal) {
        Error error;
        error_write(&error, ERROR_BAD_REQUEST, "--lora-paths: %s", refusal);
        fail(process, &error);
    } else if (--process->missing_adapters == 0) {
        warm_up(process);
    }
}

static void load_adapters(Process *process)
{
    Arena arena = {0};
    LoraPaths paths = lora_options_paths(process->service.options, &arena);
    process->missing_adapters = paths.count;
    for (const LoraPath *path = paths.items; path < paths.items + paths.count; path++) {
        Change change = {CHANGE_LOAD_ADAPTER, .folder = path->folder, .adapter_name = path->name,
                         .is_pinned = path->is_pinned};
        steward_request(process->service.steward, &change, on_adapter_loaded, process);
    }
    arena_release(&arena);
    if (paths.count == 0)
        warm_up(process);
}

static void on_part_ready(void *context)
{
    Process *process = context;
    if (--process->missing_parts > 0 || process->is_stopping)
        return;
    ServedModel *model = &process->model;
    model->request_tokens_max = model->config.context_tokens;
    for (int32_t i = 0; i < model->replica_count; i++)
        model->request_tokens_max =
            MIN(model->request_tokens_max, engine_replica(process->service.engine, i)->request_tokens_max);
    process->service.ledger.weights_fingerprint =
        engine_replica(process->service.engine, 0)->capacity.weights_fingerprint;
    load_adapters(process);
}

static void load_model(void *context)
{
    Process *process = context;
    if (served_model_load(&process->model, process->service.options, process->topology, &process->load_error) &&
        parameters_check_preferred(&process->model, &process->load_error))
        process->load_error.kind = ERROR_NONE;
}

static void on_model_loaded(void *context)
{
    Process *process = context;
    if (process->load_error.kind)
        fail(process, &process->load_error);
    else
        on_part_ready(process);
}

static void on_request(void *context, HttpExchange *exchange)
{
    Process *process = context;
    service_handle(&process->service, exchange);
}

static size_t held_body_bytes(void *context)
{
    const Process *process = context;
    return process->service.body_bytes;
}

/* Before any thread starts, so that all of them leave these signals to the descriptor. */
static int open_signals(void)
{
    sigset_t signals;
    sigemptyset(&signals);
    sigaddset(&signals, SIGTERM);
    sigaddset(&signals, SIGQUIT);
    pthread_sigmask(SIG_BLOCK, &signals, NULL);
    return signalfd(-1, &signals, SFD_NONBLOCK | SFD_CLOEXEC);
}

static void log_libevent(int severity, const char *message)
{
    log_write(severity >= EVENT_LOG_WARN ? LOG_LEVEL_WARNING : LOG_LEVEL_DEBUG, "libevent: %s", message);
}

static bool open_process(Process *process, const Options *options, Error *error)
{
    Service *service = &process->service;
    event_set_log_callback(log_libevent);
    process->signals = open_signals();
    *service = (Service){.options = options, .started_unix_seconds = time(NULL), .loop = event_base_new()};
    CHECK(process->signals >= 0 && service->loop);
    process->on_signal = event_new(service->loop, process->signals, EV_READ | EV_PERSIST, on_signal, process);
    process->on_deadline = evtimer_new(service->loop, on_deadline, process);
    CHECK(process->on_signal && process->on_deadline && event_add(process->on_signal, NULL) == 0);
    service->responses = response_store_create();
    service->ledger = ledger_make(options);
    service->quick_work = work_pool_create(service->loop, QUICK_THREADS);
    service->bulk_work = work_pool_create(service->loop, BULK_THREADS);
    service->media_work = work_pool_create(service->loop, MEDIA_THREADS);

    process->missing_parts = 2;
    service->engine = engine_create(service->loop, options, process->topology,
                                    (EngineHandler){.ready = on_part_ready, .failed = fail, .context = process}, error);
    if (!service->engine)
        return false;
    service->generator = generator_create(service->loop, service->engine, &service->ledger, options);
    service->steward = steward_create(&(StewardConfig){options, service->loop, service->engine, service->generator,
                                                       service->bulk_work, &service->ledger});
    HttpHandler handler = {.request = on_request,
                           .idle = stop_if_idle,
                           .context = process,
                           .write_refusal = failure_write_unreadable,
                           .body_bytes_max = (size_t)options->max_open_bodies_mib << 20,
                           .held_body_bytes = held_body_bytes};
    process->http = http_server_create(service->loop, process->topology->http_listener, handler, error);
    if (!process->http)
        return false;
    process->load_job = (Job){.run = load_model, .done = on_model_loaded, .context = process};
    work_pool_give(service->bulk_work, &process->load_job);
    return true;
}

/* Calls end as their clients go, or else when the pool or the engine that holds them does. */
static void close_process(Process *process)
{
    Service *service = &process->service;
    HttpServer *http = process->http;
    process->http = NULL;
    http_server_destroy(http);
    if (service->steward)
        steward_stop(service->steward);
    work_pool_destroy(service->quick_work);
    work_pool_destroy(service->bulk_work);
    work_pool_destroy(service->media_work);
    end_warm_up(process);
    if (service->engine) {
        if (!process->failure.kind)
            engine_shut_down(service->engine);
        engine_destroy(service->engine);
        generator_destroy(service->generator);
        steward_destroy(service->steward);
    }
    ledger_release(&service->ledger);
    response_store_destroy(service->responses);
    served_model_release(&process->model);
    event_free(process->on_deadline);
    event_free(process->on_signal);
    event_base_free(service->loop);
    close(process->signals);
}

bool tokenizer_proc_run(const Options *options, const Topology *topology, Error *error)
{
    Process process = {.topology = topology};
    if (open_process(&process, options, &process.failure))
        CHECK(event_base_dispatch(process.service.loop) >= 0);
    close_process(&process);
    *error = process.failure;
    return process.failure.kind == ERROR_NONE;
}
