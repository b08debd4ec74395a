#include "tp_worker/step/runner.h"

#include "tests/unit/tp_worker/queued_backend.h"
#include "tests/unit/tp_worker/scratch.h"
#include "tp_worker/rank.h"
#include "tp_worker/step/step_plan.h"

enum {
    VOCABULARY = 1001,
    SLOTS = 20,
    STEP_ROWS = 600,
    PROMPT_TOKENS = 300,
    SHARED_TOKENS = 296, /* of slot 0's prompt, which the other slots find cached */
    OWN_PAGES = 400,     /* a page is one token, so that a step can have more page writes than fit */
};

/* A runner on a small random model, the next step for it, and all that it has reported. */
typedef struct {
    Options options;
    Topology topology;
    Rank rank;
    Layout layout;
    Trace *trace;
    Runner *runner;

    Arena arena;
    ARRAY(Pb__Admission *) admissions;
    ARRAY(int32_t) page_writes, slots, token_counts, followers, tokens, guess_depths;
    uint64_t step_number;

    ARRAY(Pb__StepResult *) results;
} Rig;

static bool keep_result(void *context, Pb__StepResult *result, Error *error)
{
    (void)error;
    Rig *rig = context;
    assert_int_equal(result->number, rig->results.count);
    uint8_t *packed = arena_allocate(&rig->arena, pb__step_result__get_packed_size(result), 1);
    array_push(&rig->results, pb__step_result__unpack(NULL, pb__step_result__pack(result, packed), packed));
    return true;
}

/* Dummy weights are so small that a token's context would barely show. */
static void enlarge_weights(const Manifest *manifest)
{
    for (const Weight *weight = manifest->weights.items; weight < manifest->weights.items + manifest->weights.count;
         weight++)
        for (int32_t i = 0; !weight->constant && i < weight->tensor->rows * weight->tensor->columns; i++)
            ((float *)weight->tensor->data)[i] *= weight->tensor->rows == 1 ? 50 : 10;
}

static void fill_pages_with_nan(const Model *model)
{
    for (size_t i = 0; i < model->kv_pools.count; i++)
        memset(model->kv_pools.items[i]->data, NAN_BYTE, tensor_bytes(model->kv_pools.items[i]));
}

/* With `queue`, the backend behaves as a GPU's, and free pages hold NaN. Steps of `split_rows` are split, unless that
 * is 0. With an algorithm, the draft's configuration is the model's. */
static Rig *rig_create_with(Scratch *scratch, QueueCounts *queue, int32_t split_rows, const char *algorithm)
{
    scratch_write_json(scratch, "config.json",
                       "{'model_type': 'llama', 'vocab_size': %d, 'hidden_size': 32, 'intermediate_size': 32, "
                       "'num_hidden_layers': 2, 'num_attention_heads': 2, 'max_position_embeddings': %d}",
                       VOCABULARY, OWN_PAGES);
    Rig *rig = NEW(Rig);
    rig->options = (Options){.device = "cpu",
                             .dtype = "float32",
                             .load_format = "dummy",
                             .tp_size = 1,
                             .enable_two_batch_overlap = split_rows > 0,
                             .two_batch_min_tokens = split_rows,
                             .speculative_algorithm = algorithm,
                             .speculative_eagle_topk = 2,
                             .page_size = 1,
                             .max_running_requests = SLOTS,
                             .chunked_prefill_size = STEP_ROWS,
                             .enable_return_hidden_states = true};
    rig->topology = (Topology){
        .model_folder = scratch->folder, .draft_folder = scratch->folder, .rank_count = 1, .thread_count = 1};
    ModelConfig config;
    Error error;
    assert_succeeds(rank_read_config(&config, &rig->options, scratch->folder, &error), &error);
    Backend *backend = rank_open_backend(&config, &rig->options, &rig->topology, NULL, &error);
    assert_non_null(backend);
    if (queue)
        queued_backend_convert(backend, queue);
    Rank *rank = &rig->rank;
    assert_succeeds(rank_open(rank, &config, backend, &rig->options, &rig->topology, &error) &&
                        rank_complete(rank, 1 + SLOTS * OWN_PAGES, &error),
                    &error);
    if (queue)
        fill_pages_with_nan(&rank->model);
    enlarge_weights(&rank->model.manifest);
    if (algorithm)
        enlarge_weights(&rank->speculator.drafter.draft.model.manifest);

    rig->trace = trace_create(0, 0);
    rig->layout = layout_make(&rig->options, 1, queue ? 16 : 0, STEP_ROWS);
    RunnerConfig runner = {.backend = backend,
                           .model = &rank->model,
                           .buffers = &rank->buffers,
                           .trace = rig->trace,
                           .sampling = {VOCABULARY, .returns_hidden_states = true},
                           .page_count = rank->page_count,
                           .context_tokens = OWN_PAGES,
                           .layout = rig->layout,
                           .groups_prefixes = true,
                           .speculator = &rank->speculator,
                           .report = keep_result,
                           .context = rig};
    rig->runner = runner_create(&runner, &error);
    assert_succeeds(rig->runner, &error);
    return rig;
}

static Rig *rig_create(Scratch *scratch, QueueCounts *queue, int32_t split_rows)
{
    return rig_create_with(scratch, queue, split_rows, NULL);
}

static void rig_destroy(Rig *rig)
{
    runner_destroy(rig->runner);
    trace_destroy(rig->trace);
    rank_close(&rig->rank);
    for (size_t i = 0; i < rig->results.count; i++)
        pb__step_result__free_unpacked(rig->results.items[i], NULL);
    void *arrays[] = {rig->admissions.items, rig->page_writes.items, rig->slots.items,   rig->token_counts.items,
                      rig->followers.items,  rig->tokens.items,      rig->results.items, rig->guess_depths.items};
    for (size_t i = 0; i < COUNT_OF(arrays); i++)
        free(arrays[i]);
    arena_release(&rig->arena);
    free(rig);
}

/* The caller may change the admission until the step is launched. Its cached tokens are slot 0's. */
static Pb__Admission *admit(Rig *rig, int32_t slot, int32_t cached_tokens, int32_t prompt_tokens)
{
    Pb__Admission *admission = ARENA_NEW(&rig->arena, Pb__Admission);
    pb__admission__init(admission);
    pb__sampling__init(admission->sampling = ARENA_NEW(&rig->arena, Pb__Sampling));
    pb__scoring__init(admission->scoring = ARENA_NEW(&rig->arena, Pb__Scoring));
    admission->slot = slot;
    admission->computed_tokens = cached_tokens;
    admission->prompt_tokens = prompt_tokens;
    admission->sampling->seed = (uint64_t)slot;
    array_push(&rig->admissions, admission);
    for (int32_t index = 0; index < OWN_PAGES; index++) {
        array_push(&rig->page_writes, slot);
        array_push(&rig->page_writes, index);
        array_push(&rig->page_writes, 1 + index + (index < cached_tokens ? 0 : slot * OWN_PAGES));
    }
    return admission;
}

/* No tokens make a decode row. */
static void add_rows(Rig *rig, int32_t slot, int32_t token_count, int32_t follower)
{
    array_push(&rig->slots, slot);
    array_push(&rig->token_counts, token_count);
    array_push(&rig->followers, follower);
    int32_t depths = token_count ? 1 : rig->rank.speculator.speculation.depth + 1;
    array_push(&rig->guess_depths, (slot + (int32_t)rig->step_number) % depths);
    for (int32_t i = 0; i < token_count; i++)
        array_push(&rig->tokens, (int32_t)(sampling_stream((uint64_t)slot, i) % VOCABULARY));
}

#define MOVE_FIELD(step, rig, name) \
    ((step)->name = (rig)->name.items, (step)->n_##name = (rig)->name.count, (rig)->name.count = 0)

/* NULL for a step that is not split. */
static Pb__StepHeader *make_header(Rig *rig)
{
    Pb__StepHeader *header = ARENA_NEW(&rig->arena, Pb__StepHeader);
    pb__step_header__init(header);
    int32_t rows = (int32_t)rig->tokens.count;
    for (size_t i = 0; i < rig->token_counts.count; i++) {
        int32_t depth = rig->guess_depths.items[i];
        rows += rig->token_counts.items[i] ? 0 : speculation_rows(&rig->rank.speculator.speculation, depth);
        header->has_long |= rig->token_counts.items[i] > 1 || depth > 0;
    }
    header->shard_rows = ARENA_ARRAY(&rig->arena, int32_t, HALF_COUNT);
    StepSize size = layout_size_step(&rig->layout, &rows, header->has_long, header->shard_rows);
    header->n_shard_rows = (size_t)size.size_count;
    header->is_captured = size.is_captured;
    return size.kind.is_split ? header : NULL;
}

static void launch(Rig *rig)
{
    Pb__Step step = PB__STEP__INIT;
    step.header = make_header(rig);
    step.number = rig->step_number++;
    MOVE_FIELD(&step, rig, admissions);
    MOVE_FIELD(&step, rig, page_writes);
    MOVE_FIELD(&step, rig, slots);
    MOVE_FIELD(&step, rig, token_counts);
    MOVE_FIELD(&step, rig, followers);
    MOVE_FIELD(&step, rig, tokens);
    MOVE_FIELD(&step, rig, guess_depths);
    Error error;
    assert_succeeds(runner_launch(rig->runner, &step, &error), &error);
}

static const Pb__StepResult *run_step(Rig *rig)
{
    launch(rig);
    Error error;
    assert_succeeds(runner_drain(rig->runner, &error), &error);
    return rig->results.items[rig->results.count - 1];
}

static void ask_for_everything(Pb__Admission *admission)
{
    static int32_t chosen_tokens[] = {3, 1000};
    admission->sampling->frequency_penalty = 0.5f;
    admission->scoring->outputs = admission->scoring->has_prompt_start = true;
    admission->scoring->prompt_start = admission->computed_tokens + 1;
    admission->scoring->top_count = 1 + admission->slot % 3;
    admission->scoring->chosen_tokens = chosen_tokens;
    admission->scoring->n_chosen_tokens = COUNT_OF(chosen_tokens);
    admission->scoring->hidden_states = PB__SCORING__HIDDEN_STATES__ALL;
}

/* A prompt that takes several passes of the head, a crowd that shares it, and decoding as the crowd thins. */
static void play_workload(Rig *rig)
{
    ask_for_everything(admit(rig, 0, 0, PROMPT_TOKENS));
    add_rows(rig, 0, PROMPT_TOKENS, FOLLOWER_DRAW);
    launch(rig);
    for (int32_t slot = 1; slot < SLOTS; slot++) {
        ask_for_everything(admit(rig, slot, SHARED_TOKENS, SHARED_TOKENS + 1 + slot % 3));
        add_rows(rig, slot, 1 + slot % 3, FOLLOWER_DRAW);
    }
    add_rows(rig, 0, 0, FOLLOWER_DRAW);
    launch(rig);
    for (int32_t running = SLOTS; running > 0; running--) {
        for (int32_t slot = 0; slot < running; slot++)
            add_rows(rig, slot, 0, FOLLOWER_DRAW);
        launch(rig);
    }
    run_step(rig);
}

static void assert_same_result(Rig *rig, const Pb__StepResult *a, const Pb__StepResult *b)
{
    size_t bytes = pb__step_result__get_packed_size(a);
    assert_int_equal(pb__step_result__get_packed_size(b), bytes);
    uint8_t *packed = arena_allocate(&rig->arena, 2, bytes);
    pb__step_result__pack(a, packed);
    pb__step_result__pack(b, packed + bytes);
    assert_memory_equal(packed, packed + bytes, bytes);
}

static void run_ahead_and_graphs_change_no_bit(void **state)
{
    QueueCounts counts = {0};
    Rig *direct = rig_create(*state, NULL, 0), *queued = rig_create(*state, &counts, 0);
    play_workload(direct);
    play_workload(queued);

    assert_int_equal(counts.most_fences_pending, STEPS_IN_FLIGHT_MAX);
    assert_int_equal(counts.replays, 2 + 16);
    assert_int_equal(counts.replays_with_prefix_groups, 16 - 7);
    assert_int_equal(queued->results.count, SLOTS + 3);
    for (size_t i = 0; i < queued->results.count; i++)
        assert_same_result(direct, direct->results.items[i], queued->results.items[i]);

    const Pb__SequenceResult *prompt = queued->results.items[0]->sequences[0];
    assert_int_equal(prompt->scores->first_position, 1);
    assert_int_equal(prompt->scores->n_logprobs, PROMPT_TOKENS);
    assert_int_equal(prompt->scores->n_chosen_logprobs, 2 * PROMPT_TOKENS);
    assert_int_equal(prompt->hidden_states->n_values, 32 * PROMPT_TOKENS);
    rig_destroy(direct);
    rig_destroy(queued);
}

static void splitting_steps_changes_no_bit(void **state)
{
    QueueCounts counts = {0};
    Rig *whole = rig_create(*state, NULL, 0), *split = rig_create(*state, &counts, 3);
    play_workload(whole);
    play_workload(split);

    assert_int_equal(counts.split_replays, 2 + 16 - 2);
    assert_int_equal(split->results.count, whole->results.count);
    for (size_t i = 0; i < split->results.count; i++)
        assert_same_result(whole, whole->results.items[i], split->results.items[i]);
    rig_destroy(whole);
    rig_destroy(split);
}

/* Only here is a step planned before the last one's guesses are settled: the CPU finishes each as it is launched. */
static void guessing_ahead_changes_no_bit(void **state)
{
    for (int32_t split_rows = 0; split_rows <= 3; split_rows += 3) {
        QueueCounts counts = {0};
        Rig *direct = rig_create_with(*state, NULL, 0, "STANDALONE");
        Rig *queued = rig_create_with(*state, &counts, split_rows, "STANDALONE");
        play_workload(direct);
        play_workload(queued);

        assert_int_equal(counts.most_fences_pending, STEPS_IN_FLIGHT_MAX);
        assert_true(counts.replays >= SLOTS);
        assert_true(counts.guessing_replays >= SLOTS && counts.accepting_replays >= SLOTS);
        int32_t tallies[4] = {0};
        for (size_t i = 0; i < queued->results.count; i++) {
            const Pb__StepResult *result = queued->results.items[i];
            assert_same_result(direct, direct->results.items[i], result);
            for (size_t guesser = 0; guesser < result->n_accepted_guesses; guesser++)
                tallies[result->accepted_guesses[guesser]]++;
        }
        assert_true(tallies[1] > 0 && tallies[2] > 0 && tallies[3] > 0);
        rig_destroy(direct);
        rig_destroy(queued);
    }
}

static void page_writes_that_go_ahead_all_arrive(void **state)
{
    QueueCounts counts = {0};
    Rig *rig = rig_create(*state, &counts, 0);
    play_workload(rig);
    const int32_t *table = rig->rank.buffers.batch.page_table;
    for (int32_t slot = 0; slot < SLOTS; slot++)
        for (int32_t index = 0; index < OWN_PAGES; index++)
            assert_int_equal(table[slot * OWN_PAGES + index],
                             1 + index + (index < SHARED_TOKENS ? 0 : slot * OWN_PAGES));
    rig_destroy(rig);
}

static void no_device_memory_is_given_after_start_up(void **state)
{
    Rig *rig = rig_create(*state, NULL, 0);
    Error error;
    assert_null(rig->rank.backend->allocate(rig->rank.backend, 4, &error));
    assert_non_null(strstr(error.message, "after start-up"));
    rig_destroy(rig);
}

static void set_biases(Pb__Admission *admission, int32_t *tokens, float *values, size_t count)
{
    admission->sampling->bias_tokens = tokens;
    admission->sampling->bias_values = values;
    admission->sampling->n_bias_tokens = admission->sampling->n_bias_values = count;
}

static void stop_tokens_wait_for_min_new_tokens(void **state)
{
    Rig *rig = rig_create(*state, NULL, 0);
    Pb__Admission *admission = admit(rig, 0, 0, 5);
    set_biases(admission, (int32_t[]){7, 9}, (float[]){200, 100}, 2);
    admission->sampling->stop_tokens = (int32_t[]){7, 7, VOCABULARY};
    admission->sampling->n_stop_tokens = 3;
    admission->sampling->min_new_tokens = 2;
    for (int32_t generated = 0; generated < 3; generated++) {
        add_rows(rig, 0, generated ? 0 : 5, FOLLOWER_DRAW);
        assert_int_equal(run_step(rig)->tokens[0], generated < 2 ? 9 : 7);
    }
    rig_destroy(rig);
}

/* Together these have more biases than one pass of the head holds. */
static void a_request_that_cannot_draw_fails_alone(void **state)
{
    Rig *rig = rig_create(*state, NULL, 0);
    int32_t tokens[VOCABULARY];
    float bans[VOCABULARY];
    for (int32_t token = 0; token < VOCABULARY; token++) {
        tokens[token] = token;
        bans[token] = -INFINITY;
    }
    for (int32_t slot = 0; slot < 8; slot++) {
        set_biases(admit(rig, slot, 0, 2), tokens, bans, slot == 2 ? VOCABULARY : VOCABULARY - 1);
        add_rows(rig, slot, 2, FOLLOWER_DRAW);
    }
    set_biases(rig->admissions.items[5], (int32_t[]){VOCABULARY}, bans, 1);

    const Pb__StepResult *result = run_step(rig);
    assert_int_equal(result->n_tokens, 8);
    for (int32_t slot = 0; slot < 8; slot++)
        assert_true(slot == 2 || slot == 5 || result->tokens[slot] == VOCABULARY - 1);
    assert_int_equal(result->n_sequences, 2);
    assert_int_equal(result->sequences[0]->sequence, 2);
    assert_non_null(strstr(result->sequences[0]->failure, "No token could be drawn"));
    assert_non_null(strstr(result->sequences[1]->failure, "outside the vocabulary"));

    /* The scheduler had sent the next step before it heard. */
    add_rows(rig, 2, 0, FOLLOWER_DRAW);
    add_rows(rig, 3, 0, FOLLOWER_DRAW);
    assert_int_equal(run_step(rig)->tokens[1], VOCABULARY - 1);
    rig_destroy(rig);
}

int main(void)
{
    log_start("test", LOG_LEVEL_ERROR);
    const struct CMUnitTest tests[] = {
        SCRATCH_TEST(run_ahead_and_graphs_change_no_bit),       SCRATCH_TEST(splitting_steps_changes_no_bit),
        SCRATCH_TEST(page_writes_that_go_ahead_all_arrive),     SCRATCH_TEST(stop_tokens_wait_for_min_new_tokens),
        SCRATCH_TEST(a_request_that_cannot_draw_fails_alone),   SCRATCH_TEST(guessing_ahead_changes_no_bit),
        SCRATCH_TEST(no_device_memory_is_given_after_start_up),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
