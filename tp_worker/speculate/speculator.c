#include "tp_worker/speculate/speculator.h"

#include <sched.h>

#include "common/arithmetic.h"
#include "tp_worker/dealer.h"

enum {
    GUESSES_FENCE = 2 * STEPS_IN_FLIGHT_MAX, /* the first after the runner's */
};

/* Setting up */

static size_t input_capacity(const Speculator *speculator)
{
    return sizeof(GuessInput) + speculator->limits.slots * (sizeof(Guesser) + sizeof(DraftSequence));
}

static size_t lay_out_device(Speculator *speculator, void *block)
{
    Dealer dealer = {block, 0};
    GuessTable *table = &speculator->table;
    const BatchLimits *limits = &speculator->limits;
    size_t slots = (size_t)limits->slots;
    table->input = deal(&dealer, input_capacity(speculator), 1);
    table->slot_guesser = deal(&dealer, slots, sizeof(int32_t));
    table->trees = deal(&dealer, slots, sizeof(GuessTree));
    table->nodes = deal(&dealer, slots * table->nodes_max, sizeof(GuessNode));
    table->drawn = deal(&dealer, slots * table->nodes_max, sizeof(LogitResult));
    table->candidates = deal(&dealer, slots * table->candidates_max, sizeof(Candidate));
    table->expanded = deal(&dealer, slots * table->branches, sizeof(int32_t));
    table->choices = deal(&dealer, (size_t)limits->logit_rows * table->branches, sizeof(TokenValue));
    table->row_source = deal(&dealer, limits->rows, sizeof(int32_t));
    table->row_state = deal(&dealer, limits->rows, sizeof(int32_t));
    return dealer.used_bytes;
}

static size_t lay_out_host(Speculator *speculator, void *block)
{
    Dealer dealer = {block, 0};
    size_t slots = (size_t)speculator->limits.slots;
    for (GuessStaging *staging = speculator->staging; staging < speculator->staging + STEPS_IN_FLIGHT_MAX; staging++) {
        staging->input = deal(&dealer, input_capacity(speculator), 1);
        staging->guessers = block ? (Guesser *)(staging->input + 1) : NULL;
        staging->page_writes = deal(&dealer, step_input_capacity(&speculator->limits), 1);
        staging->nodes = deal(&dealer, slots * speculator->table.nodes_max, sizeof(GuessNode));
    }
    return dealer.used_bytes;
}

bool speculator_start(Speculator *speculator, const DraftSource *source, ModelPlacement *placement, Error *error)
{
    const Speculation *speculation = &speculator->speculation;
    speculator->speculation = speculation_of(source->options);
    if (!speculator_is_on(speculator))
        return true;
    if (speculation->branches > 1 && source->target->indexer.chosen_tokens)
        return error_set(error, ERROR_UNSUPPORTED, "Sparse attention needs --speculative-eagle-topk 1.");
    speculator->limits = placement->limits;
    speculator->table = (GuessTable){.nodes_max = speculation->nodes,
                                     .branches = speculation->branches,
                                     .candidates_max = speculation_candidates(speculation, speculation->depth),
                                     .match_tokens_max = source->options->speculative_ngram_max_match_window_size,
                                     .reads_next_token = speculation->kind != SPECULATION_STANDALONE};
    speculator->device_bytes = lay_out_device(speculator, NULL);
    placement->guess_table = &speculator->table;
    return !speculation_has_model(speculation) ||
           drafter_start(&speculator->drafter, source, &speculator->table, placement, error);
}

void speculator_record(Speculator *speculator, Model *target, const ModelPlacement *placement)
{
    speculator->target = target;
    if (speculation_has_model(&speculator->speculation)) {
        drafter_record(&speculator->drafter, target, placement);
        speculator->round.drafter = &speculator->drafter;
    }
}

bool speculator_allocate(Speculator *speculator, Backend *backend, const StepBuffers *buffers, Error *error)
{
    if (!speculator_is_on(speculator))
        return true;
    speculator->backend = speculator->round.backend = backend;
    speculator->buffers = buffers;
    speculator->round.batch = &buffers->batch;
    speculator->round.table = &speculator->table;
    round_find_pools(&speculator->round, program_forward(speculator->target->program));
    void *device = backend->allocate(backend, speculator->device_bytes, error);
    void *host = device ? backend->allocate_staging(backend, lay_out_host(speculator, NULL), error) : NULL;
    if (!host)
        return false;
    lay_out_device(speculator, device);
    lay_out_host(speculator, host);
    return !speculation_has_model(&speculator->speculation) ||
           drafter_allocate(&speculator->drafter, backend, &buffers->batch, error);
}

bool speculator_capture(Speculator *speculator, const Layout *layout, Error *error)
{
    return !speculator_is_on(speculator) ||
           round_capture(&speculator->round, layout, speculator->speculation.depth, error);
}

size_t speculator_working_bytes(const Speculator *speculator)
{
    return speculator->device_bytes + speculator->drafter.activation_bytes + speculator->drafter.buffer_bytes;
}

void speculator_release(Speculator *speculator)
{
    round_release(&speculator->round);
    drafter_release(&speculator->drafter);
}

/* A step */

static DraftSequence describe_for_draft(const PlannedSequence *sequence, int32_t first_row)
{
    bool guesses = sequence->guess_depth > 0;
    return (DraftSequence){
        .slot = sequence->slot->index,
        .guesser = guesses ? sequence->guesser : -1,
        .first_row = first_row,
        .row_count = guesses ? sequence->guess_depth + 1 : sequence->row_count,
        /* Where none is given, one entry of the draft's KV is off, which can cost a guess and nothing more. */
        .follower = sequence->follower == FOLLOWER_DRAW ? FROM_SLOT : MAX(sequence->follower, 0),
        .first_target_row = sequence->first_row,
        .leading_rows = sequence->leading_rows > 0 ? sequence->leading_rows : sequence->row_count,
        .first_trailing_row = sequence->first_trailing_row,
    };
}

/* They follow the guessers. */
static void plan_draft_rows(const StepPlan *plan, GuessStaging *staging)
{
    GuessInput *input = staging->input;
    DraftSequence *staged = (DraftSequence *)(staging->guessers + input->guessers);
    BatchCounts counts = {.sequences = plan->counts.sequences, .short_sequences = plan->counts.short_sequences};
    for (int32_t i = 0; i < counts.sequences; i++) {
        staged[i] = describe_for_draft(plan->order[i], counts.rows);
        counts.rows += staged[i].row_count;
    }
    input->draft_counts = counts;
}

void speculator_plan(Speculator *speculator, StepPlan *plan, uint64_t step_number)
{
    if (!speculator_is_on(speculator))
        return;
    GuessStaging *staging = &speculator->staging[step_number % STEPS_IN_FLIGHT_MAX];
    speculator->launching = staging;
    int32_t next_place[GUESS_NODES_MAX] = {0};
    for (int32_t i = 0; i < plan->counts.sequences; i++)
        for (int32_t depth = 0; depth < plan->sequences[i].guess_depth; depth++)
            next_place[depth]++;
    *staging->input = (GuessInput){.guessers = next_place[0]};
    staging->has_grammar = false;

    for (PlannedSequence *sequence = plan->sequences; sequence < plan->sequences + plan->counts.sequences; sequence++) {
        if (sequence->guess_depth == 0)
            continue;
        const Sampler *sampler = &sequence->slot->sampler;
        sequence->guesser = next_place[sequence->guess_depth]++;
        size_t first_node = (size_t)sequence->guesser * speculator->table.nodes_max;
        sequence->guesses = staging->nodes + first_node;
        sequence->drawn = speculator->table.drawn + first_node;
        staging->guessers[sequence->guesser] =
            (Guesser){sequence->slot->index, sequence->guess_depth, sequence->row_count, sampler->rule.temperature,
                      sampler->rule.seed};
        staging->has_grammar |= sampler->matcher != NULL;
    }
    if (speculation_has_model(&speculator->speculation))
        plan_draft_rows(plan, staging);
}

/* The draft writes KV to this step's new pages before the forward pass would have entered them. */
static bool send_page_writes(const Speculator *speculator, const StepPlan *plan, StepInput *staged, Error *error)
{
    Backend *backend = speculator->backend;
    PageWrite *writes = (PageWrite *)(staged + 1);
    *staged = (StepInput){0};
    for (const PlannedSequence *sequence = plan->sequences; sequence < plan->sequences + plan->counts.sequences;
         sequence++)
        if (sequence->guess_depth > 0)
            staged->page_writes += slot_take_page_writes(sequence->slot, writes + staged->page_writes,
                                                         speculator->limits.rows - staged->page_writes);
    OpList begin_step = {program_forward(speculator->target->program).items, 1};
    Launch launch = {.batch = &speculator->buffers->batch, .shape = {1, .has_short = true}};
    return staged->page_writes == 0 || (backend->upload(backend, speculator->buffers->input, staged,
                                                        sizeof *staged + staged->page_writes * sizeof *writes, error) &&
                                        backend->run(backend, begin_step, &launch, error));
}

static bool make_guesses(const Speculator *speculator, const StepPlan *plan, Error *error)
{
    Backend *backend = speculator->backend;
    const GuessTable *table = &speculator->table;
    const GuessStaging *staging = speculator->launching;
    int32_t count = staging->input->guessers;
    return (!speculation_has_model(&speculator->speculation) ||
            send_page_writes(speculator, plan, staging->page_writes, error)) &&
           round_guess(&speculator->round, staging->guessers, count, error) &&
           backend->download(backend, staging->nodes, table->nodes, sizeof(GuessNode) * count * table->nodes_max,
                             error) &&
           (!staging->has_grammar || backend->place_fence(backend, GUESSES_FENCE, error));
}

static bool has_work(const Speculator *speculator)
{
    if (!speculator_is_on(speculator))
        return false;
    const GuessInput *input = speculator->launching->input;
    return input->guessers > 0 || input->draft_counts.rows > 0;
}

bool speculator_guess(Speculator *speculator, const StepPlan *plan, Error *error)
{
    if (!has_work(speculator))
        return true;
    const GuessInput *input = speculator->launching->input;
    size_t bytes =
        sizeof *input + input->guessers * sizeof(Guesser) + input->draft_counts.sequences * sizeof(DraftSequence);
    return speculator->backend->upload(speculator->backend, (void *)speculator->table.input, input, bytes, error) &&
           (input->guessers == 0 || make_guesses(speculator, plan, error));
}

bool speculator_await_guesses(Speculator *speculator, Error *error)
{
    FenceStatus status;
    while ((status = speculator->backend->poll_fence(speculator->backend, GUESSES_FENCE, error)) == FENCE_PENDING)
        sched_yield();
    return status == FENCE_PASSED;
}

bool speculator_finish(Speculator *speculator, const StepPlan *plan, Error *error)
{
    if (!has_work(speculator))
        return true;
    const GuessInput *input = speculator->launching->input;
    Shape shape = step_plan_shape(plan, &speculator->limits);
    shape.rows = input->draft_counts.rows;
    shape.has_prefix_groups = false;
    return round_settle(&speculator->round, input->guessers, shape, error);
}
