/* Takes the flags of `sluice serve`, and runs two sequences on one rank: slot 0 samples, and slot 1 is greedy and
 * guesses one level less. It prints a JSON line for each row of the draft's logits, and for each tree. */
#include <stdio.h>

#include "tp_worker/rank.h"
#include "tp_worker/step/runner.h"

enum {
    SLOTS = 2,
    CHUNK_TOKENS = 29,
    CHUNKS = 2,
    PROMPT_TOKENS = CHUNKS * CHUNK_TOKENS,
    ROUNDS = 5,
    SLOT_TOKENS = 128,
};

typedef struct {
    Rank rank;
    Backend plain; /* the functions that the rank's backend came with */
    ARRAY(int32_t) tokens[SLOTS];
} Driver;

/* A backend's functions have no context. */
static Driver driver;

static void require(bool ok, const Error *error)
{
    if (!ok) {
        fprintf(stderr, "%s\n", error->message);
        exit(EXIT_FAILURE);
    }
}

static void *fetch(const void *device, size_t bytes)
{
    Backend *backend = driver.rank.backend;
    Error error;
    void *copy = backend->allocate_staging(backend, bytes, &error);
    require(copy && backend->download(backend, copy, device, bytes, &error) && backend_finish(backend, &error), &error);
    return copy;
}

static void begin_line(int32_t slot)
{
    printf("{\"slot\": %d, \"tokens\": [", slot);
    for (size_t i = 0; i < driver.tokens[slot].count; i++)
        printf("%s%d", i ? "," : "", driver.tokens[slot].items[i]);
    printf("], ");
}

static void print_path(const Candidate *candidates, int32_t last)
{
    if (candidates[last].parent >= 0) {
        print_path(candidates, candidates[last].parent);
        printf(",");
    }
    printf("%d", candidates[last].token);
}

/* Slot 0 guesses deeper, so a guesser's number is its slot. */
static void print_logits(const GuessOp *op, int32_t rows)
{
    const GuessTable *table = op->table;
    const float *logits = fetch(op->tensor->data, rows * tensor_row_bytes(op->tensor));
    const Candidate *candidates = fetch(table->candidates, sizeof(Candidate) * SLOTS * table->candidates_max);
    const int32_t *expanded = fetch(table->expanded, sizeof(int32_t) * SLOTS * table->branches);
    for (int32_t row = 0; row < rows; row++, logits += op->tensor->columns) {
        int32_t slot = op->level ? row / table->branches : row;
        begin_line(slot);
        printf("\"path\": [");
        if (op->level > 0)
            print_path(candidates + (size_t)slot * table->candidates_max, expanded[row]);
        printf("], \"logits\": [");
        for (int32_t column = 0; column < op->columns; column++)
            printf("%s%.7g", column ? "," : "", logits[column]);
        printf("]}\n");
    }
}

static bool run_and_watch(Backend *backend, OpList ops, const Launch *launch, Error *error)
{
    if (ops.count == 1 && ops.items->kind == OP_GUESS && ops.items->guess.stage == GUESS_CHOOSE)
        print_logits(&ops.items->guess, launch->shape.rows);
    return driver.plain.run(backend, ops, launch, error);
}

static void print_tree(int32_t slot)
{
    const Speculator *speculator = &driver.rank.speculator;
    const GuessNode *nodes = speculator->launching->nodes + (size_t)slot * speculator->table.nodes_max;
    begin_line(slot);
    printf("\"tree\": [");
    for (int32_t i = 0; i < speculator->launching->guessers[slot].node_count; i++)
        printf("%s[%d,%d]", i ? "," : "", nodes[i].token, nodes[i].parent);
    printf("]}\n");
}

static bool take_result(void *context, Pb__StepResult *result, Error *error)
{
    (void)context, (void)error;
    const int32_t *token = result->tokens;
    for (int32_t slot = 0; slot < SLOTS && result->n_tokens > 0; slot++) {
        if (result->n_accepted_guesses)
            print_tree(slot);
        for (int32_t i = 0; i <= (result->n_accepted_guesses ? result->accepted_guesses[slot] : 0); i++)
            array_push(&driver.tokens[slot], *token++);
    }
    return true;
}

static void admit_all(Pb__Step *step, Arena *arena)
{
    int32_t own_pages = SLOT_TOKENS / driver.rank.buffers.batch.limits.page_tokens;
    step->admissions = ARENA_ARRAY(arena, Pb__Admission *, SLOTS);
    step->page_writes = ARENA_ARRAY(arena, int32_t, (size_t)3 * SLOTS * own_pages);
    for (int32_t slot = 0; slot < SLOTS; slot++) {
        Pb__Admission *admission = step->admissions[step->n_admissions++] = ARENA_NEW(arena, Pb__Admission);
        pb__admission__init(admission);
        pb__sampling__init(admission->sampling = ARENA_NEW(arena, Pb__Sampling));
        admission->slot = slot;
        admission->prompt_tokens = PROMPT_TOKENS;
        admission->sampling->temperature = slot == 0 ? 4 : 0;
        for (int32_t index = 0; index < own_pages; index++) {
            step->page_writes[step->n_page_writes++] = slot;
            step->page_writes[step->n_page_writes++] = index;
            step->page_writes[step->n_page_writes++] = 1 + index * SLOTS + slot;
        }
        for (int32_t i = 0; i < PROMPT_TOKENS; i++)
            array_push(&driver.tokens[slot], (int32_t)(sampling_stream(slot, i) % driver.rank.config.vocabulary_size));
    }
}

static void run_step(Runner *runner, int32_t number)
{
    int32_t depth = driver.rank.speculator.speculation.depth, start = number * CHUNK_TOKENS;
    int32_t slots[SLOTS], counts[SLOTS], followers[SLOTS], depths[SLOTS], tokens[SLOTS][CHUNK_TOKENS];
    Arena arena = {0};
    Pb__Step step = PB__STEP__INIT;
    if (number == 0)
        admit_all(&step, &arena);
    for (int32_t slot = 0; slot < SLOTS; slot++) {
        const int32_t *known = driver.tokens[slot].items;
        slots[slot] = slot;
        counts[slot] = number < CHUNKS ? CHUNK_TOKENS : 0;
        followers[slot] = number + 1 < CHUNKS ? known[start + CHUNK_TOKENS] : FOLLOWER_DRAW;
        depths[slot] = number < CHUNKS ? 0 : depth - slot;
        if (number < CHUNKS)
            memcpy(tokens[slot], known + start, sizeof tokens[slot]);
    }
    step.number = (uint64_t)number;
    step.slots = slots;
    step.token_counts = counts;
    step.followers = followers;
    step.guess_depths = depths;
    step.n_slots = step.n_token_counts = step.n_followers = step.n_guess_depths = SLOTS;
    step.tokens = tokens[0];
    step.n_tokens = (size_t)SLOTS * counts[0];
    Error error;
    require(runner_launch(runner, &step, &error) && runner_drain(runner, &error), &error);
    arena_release(&arena);
}

static Runner *start(const Options *options, const Topology *topology, Trace *trace)
{
    Error error;
    ModelConfig config;
    Rank *rank = &driver.rank;
    require(rank_read_config(&config, options, options->model_path, &error), &error);
    Backend *backend = rank_open_backend(&config, options, topology, NULL, &error);
    require(backend && rank_open(rank, &config, backend, options, topology, &error) &&
                rank_complete(rank, 1 + SLOTS * SLOT_TOKENS / rank->buffers.batch.limits.page_tokens, &error),
            &error);
    driver.plain = *backend;
    driver.rank.backend->run = run_and_watch;
    Runner *runner = runner_create(&(RunnerConfig){.backend = backend,
                                                   .model = &rank->model,
                                                   .buffers = &rank->buffers,
                                                   .trace = trace,
                                                   .sampling.vocabulary_size = config.vocabulary_size,
                                                   .page_count = rank->page_count,
                                                   .context_tokens = config.context_tokens,
                                                   .layout = rank_layout(rank),
                                                   .speculator = &rank->speculator,
                                                   .report = take_result},
                                   &error);
    require(runner, &error);
    return runner;
}

int main(int count, char **arguments)
{
    Error error;
    Options options;
    require(options_parse(&options, count - 1, arguments + 1, &error), &error);
    options.disable_cuda_graph = true; /* or the logits could not be watched */
    Topology topology = {.model_folder = options.model_path,
                         .draft_folder = options.speculative_draft_model_path,
                         .rank_count = 1,
                         .thread_count = 1};
    Trace *trace = trace_create(0, 0);
    Runner *runner = start(&options, &topology, trace);
    for (int32_t number = 0; number < CHUNKS + ROUNDS; number++)
        run_step(runner, number);
    runner_destroy(runner);
    trace_destroy(trace);
    rank_close(&driver.rank);
    options_release(&options);
    return EXIT_SUCCESS;
}
