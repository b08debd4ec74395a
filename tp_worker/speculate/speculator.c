#include "tp_worker/speculate/speculator.h"

#include <sched.h>

#include "common/arithmetic.h"
#include "tp_worker/dealer.h"

enum {
    GUESSES_FENCE = 2 * STEPS_IN_FLIGHT_MAX, /* the first after the runner's */
};

/* Setting up */

static size_t lay_out_device(Speculator *speculator, void *block)
{
    Dealer dealer = {block, 0};
    GuessTable *table = &speculator->table;
    const BatchLimits *limits = &speculator->limits;
    size_t slots = (size_t)limits->slots;
    table->guessers = deal(&dealer, slots, sizeof(Guesser));
    table->draft_sequences = deal(&dealer, slots, sizeof(DraftSequence));
    table->slot_guesser = deal(&dealer, slots, sizeof(int32_t));
    table->trees = deal(&dealer, slots, sizeof(GuessTree));
    table->nodes = deal(&dealer, slots * table->nodes_max, sizeof(GuessNode));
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
        staging->guessers = deal(&dealer, slots, sizeof(Guesser));
        staging->draft_sequences = deal(&dealer, slots, sizeof(DraftSequence));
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
    if (speculation_has_model(&speculator->speculation))
        drafter_record(&speculator->drafter, target, placement);
}

bool speculator_allocate(Speculator *speculator, Backend *backend, const StepBuffers *buffers, Error *error)
{
    if (!speculator_is_on(speculator))
        return true;
    speculator->backend = backend;
    speculator->buffers = buffers;
    void *device = backend->allocate(backend, speculator->device_bytes, error);
    void *host = device ? backend->allocate_staging(backend, lay_out_host(speculator, NULL), error) : NULL;
    if (!host)
        return false;
    lay_out_device(speculator, device);
    lay_out_host(speculator, host);
    return !speculation_has_model(&speculator->speculation) ||
           drafter_allocate(&speculator->drafter, backend, &buffers->batch, error);
}

size_t speculator_working_bytes(const Speculator *speculator)
{
    return speculator->device_bytes + speculator->drafter.activation_bytes + speculator->drafter.buffer_bytes;
}

void speculator_release(Speculator *speculator)
{
    drafter_release(&speculator->drafter);
}

/* A step */

static bool has_guessers(const Speculator *speculator)
{
    return speculator_is_on(speculator) && speculator->launching->guesser_count > 0;
}

static bool run_stage(const Speculator *speculator, GuessOp stage, int32_t items, const LogitPass *pass, Error *error)
{
    stage.table = &speculator->table;
    Launch launch = {&speculator->buffers->batch, {.rows = items}, .logits = pass};
    return speculator->backend->run(speculator->backend, (OpList){&(Op){OP_GUESS, "guess", .guess = stage}, 1}, &launch,
                                    error);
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
    staging->guesser_count = next_place[0];
    staging->has_grammar = false;

    for (PlannedSequence *sequence = plan->sequences; sequence < plan->sequences + plan->counts.sequences; sequence++) {
        if (sequence->guess_depth == 0)
            continue;
        const Sampler *sampler = &sequence->slot->sampler;
        sequence->guesser = next_place[sequence->guess_depth]++;
        sequence->guesses = staging->nodes + (size_t)sequence->guesser * speculator->table.nodes_max;
        staging->guessers[sequence->guesser] =
            (Guesser){sequence->slot->index, sequence->guess_depth, sequence->row_count, sampler->rule.temperature,
                      sampler->rule.seed};
        staging->has_grammar |= sampler->matcher != NULL;
    }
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

static bool make_guesses(Speculator *speculator, const StepPlan *plan, const GuessStaging *staging, Error *error)
{
    if (!speculation_has_model(&speculator->speculation))
        return run_stage(speculator, (GuessOp){.stage = GUESS_LOOK_UP}, staging->guesser_count, NULL, error);
    return send_page_writes(speculator, plan, staging->page_writes, error) &&
           drafter_guess(&speculator->drafter, staging->guessers, staging->guesser_count, error);
}

bool speculator_guess(Speculator *speculator, const StepPlan *plan, Error *error)
{
    if (!has_guessers(speculator))
        return true;
    Backend *backend = speculator->backend;
    const GuessTable *table = &speculator->table;
    const GuessStaging *staging = speculator->launching;
    size_t count = (size_t)staging->guesser_count;
    return backend->upload(backend, (void *)table->guessers, staging->guessers, count * sizeof(Guesser), error) &&
           make_guesses(speculator, plan, staging, error) &&
           backend->download(backend, staging->nodes, table->nodes, count * table->nodes_max * sizeof(GuessNode),
                             error) &&
           (!staging->has_grammar || backend->place_fence(backend, GUESSES_FENCE, error));
}

bool speculator_await_guesses(Speculator *speculator, Error *error)
{
    FenceStatus status;
    while ((status = speculator->backend->poll_fence(speculator->backend, GUESSES_FENCE, error)) == FENCE_PENDING)
        sched_yield();
    return status == FENCE_PASSED;
}

bool speculator_accept(Speculator *speculator, const LogitPass *pass, Error *error)
{
    return !has_guessers(speculator) ||
           run_stage(speculator, (GuessOp){.stage = GUESS_ACCEPT}, pass->row_count, pass, error);
}

static bool close_gaps(const Speculator *speculator, int32_t guesser_count, Error *error)
{
    OpList ops = program_forward(speculator->target->program);
    for (const Op *op = ops.items; op < ops.items + ops.count; op++) {
        GuessOp move = {.stage = GUESS_MOVE_KV};
        if (op->kind == OP_ATTENTION) {
            move.tensor = op->attention.kv;
            move.columns = op->attention.spec.head_width;
        } else if (op->kind == OP_LATENT_ATTENTION) {
            move.tensor = op->latent_attention.kv;
            move.columns = latent_entry_width(&op->latent_attention.spec);
        }
        if (move.tensor && !run_stage(speculator, move, guesser_count, NULL, error))
            return false;
    }
    return true;
}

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

static bool catch_draft_up(Speculator *speculator, const StepPlan *plan, DraftSequence *staged, Error *error)
{
    BatchCounts counts = {.sequences = plan->counts.sequences, .short_sequences = plan->counts.short_sequences};
    for (int32_t i = 0; i < counts.sequences; i++) {
        staged[i] = describe_for_draft(plan->order[i], counts.rows);
        counts.rows += staged[i].row_count;
    }
    return counts.rows == 0 ||
           (speculator->backend->upload(speculator->backend, (void *)speculator->table.draft_sequences, staged,
                                        counts.sequences * sizeof *staged, error) &&
            drafter_catch_up(&speculator->drafter, counts, step_plan_shape(plan, &speculator->limits), error));
}

bool speculator_finish(Speculator *speculator, const StepPlan *plan, Error *error)
{
    if (!speculator_is_on(speculator))
        return true;
    const GuessStaging *staging = speculator->launching;
    bool has_gaps = speculator->table.branches > 1 && staging->guesser_count > 0;
    return (!has_gaps || close_gaps(speculator, staging->guesser_count, error)) &&
           (!speculation_has_model(&speculator->speculation) ||
            catch_draft_up(speculator, plan, staging->draft_sequences, error));
}
