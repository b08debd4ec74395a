#include "tp_worker/tp_worker.h"

#include <limits.h>
#include <sched.h>
#include <unistd.h>

#include "common/clock.h"
#include "proto/link.h"
#include "tp_worker/rank.h"
#include "tp_worker/rank_mover.h"
#include "tp_worker/step/runner.h"
#include "tp_worker/upkeep/caretaker.h"

enum {
    GRAMMAR_SECONDS_MAX = 30,
};

/* How often an idle worker makes sure that its scheduler is still there. */
#define IDLE_WAIT_NS NS_PER_SECOND
/* And how often it looks in on work in the background. */
#define ERRAND_WAIT_NS NS_PER_MS

typedef struct {
    const Options *options;
    const Topology *topology;
    Link *link;
    Arena inbox;
    Rank rank;
    Layout layout;
    Grammars *grammars;
    Trace *trace;
    Runner *runner; /* NULL until Start, like the next */
    Caretaker *caretaker;
    Mover *mover; /* under disaggregation, from Start on */
    int32_t pending_grammars;
    bool is_done;
} Worker;

static bool tell_scheduler(void *context, const Pb__FromWorker *message, Error *error)
{
    Worker *worker = context;
    return link_send(worker->link, LINK_BINDER, &message->base, error);
}

static bool send_hello(Worker *worker, Error *error)
{
    Pb__Build build = link_build();
    Pb__Capacity capacity = rank_capacity(&worker->rank);
    char host[HOST_NAME_MAX + 1] = "";
    gethostname(host, sizeof host - 1);
    Pb__Place place = PB__PLACE__INIT;
    place.host = host;
    place.device_name = capacity.device_name;
    place.has_device_index = strcmp(capacity.device, "cpu") != 0;
    place.device_index = worker->topology->device_index;
    place.has_process = true;
    place.process = getpid();
    Pb__Hello hello = PB__HELLO__INIT;
    hello.place = &place;
    hello.build = &build;
    hello.rank = worker->topology->rank;
    hello.rank_count = worker->topology->rank_count;
    hello.model_digest = rank_model_digest(&worker->rank);
    hello.capacity = &capacity;
    Pb__FromWorker message = PB__FROM_WORKER__INIT;
    message.hello = &hello;
    return tell_scheduler(worker, &message, error);
}

static bool send_result(void *context, Pb__StepResult *result, Error *error)
{
    Worker *worker = context;
    if (!layout_leads_shard(&worker->layout, worker->topology->rank))
        result->n_tokens = result->n_sequences = result->n_accepted_guesses = 0;
    Pb__FromWorker message = PB__FROM_WORKER__INIT;
    message.step_result = result;
    return tell_scheduler(worker, &message, error);
}

/* `refusal` is NULL for success. */
static bool send_done(Worker *worker, const uint64_t *grammar_id, Error *refusal, Error *error)
{
    Pb__Done done = PB__DONE__INIT;
    done.has_grammar_id = grammar_id != NULL;
    done.grammar_id = grammar_id ? *grammar_id : 0;
    done.ok = !refusal;
    done.message = refusal ? refusal->message : NULL;
    Pb__FromWorker message = PB__FROM_WORKER__INIT;
    message.done = &(Pb__Done *){&done};
    message.n_done = 1;
    return tell_scheduler(worker, &message, error);
}

static bool start(Worker *worker, const Pb__Start *order, Error *error)
{
    const Options *options = worker->options;
    Rank *rank = &worker->rank;
    if (!rank_complete(rank, order->page_count, error))
        return false;
    worker->layout = rank_layout(rank);
    RunnerConfig config = {
        .backend = rank->backend,
        .model = &rank->model,
        .buffers = &rank->buffers,
        .speculator = &rank->speculator,
        .feeder = rank->feeder,
        .trace = worker->trace,
        .sampling = {rank->config.vocabulary_size, rank_returns_hidden_states(rank), worker->grammars},
        .page_count = rank->page_count,
        .window_page_count = rank_window_page_count(rank),
        .context_tokens = rank->config.context_tokens,
        .layout = worker->layout,
        .shard = layout_shard_of(&worker->layout, worker->topology->rank),
        .groups_prefixes = !options->enable_deterministic_inference && !options->disable_radix_cache,
        .report = send_result,
        .context = worker,
    };
    int64_t start_ns = clock_now_ns();
    worker->runner = runner_create(&config, error);
    if (!worker->runner)
        return false;
    worker->caretaker = caretaker_create(rank, tell_scheduler, worker);
    if (rank->backend->capture && worker->topology->rank == 0)
        log_info("Warmed up%s in %.2f s", config.layout.decode_rows ? " and captured graphs" : "",
                 clock_seconds_since(start_ns));
    if (options_is_disaggregated(options) && !(worker->mover = rank_start_mover(rank, error)))
        return false;
    Pb__FromWorker message = PB__FROM_WORKER__INIT;
    message.has_started = message.started = true;
    return tell_scheduler(worker, &message, error);
}

static void prepare_grammar(Worker *worker, const Pb__Prepare *prepare)
{
    const Pb__Grammar *grammar = prepare->grammar;
    GrammarSpec spec = {
        .kind = (GrammarKind)grammar->kind,
        .source = {(const char *)grammar->source.data, grammar->source.len},
        .start_after_token = grammar->has_start_after_token ? grammar->start_after_token : GRAMMAR_STARTS_AT_ONCE,
        .stop_tokens = prepare->stop_tokens,
        .stop_token_count = prepare->n_stop_tokens,
    };
    grammars_prepare(worker->grammars, prepare->grammar_id, &spec);
    worker->pending_grammars++;
}

static bool report_grammars(Worker *worker, Error *error)
{
    GrammarOutcome outcome;
    while (worker->pending_grammars > 0 && grammars_next_outcome(worker->grammars, &outcome)) {
        worker->pending_grammars--;
        if (!send_done(worker, &outcome.id, outcome.ok ? NULL : &outcome.error, error))
            return false;
    }
    return true;
}

static bool profile(Worker *worker, const Pb__Profile *order, Error *error)
{
    if (!runner_drain(worker->runner, error))
        return false;
    Error refusal;
    bool ok = order->start ? trace_start(worker->trace, order->folder, order->step_count, &refusal)
                           : trace_stop(worker->trace, &refusal);
    return send_done(worker, NULL, ok ? NULL : &refusal, error);
}

static bool launch_step(Worker *worker, const Pb__Step *step, Error *error)
{
    AdapterStore *adapters = worker->rank.adapters;
    return (!adapters || adapter_store_admit(adapters, step, error)) && runner_launch(worker->runner, step, error);
}

static bool obey(Worker *worker, const Pb__ToWorker *message, Error *error)
{
    if (message->shut_down) {
        worker->is_done = true;
        return !worker->runner || runner_drain(worker->runner, error);
    }
    if ((message->start != NULL) == (worker->runner != NULL))
        return error_set(error, ERROR_SYSTEM, "The scheduler must send Start first, and only once.");
    if (message->start && !start(worker, message->start, error))
        return false;
    for (size_t i = 0; i < message->n_prepares; i++)
        prepare_grammar(worker, message->prepares[i]);
    if (message->upkeep && !caretaker_obey(worker->caretaker, message->upkeep, error))
        return false;
    if (message->step && !launch_step(worker, message->step, error))
        return false;
    for (size_t i = 0; i < message->n_released_grammars; i++)
        grammars_release(worker->grammars, message->released_grammars[i]);
    return !message->profile || profile(worker, message->profile, error);
}

/* A step can be over in less time than a sleeping thread takes to wake, so the worker spins while one is in flight. */
static bool wait_for_work(Worker *worker, Error *error)
{
    if (worker->runner && runner_is_busy(worker->runner)) {
        sched_yield();
        return true;
    }
    int descriptor = worker->pending_grammars > 0 ? grammars_descriptor(worker->grammars) : -1;
    int64_t wait_ns = worker->caretaker && caretaker_is_busy(worker->caretaker) ? ERRAND_WAIT_NS : IDLE_WAIT_NS;
    if (link_wait(&worker->link, 1, descriptor, wait_ns) || !link_is_lost(worker->link, LINK_BINDER))
        return true;
    return link_has_input(worker->link) || error_set(error, ERROR_UNAVAILABLE, "The scheduler is gone.");
}

static bool serve(Worker *worker, Error *error)
{
    while (!worker->is_done) {
        if ((worker->runner && !(runner_poll(worker->runner, error) && caretaker_poll(worker->caretaker, error))) ||
            !report_grammars(worker, error))
            return false;
        ProtobufCMessage *message;
        LinkStatus status =
            link_receive(worker->link, &pb__to_worker__descriptor, &worker->inbox, &message, NULL, error);
        if (status == LINK_FAILED)
            return false;
        if (!(status == LINK_EMPTY ? wait_for_work(worker, error) : obey(worker, (Pb__ToWorker *)message, error)))
            return false;
        arena_reset(&worker->inbox);
    }
    return true;
}

static bool open_worker(Worker *worker, Peers *peers, Error *error)
{
    const Options *options = worker->options;
    const Topology *topology = worker->topology;
    ModelConfig config;
    if (!rank_read_config(&config, options, topology->model_folder, error))
        return false;

    GrammarConfig grammar_config = {.tokenizer_folder = topology->tokenizer_folder,
                                    .vocabulary_size = config.vocabulary_size,
                                    .thread_count = topology->thread_count,
                                    .time_limit_seconds = GRAMMAR_SECONDS_MAX,
                                    .compact_json = options->constrained_json_disable_any_whitespace};
    worker->trace = trace_create(topology->instance, topology->rank);
    worker->grammars = grammars_create(&grammar_config, error);
    worker->link = worker->grammars ? link_connect(&topology->workers, topology->rank, error) : NULL;
    Backend *backend = worker->link ? rank_open_backend(&config, options, topology, peers, error) : NULL;
    return backend && rank_open(&worker->rank, &config, backend, options, topology, error);
}

/* The link goes last: losing it brings the instance down, which must not outrun this worker's own error message. */
static void close_worker(Worker *worker)
{
    mover_stop(worker->mover);
    caretaker_destroy(worker->caretaker);
    runner_destroy(worker->runner);
    trace_destroy(worker->trace);
    if (worker->grammars)
        grammars_destroy(worker->grammars);
    rank_close(&worker->rank);
    arena_release(&worker->inbox);
    if (worker->link)
        link_close(worker->link);
}

bool tp_worker_check(const Options *options, const char *model_folder, Error *error)
{
    ModelConfig config;
    return rank_read_config(&config, options, model_folder, error);
}

bool tp_worker_run(const Options *options, const Topology *topology, Peers *peers)
{
    Error error;
    Worker worker = {.options = options, .topology = topology};
    bool ok = open_worker(&worker, peers, &error) && send_hello(&worker, &error) && serve(&worker, &error);
    if (!ok)
        log_error("%s", error.message);
    close_worker(&worker);
    return ok;
}
