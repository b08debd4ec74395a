#include "tokenizer_proc/generation/generation.h"

#include <search.h>
#include <sys/queue.h>
#include <xxhash.h>

#include "common/clock.h"
#include "tokenizer_proc/generation/request_log.h"
#include "tokenizer_proc/limits.h"

/* A choice, and its dealings with the engine. */
typedef struct {
    Choice choice;
    Generation *generation;
    int32_t ordinal;      /* among its prompt's n */
    uint64_t sequence_id; /* 0 until it is submitted */
    uint64_t adapter_id;
    uint64_t seed;
    int64_t last_token_ns;
} Run;

struct Generation {
    const Request *request;
    const ServedModel *model;
    Run *runs;
    size_t run_count;
    size_t open_runs;
    Error failure;
    char *weight_version;
    bool is_held;
    bool has_output;

    Generator *generator; /* between start and stop */
    int64_t received_ns;
    struct event *changed;
    void (*on_change)(void *context);
    void *context;
    LIST_ENTRY(Generation) links;
};

struct Generator {
    struct event_base *loop;
    Engine *engine;
    const Ledger *ledger;
    uint64_t random_seed;
    uint64_t seeds_drawn;
    LIST_HEAD(, Generation) generations;
    size_t run_count;
    size_t submitted_runs;
    struct event *on_idle; /* or NULL */
    void *client_names;    /* a tsearch tree of Choice.id */
    Statistics statistics;
};

Generator *generator_create(struct event_base *loop, Engine *engine, const Ledger *ledger, const Options *options)
{
    Generator *generator = NEW(Generator);
    *generator = (Generator){.loop = loop,
                             .engine = engine,
                             .ledger = ledger,
                             .random_seed = options->random_seed,
                             .statistics = statistics_empty()};
    return generator;
}

void generator_destroy(Generator *generator)
{
    CHECK(LIST_EMPTY(&generator->generations));
    free(generator);
}

const Statistics *generator_statistics(const Generator *generator)
{
    return &generator->statistics;
}

static Text name_choice(const Request *request, size_t prompt_index, int32_t ordinal, Arena *arena)
{
    const Prompt *prompt = &request->prompts[prompt_index];
    Text name = prompt->id.length ? prompt->id : request->id;
    if (!prompt->id.length && request->prompt_count > 1)
        name = text_of(arena_format(arena, "%.*s_%zu", TEXT_ARGUMENTS(name), prompt_index));
    if (prompt->parameters.choice_count > 1)
        name = text_of(arena_format(arena, "%.*s_%d", TEXT_ARGUMENTS(name), ordinal));
    return name;
}

Generation *generation_create(const Request *request, const ServedModel *model, Arena *arena, Error *error)
{
    size_t total = 0;
    for (size_t i = 0; i < request->prompt_count; i++)
        total += request->prompts[i].parameters.choice_count;
    Generation *generation = ARENA_NEW(arena, Generation);
    *generation = (Generation){.request = request, .model = model, .runs = ARENA_ARRAY(arena, Run, total)};

    for (size_t i = 0; i < request->prompt_count; i++) {
        const Prompt *prompt = &request->prompts[i];
        for (int32_t ordinal = 0; ordinal < prompt->parameters.choice_count; ordinal++) {
            size_t index = generation->run_count++;
            Run *run = &generation->runs[index];
            *run = (Run){.generation = generation, .ordinal = ordinal};
            run->choice = (Choice){.model = model,
                                   .request = request,
                                   .prompt = prompt,
                                   .index = index,
                                   .id = name_choice(request, i, ordinal, arena)};
            if (!choice_prepare(&run->choice, error)) {
                generation_destroy(generation);
                return NULL;
            }
        }
    }
    generation->open_runs = total;
    return generation;
}

void generation_destroy(Generation *generation)
{
    CHECK(!generation->generator);
    free(generation->weight_version);
    for (size_t i = 0; i < generation->run_count; i++)
        choice_release(&generation->runs[i].choice);
}

static void count_output(Run *run, const Pb__Output *output, size_t new_tokens)
{
    Statistics *statistics = &run->generation->generator->statistics;
    if (output->has_queued_seconds)
        histogram_add(&statistics->queued_seconds, output->queued_seconds, 1);
    if (new_tokens == 0)
        return;
    int64_t now_ns = clock_now_ns(), since_ns = run->last_token_ns ? run->last_token_ns : run->generation->received_ns;
    statistics_count_tokens(statistics, &run->choice, new_tokens, (double)(now_ns - since_ns) / NS_PER_SECOND);
    run->last_token_ns = now_ns;
}

static void report_if_idle(Generator *generator)
{
    if (generator->submitted_runs || !generator->on_idle)
        return;
    event_active(generator->on_idle, 0, 0);
    generator->on_idle = NULL;
}

void generator_await_idle(Generator *generator, struct event *event)
{
    generator->on_idle = event;
}

size_t generator_submitted_count(const Generator *generator)
{
    return generator->submitted_runs;
}

/* For a run whose choice has just finished, however that came about. */
static void close_run(Run *run)
{
    Generation *generation = run->generation;
    engine_cancel(generation->generator->engine, run->sequence_id);
    generation->generator->submitted_runs -= run->sequence_id != 0;
    report_if_idle(generation->generator);
    run->choice.seconds = clock_seconds_since(generation->received_ns);
    generation->open_runs--;
    if (!generation->request->is_probe)
        statistics_count_finish(&generation->generator->statistics, &run->choice);
    request_log_finish(&run->choice);
}

static void announce(const Run *run)
{
    const Generation *generation = run->generation;
    if (generation->open_runs == 0 || (generation->request->is_streamed && run->choice.has_news))
        event_active(generation->changed, 0, 0);
}

static void on_output(void *context, const Pb__Output *output)
{
    Run *run = context;
    Generation *generation = run->generation;
    size_t old_tokens = run->choice.tokens.count;
    generation->has_output = true;
    if (generation->failure.kind || !choice_take_output(&run->choice, output, &generation->failure)) {
        event_active(generation->changed, 0, 0);
        return;
    }
    if (!generation->request->is_probe)
        count_output(run, output, run->choice.tokens.count - old_tokens);
    if (run->choice.finish)
        close_run(run);
    announce(run);
}

static void abort_run(Run *run)
{
    if (run->choice.finish)
        return;
    choice_abort(&run->choice);
    close_run(run);
    announce(run);
}

static void abort_runs(const Generation *generation)
{
    for (size_t i = 0; i < generation->run_count; i++)
        abort_run(&generation->runs[i]);
}

void generator_abort_submitted(Generator *generator)
{
    for (Generation *each = LIST_FIRST(&generator->generations); each; each = LIST_NEXT(each, links))
        if (!each->is_held)
            abort_runs(each);
}

void generator_abort_all(Generator *generator)
{
    for (Generation *each = LIST_FIRST(&generator->generations); each; each = LIST_NEXT(each, links))
        abort_runs(each);
}

bool generator_abort(Generator *generator, Text name, bool (*matches)(Text id, Text name), int64_t latest_ns)
{
    bool is_found = false;
    for (Generation *generation = LIST_FIRST(&generator->generations); generation;
         generation = LIST_NEXT(generation, links)) {
        if (generation->request->is_probe || generation->received_ns > latest_ns)
            continue;
        for (size_t i = 0; i < generation->run_count; i++) {
            Run *run = &generation->runs[i];
            if (!matches(run->choice.id, name))
                continue;
            is_found = true;
            abort_run(run);
        }
    }
    return is_found;
}

static int compare_names(const void *left, const void *right)
{
    const Text *a = left, *b = right;
    return a->length != b->length ? (a->length < b->length ? -1 : 1) : memcmp(a->bytes, b->bytes, a->length);
}

static void release_names(Generation *generation, Generator *generator, size_t count)
{
    for (size_t i = 0; i < count; i++)
        tdelete(&generation->runs[i].choice.id, &generator->client_names, compare_names);
}

static bool claim_names(Generation *generation, Generator *generator, Error *error)
{
    for (size_t i = 0; i < generation->run_count; i++) {
        const Text *name = &generation->runs[i].choice.id;
        const Text **holder = tsearch(name, &generator->client_names, compare_names);
        CHECK(holder);
        if (*holder != name) {
            release_names(generation, generator, i);
            return error_set(error, ERROR_BAD_REQUEST, "The rid \"%.*s\" is already in flight.", TEXT_ARGUMENTS(*name));
        }
    }
    return true;
}

static uint64_t draw_seed(Generator *generator, const Run *run)
{
    const Parameters *parameters = &run->choice.prompt->parameters;
    if (parameters->has_seed)
        return XXH3_64bits_withSeed(&run->ordinal, sizeof run->ordinal, parameters->seed);
    generator->seeds_drawn += !run->generation->request->is_probe;
    return XXH3_64bits_withSeed(&generator->seeds_drawn, sizeof generator->seeds_drawn, generator->random_seed);
}

/* A prompt's n choices are n sequences. The scheduler's prefix cache lets them share the prompt's KV. */
static void describe(void *context, Pb__Submit *submit, Arena *arena)
{
    const Run *run = context;
    const Prompt *prompt = run->choice.prompt;
    Pb__Sampling *sampling = arena_copy(arena, &prompt->parameters.sampling, sizeof *sampling);
    Pb__Scoring *scoring = arena_copy(arena, &prompt->scoring, sizeof *scoring);
    sampling->seed = run->seed;

    submit->prompt = prompt->tokens.items;
    submit->n_prompt = prompt->tokens.count;
    submit->media = prompt->media.items;
    submit->n_media = prompt->media.count;
    submit->max_new_tokens = prompt->parameters.max_new_tokens;
    submit->sampling = sampling;
    submit->scoring = scoring->outputs || scoring->has_prompt_start || scoring->hidden_states ? scoring : NULL;
    submit->has_cache_salt = prompt->cache_salt.length > 0;
    submit->cache_salt = (ProtobufCBinaryData){prompt->cache_salt.length, (uint8_t *)prompt->cache_salt.bytes};
    submit->priority = prompt->priority;
    submit->has_is_router_copy = submit->is_router_copy = prompt->is_router_copy;
    if (prompt->prefill_server) {
        submit->prefill_host = (char *)prompt->prefill_server->host;
        submit->prefill_port = prompt->prefill_server->port;
        submit->has_prefill_port = true;
    }
    submit->has_adapter_id = run->adapter_id != 0;
    submit->adapter_id = run->adapter_id;
    if (submit->resume)
        choice_describe_progress(&run->choice, submit->resume);
}

static void submit(Generator *generator, Run *run)
{
    run->seed = draw_seed(generator, run);
    generator->submitted_runs++;
    SequenceOwner owner = {describe, on_output, run, &run->choice.replica};
    run->sequence_id = engine_submit(generator->engine, owner, run->choice.prompt->replica);
}

static void take_weight_version(Generation *generation, const Ledger *ledger)
{
    free(generation->weight_version);
    generation->weight_version = string_copy(ledger->weight_version);
}

static bool find_adapters(const Generation *generation, const Ledger *ledger, Error *error)
{
    for (Run *run = generation->runs; run < generation->runs + generation->run_count; run++) {
        const Prompt *prompt = run->choice.prompt;
        const LoadedAdapter *adapter = ledger_find_adapter(ledger, prompt->adapter);
        if (!adapter && prompt->adapter.length && !prompt->is_adapter_optional)
            return error_set(error, ERROR_BAD_REQUEST, "No adapter named \"%.*s\" is loaded. /v1/models lists them.",
                             TEXT_ARGUMENTS(prompt->adapter));
        run->adapter_id = adapter ? adapter->id : 0;
    }
    return true;
}

/* A held generation takes the weights and the adapters that there are now, and not those of when it arrived. */
static void submit_runs(Generator *generator, Generation *generation)
{
    generation->is_held = false;
    if (!find_adapters(generation, generator->ledger, &generation->failure)) {
        event_active(generation->changed, 0, 0);
        return;
    }
    take_weight_version(generation, generator->ledger);
    for (size_t i = 0; i < generation->run_count; i++)
        if (!generation->runs[i].choice.finish)
            submit(generator, &generation->runs[i]);
}

void generator_submit_held(Generator *generator)
{
    ARRAY(Generation *) newest_first = {0};
    for (Generation *each = LIST_FIRST(&generator->generations); each; each = LIST_NEXT(each, links))
        if (each->is_held)
            array_push(&newest_first, each);
    while (newest_first.count)
        submit_runs(generator, newest_first.items[--newest_first.count]);
    free(newest_first.items);
}

void generator_note_new_weights(Generator *generator, bool may_mix)
{
    for (Generation *each = LIST_FIRST(&generator->generations); each; each = LIST_NEXT(each, links)) {
        if (each->has_output && !may_mix)
            abort_runs(each);
        if (each->open_runs)
            take_weight_version(each, generator->ledger);
    }
}

static void on_changed(evutil_socket_t descriptor, short events, void *context)
{
    (void)descriptor, (void)events;
    Generation *generation = context;
    generation->on_change(generation->context);
}

bool generation_start(Generation *generation, Generator *generator, int64_t received_ns,
                      void (*on_change)(void *context), void *context, Error *error)
{
    if (generator->run_count + generation->run_count > OPEN_SEQUENCES_MAX)
        return error_set(error, ERROR_UNAVAILABLE, "The request queue is full.");
    const Ledger *ledger = generator->ledger;
    if (!ledger->pause && !ledger_check_memory(ledger, error))
        return false;
    if (generation->request->is_named_by_client && !claim_names(generation, generator, error))
        return false;
    generation->generator = generator;
    generation->received_ns = received_ns;
    generation->on_change = on_change;
    generation->context = context;
    generation->changed = event_new(generator->loop, -1, 0, on_changed, generation);
    CHECK(generation->changed);
    LIST_INSERT_HEAD(&generator->generations, generation, links);
    generator->run_count += generation->run_count;

    for (size_t i = 0; i < generation->run_count; i++)
        request_log_start(&generation->runs[i].choice);
    generation->is_held = !ledger_is_open(ledger);
    if (generation->is_held)
        take_weight_version(generation, ledger);
    else
        submit_runs(generator, generation);
    return true;
}

void generation_stop(Generation *generation)
{
    Generator *generator = generation->generator;
    if (!generator)
        return;
    for (size_t i = 0; i < generation->run_count; i++) {
        Run *run = &generation->runs[i];
        if (!run->choice.finish) {
            choice_abort(&run->choice);
            close_run(run);
        }
    }
    if (generation->request->is_named_by_client)
        release_names(generation, generator, generation->run_count);
    event_free(generation->changed);
    LIST_REMOVE(generation, links);
    generator->run_count -= generation->run_count;
    generation->generator = NULL;
}

const Error *generation_failure(const Generation *generation)
{
    return generation->failure.kind ? &generation->failure : NULL;
}

bool generation_has_ended(const Generation *generation)
{
    return generation->open_runs == 0;
}

const char *generation_weight_version(const Generation *generation)
{
    return generation->weight_version;
}

size_t generation_choice_count(const Generation *generation)
{
    return generation->run_count;
}

Choice *generation_choice(const Generation *generation, size_t index)
{
    return &generation->runs[index].choice;
}
