#include "tp_worker/step/readout.h"

#include <stdalign.h>

#include "common/arithmetic.h"
#include "kernels/guess_path.h"
#include "tp_worker/digest.h"

typedef struct {
    Slot *slot;
    int32_t sequence; /* in the Step */
    int32_t row;
    int32_t position;
    int32_t token; /* that follows it, or TOKEN_DRAW */
    bool is_scored;
    bool keeps_hidden_state;

    /* A tree of guesses has a row for each node, in one pass. Any other row is the root of a tree of one node. */
    const GuessNode *guesses;
    LogitResult *echo;
    int32_t node;
    int32_t node_count;
    int32_t guess_depth;
    uint32_t earlier_wrong_guesses; /* the slot's, when its position was worked out */
} WantedRow;

struct Readout {
    Arena *arena;
    const StepBuffers *buffers;
    const Staging *staging;
    const Tensor *hidden_states;

    WantedRow *rows;
    int32_t row_count;
    int32_t packed_rows;
    int32_t gathered_rows;

    int32_t *tokens;
    int32_t token_count;
    int32_t *accepted_guesses;
    int32_t tree_count;
    Pb__SequenceResult **reports; /* for each sequence; NULL while it has only a token to report */
    int32_t sequence_count;
};

/* Any one row's biases fit. A pass ends early rather than outgrow this. */
static int32_t bias_capacity(const BatchLimits *limits)
{
    return MAX(64 * limits->logit_rows, LOGIT_BIASES_MAX + STOP_TOKENS_MAX);
}

size_t head_input_capacity(const BatchLimits *limits)
{
    return alignof(LogitRow) + limits->logit_rows * (sizeof(LogitRow) + CHOSEN_LOGPROBS_MAX * sizeof(int32_t)) +
           bias_capacity(limits) * sizeof(TokenValue);
}

size_t head_output_capacity(const BatchLimits *limits)
{
    return limits->logit_rows * (sizeof(LogitResult) + (TOP_LOGPROBS_MAX + CHOSEN_LOGPROBS_MAX) * sizeof(TokenValue));
}

/* Choosing the rows */

static Pb__SequenceResult *report_of(Readout *readout, int32_t sequence)
{
    if (!readout->reports[sequence]) {
        Pb__SequenceResult *report = ARENA_NEW(readout->arena, Pb__SequenceResult);
        pb__sequence_result__init(report);
        report->sequence = sequence;
        readout->reports[sequence] = report;
    }
    return readout->reports[sequence];
}

static bool wants_all_rows(const PlannedSequence *sequence)
{
    const Sampler *sampler = &sequence->slot->sampler;
    return sequence->guesses || sampler->first_scored_position != INT32_MAX ||
           sampler->hidden_states == PB__SCORING__HIDDEN_STATES__ALL;
}

static void consider_row(Readout *readout, const PlannedSequence *sequence, int32_t index, int32_t offset)
{
    const Sampler *sampler = &sequence->slot->sampler;
    int32_t position = sequence->first_position + offset;
    int32_t next =
        sequence->tokens && offset + 1 < sequence->row_count ? sequence->tokens[offset + 1] : sequence->follower;
    bool draws = next == FOLLOWER_DRAW;
    /* Outputs that are being recomputed are scored only to keep a run of positions that began in the prompt whole. */
    bool scores_known = next >= 0 && position + 1 >= sampler->first_scored_position &&
                        (position + 1 < sampler->rule.prompt_tokens || sampler->scores_outputs);
    WantedRow row = {.slot = sequence->slot,
                     .sequence = index,
                     .row = planned_sequence_row(sequence, offset),
                     .position = position,
                     .token = draws ? TOKEN_DRAW : MAX(next, 0),
                     .is_scored = draws ? sampler->scores_outputs : scores_known,
                     .keeps_hidden_state = sampler->hidden_states == PB__SCORING__HIDDEN_STATES__ALL ||
                                           (draws && sampler->hidden_states == PB__SCORING__HIDDEN_STATES__LAST) ||
                                           (position + 1 == sampler->rule.prompt_tokens &&
                                            sampler->hidden_states == PB__SCORING__HIDDEN_STATES__POOLED),
                     .guesses = sequence->guesses,
                     .echo = sequence->guesses ? sequence->drawn + offset : NULL,
                     .node = sequence->guesses ? offset : 0,
                     .node_count = sequence->guesses ? sequence->row_count : 1,
                     .guess_depth = sequence->guess_depth,
                     .earlier_wrong_guesses = sequence->slot->wrong_guesses};
    if (draws || row.is_scored || row.keeps_hidden_state)
        readout->rows[readout->row_count++] = row;
}

static Pb__Scores *reserve_scores(Arena *arena, const WantedRow *first, size_t count)
{
    const LogitRow *rule = &first->slot->sampler.rule;
    Pb__Scores *scores = ARENA_NEW(arena, Pb__Scores);
    pb__scores__init(scores);
    scores->first_position = first->position + 1;
    scores->logprobs = ARENA_ARRAY(arena, float, count);
    scores->top_tokens = ARENA_ARRAY(arena, int32_t, count * rule->top_count);
    scores->top_logprobs = ARENA_ARRAY(arena, float, count * rule->top_count);
    scores->chosen_logprobs = ARENA_ARRAY(arena, float, count * rule->chosen_count);
    return scores;
}

static Pb__HiddenStates *reserve_hidden_states(Readout *readout, const WantedRow *first, size_t count)
{
    Pb__HiddenStates *states = ARENA_NEW(readout->arena, Pb__HiddenStates);
    pb__hidden_states__init(states);
    states->first_position = first->position;
    states->values = ARENA_ARRAY(readout->arena, float, count * readout->hidden_states->columns);
    return states;
}

/* Makes room for what the rows from `first_row` on will report. They are all of one sequence. */
static void reserve_report(Readout *readout, int32_t first_row)
{
    for (int32_t i = first_row; i < readout->row_count; i++) {
        const WantedRow *row = &readout->rows[i];
        if (!row->is_scored && !row->keeps_hidden_state)
            continue;
        Pb__SequenceResult *report = report_of(readout, row->sequence);
        size_t most = (size_t)(readout->row_count - i);
        if (row->is_scored && !report->scores)
            report->scores = reserve_scores(readout->arena, row, most);
        if (row->keeps_hidden_state && !report->hidden_states)
            report->hidden_states = reserve_hidden_states(readout, row, most);
    }
}

static void report_failure(Readout *readout, int32_t sequence, const char *failure)
{
    report_of(readout, sequence)->failure = arena_format(readout->arena, "%s", failure);
}

Readout *readout_create(const StepPlan *plan, const StepBuffers *buffers, const Staging *staging,
                        const Tensor *hidden_states, Arena *arena)
{
    int32_t count = plan->counts.sequences, most_rows = 0;
    for (const PlannedSequence *sequence = plan->sequences; sequence < plan->sequences + count; sequence++)
        most_rows += wants_all_rows(sequence) ? sequence->row_count : 1;
    Readout *readout = ARENA_NEW(arena, Readout);
    *readout = (Readout){.arena = arena,
                         .buffers = buffers,
                         .staging = staging,
                         .hidden_states = hidden_states,
                         .rows = ARENA_ARRAY(arena, WantedRow, most_rows),
                         .tokens = ARENA_ARRAY(arena, int32_t, most_rows),
                         .accepted_guesses = ARENA_ARRAY(arena, int32_t, count),
                         .reports = ARENA_ARRAY(arena, Pb__SequenceResult *, count),
                         .sequence_count = count};

    for (int32_t i = 0; i < count; i++) {
        const PlannedSequence *sequence = &plan->sequences[i];
        const Sampler *sampler = &sequence->slot->sampler;
        int32_t first_row = readout->row_count;
        for (int32_t offset = wants_all_rows(sequence) ? 0 : sequence->row_count - 1; offset < sequence->row_count;
             offset++)
            consider_row(readout, sequence, i, offset);
        reserve_report(readout, first_row);
        if (sampler->failure)
            report_failure(readout, i, sampler->failure);
    }
    return readout;
}

/* Packing a pass */

bool readout_has_rows(const Readout *readout)
{
    return readout->packed_rows < readout->row_count;
}

typedef struct {
    int32_t rows;
    int32_t biases;
    int32_t chosen_tokens;
    int32_t scores;
} PassCounts;

/* The other nodes of a tree share its root's. */
static Biases biases_of(const WantedRow *row)
{
    return row->token == TOKEN_DRAW && row->node == 0 ? sampler_biases(&row->slot->sampler, row->position)
                                                      : (Biases){0};
}

static PassCounts measure_pass(const Readout *readout)
{
    const BatchLimits *limits = &readout->buffers->batch.limits;
    int32_t most_rows = MIN(readout->row_count - readout->packed_rows, limits->logit_rows);
    PassCounts counts = {0};
    for (; counts.rows < most_rows; counts.rows++) {
        const WantedRow *row = &readout->rows[readout->packed_rows + counts.rows];
        int32_t biases = counts.biases + biases_of(row).count;
        if (biases > bias_capacity(limits) || counts.rows + row->node_count - row->node > most_rows)
            break;
        counts.biases = biases;
    }
    return counts;
}

/* Where a pass is being written, and how far it has come. */
typedef struct {
    HeadPass pass;
    LogitRow *rows;
    TokenValue *biases;
    int32_t *chosen_tokens;
    PassCounts used;
    bool is_random;
} Packer;

static void pack_mask(HeadPass *pass, LogitRow *out, const WantedRow *row, const StepBuffers *buffers)
{
    out->mask = pass->mask_count++;
    if (row->node > 0)
        return;
    Matcher *matcher = row->slot->sampler.matcher;
    uint32_t *mask = buffers->staged_masks + (size_t)out->mask * buffers->mask_words;
    pass->matchers[pass->matcher_count] = matcher;
    pass->masks[pass->matcher_count++] = mask;
    if (row->guesses)
        pass->trees[pass->tree_count++] = (GuessMasks){matcher, row->guesses, row->node_count, mask};
}

static void pack_draw(Packer *packer, LogitRow *out, const WantedRow *row, const StepBuffers *buffers)
{
    HeadPass *pass = &packer->pass;
    Biases biases = biases_of(row);
    out->first_bias = row->node > 0 ? out[-1].first_bias : packer->used.biases;
    out->bias_count = row->node > 0 ? out[-1].bias_count : biases.count;
    for (int32_t i = 0; i < biases.count; i++)
        packer->biases[packer->used.biases++] = biases.items[i];

    if (row->slot->sampler.matcher)
        pack_mask(pass, out, row, buffers);
    pass->logits.adjusts |= out->bias_count > 0 || out->mask >= 0 || out->frequency_penalty != 0 ||
                            out->presence_penalty != 0 || out->repetition_penalty != 1;
    pass->logits.truncates |= out->top_k > 0 || out->top_p < 1 || out->min_p > 0;
    packer->is_random |= out->temperature > 0;
}

static void pack_scoring(Packer *packer, LogitRow *out, const Sampler *sampler)
{
    out->scored = true;
    out->top_count = sampler->rule.top_count;
    out->chosen_count = sampler->rule.chosen_count;
    out->first_chosen = packer->used.chosen_tokens;
    out->first_score = packer->used.scores;
    for (int32_t i = 0; i < out->chosen_count; i++)
        packer->chosen_tokens[packer->used.chosen_tokens++] = sampler->chosen_tokens.items[i];
    packer->used.scores += out->top_count + out->chosen_count;
    packer->pass.logits.scores_rows = true;
}

/* A known token is scored by the model's own distribution, which the request's sampling does not touch. */
static void pack_row(Packer *packer, const WantedRow *row, const StepBuffers *buffers)
{
    static const LogitRow UNTOUCHED = {.top_p = 1, .repetition_penalty = 1, .mask = -1};
    LogitRow *out = &packer->rows[packer->used.rows++];
    *out = row->token == TOKEN_DRAW ? row->slot->sampler.rule : UNTOUCHED;
    out->row = row->row;
    out->slot = row->slot->index;
    out->token = row->token;
    out->echo = row->echo;
    out->top_count = out->chosen_count = 0;
    if (row->token == TOKEN_DRAW)
        pack_draw(packer, out, row, buffers);
    if (row->is_scored)
        pack_scoring(packer, out, &row->slot->sampler);
    packer->pass.wants_hidden_states |= row->keeps_hidden_state;
}

HeadPass readout_pack(Readout *readout, size_t offset)
{
    CHECK(readout->gathered_rows == readout->packed_rows);
    const StepBuffers *buffers = readout->buffers;
    PassCounts counts = measure_pass(readout);
    size_t rows_at = ROUND_UP(offset, alignof(LogitRow));
    size_t biases_at = rows_at + counts.rows * sizeof(LogitRow);
    size_t chosen_at = biases_at + counts.biases * sizeof(TokenValue);
    size_t scores_at = counts.rows * sizeof(LogitResult);

    Packer packer = {.pass.logits = {.row_count = counts.rows,
                                     .rows = (const LogitRow *)(buffers->input + rows_at),
                                     .biases = (const TokenValue *)(buffers->input + biases_at),
                                     .masks = buffers->masks,
                                     .chosen_tokens = (const int32_t *)(buffers->input + chosen_at),
                                     .results = (LogitResult *)buffers->output,
                                     .scores = (TokenValue *)(buffers->output + scores_at)},
                     .pass.matchers = ARENA_ARRAY(readout->arena, Matcher *, counts.rows),
                     .pass.masks = ARENA_ARRAY(readout->arena, uint32_t *, counts.rows),
                     .pass.trees = ARENA_ARRAY(readout->arena, GuessMasks, counts.rows),
                     .rows = (LogitRow *)(readout->staging->input + rows_at),
                     .biases = (TokenValue *)(readout->staging->input + biases_at),
                     .chosen_tokens = (int32_t *)(readout->staging->input + chosen_at)};
    for (int32_t i = 0; i < counts.rows; i++)
        pack_row(&packer, &readout->rows[readout->packed_rows++], buffers);
    LogitPass *logits = &packer.pass.logits;
    logits->is_greedy = !packer.is_random && !logits->adjusts && !logits->scores_rows;
    packer.pass.input_end = chosen_at + packer.used.chosen_tokens * sizeof(int32_t);
    packer.pass.output_bytes = scores_at + packer.used.scores * sizeof(TokenValue);
    return packer.pass;
}

/* Gathering the results */

static void gather_token(Readout *readout, const WantedRow *row, int32_t token)
{
    Sampler *sampler = &row->slot->sampler;
    readout->tokens[readout->token_count++] = MAX(token, 0);
    if (sampler_accept(sampler, token)) {
        Pb__SequenceResult *report = report_of(readout, row->sequence);
        report->has_grammar_ended = report->grammar_ended = true;
    }
    if (sampler->failure)
        report_failure(readout, row->sequence, sampler->failure);
}

static void gather_scores(Pb__Scores *scores, const LogitRow *rule, float logprob, const TokenValue *values)
{
    scores->logprobs[scores->n_logprobs++] = logprob;
    for (int32_t i = 0; i < rule->top_count; i++, values++) {
        scores->top_tokens[scores->n_top_tokens++] = values->token;
        scores->top_logprobs[scores->n_top_logprobs++] = values->value;
    }
    for (int32_t i = 0; i < rule->chosen_count; i++, values++)
        scores->chosen_logprobs[scores->n_chosen_logprobs++] = values->value;
}

static void gather_hidden_state(const Readout *readout, Pb__HiddenStates *states, int32_t row_in_pass)
{
    const Tensor *tensor = readout->hidden_states;
    const char *values = readout->staging->hidden_states + row_in_pass * tensor_row_bytes(tensor);
    dtype_convert(states->values + states->n_values, DTYPE_F32, values, tensor->dtype, (size_t)tensor->columns);
    states->n_values += (size_t)tensor->columns;
}

/* Returns the nodes that count, as the device found them, and corrects what was assumed while that was unknown. */
static uint64_t settle_root(Readout *readout, const WantedRow *root, const LogitResult *results)
{
    Slot *slot = root->slot;
    Pb__SequenceResult *report = readout->reports[root->sequence];
    int32_t excess = (int32_t)(slot->wrong_guesses - root->earlier_wrong_guesses);
    if (root->is_scored)
        report->scores->first_position -= excess;
    if (root->keeps_hidden_state)
        report->hidden_states->first_position -= excess;

    uint64_t path = path_accepted(root->guesses, results, root->node_count);
    int32_t wrong = 1 + root->guess_depth - path_length(path);
    slot->length -= wrong;
    slot->wrong_guesses += (uint32_t)wrong;
    if (root->guesses)
        readout->accepted_guesses[readout->tree_count++] = path_length(path) - 1;
    return path;
}

void readout_gather(Readout *readout)
{
    int32_t count = readout->packed_rows - readout->gathered_rows;
    const LogitResult *results = (const LogitResult *)readout->staging->output;
    const TokenValue *values = (const TokenValue *)(results + count);
    uint64_t path = 0;
    for (int32_t i = 0; i < count; i++) {
        const WantedRow *row = &readout->rows[readout->gathered_rows++];
        const LogitRow *rule = &row->slot->sampler.rule;
        const TokenValue *own_values = values;
        values += row->is_scored ? rule->top_count + rule->chosen_count : 0;
        if (row->node == 0)
            path = settle_root(readout, row, results + i);
        if (!(path & path_bit(row->node)))
            continue;
        if (row->token == TOKEN_DRAW)
            gather_token(readout, row, results[i].token);
        if (row->is_scored)
            gather_scores(readout->reports[row->sequence]->scores, rule, results[i].logprob, own_values);
        if (row->keeps_hidden_state)
            gather_hidden_state(readout, readout->reports[row->sequence]->hidden_states, i);
    }
}

Pb__StepResult readout_result(Readout *readout)
{
    CHECK(readout->gathered_rows == readout->row_count);
    Pb__StepResult result = PB__STEP_RESULT__INIT;
    result.tokens = readout->tokens;
    result.n_tokens = (size_t)readout->token_count;
    for (size_t i = 0; i < result.n_tokens; i++)
        result.checksum = digest_add(result.checksum, result.tokens[i]);
    result.accepted_guesses = readout->accepted_guesses;
    result.n_accepted_guesses = (size_t)readout->tree_count;
    result.sequences = readout->reports;
    for (int32_t i = 0; i < readout->sequence_count; i++)
        if (readout->reports[i])
            result.sequences[result.n_sequences++] = readout->reports[i];
    return result;
}
