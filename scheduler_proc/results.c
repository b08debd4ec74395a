#include "scheduler_proc/results.h"

#include <inttypes.h>

#include "proto/message.h"
#include "scheduler_proc/admission.h"
#include "scheduler_proc/guesses.h"
#include "scheduler_proc/planner.h"
#include "scheduler_proc/remote/supply.h"

/* Walks a step's sequences beside its result, which has entries for only some of them. */
typedef struct {
    const Step *step;
    const Pb__StepResult *result;
    size_t sequences_read;
    size_t tokens_read;
    size_t extras_read;

    const StepSequence *sequence;
    int32_t *tokens;
    size_t token_count;
    Pb__SequenceResult *extra; /* or NULL */
} Cursor;

static bool cursor_next(Cursor *at)
{
    const Pb__StepResult *result = at->result;
    if (at->sequences_read == at->step->sequences.count)
        return false;
    int32_t index = (int32_t)at->sequences_read++;
    bool has_extra = at->extras_read < result->n_sequences && result->sequences[at->extras_read]->sequence == index;
    at->sequence = &at->step->sequences.items[index];
    at->token_count =
        at->sequence->guess_depth ? (size_t)(at->sequence->end - at->sequence->start) : at->sequence->draws;
    at->tokens = at->token_count ? &result->tokens[at->tokens_read] : NULL;
    at->tokens_read += at->token_count;
    at->extra = has_extra ? result->sequences[at->extras_read++] : NULL;
    return true;
}

/* Checking */

static bool scores_fit(const Pb__Scores *scores, const StepSequence *sequence)
{
    size_t count = scores->n_logprobs;
    return count > 0 && scores->first_position > sequence->start && scores->first_position <= sequence->end &&
           count <= (size_t)(sequence->end - scores->first_position) + 1 &&
           scores->n_top_tokens == scores->n_top_logprobs && scores->n_top_tokens % count == 0 &&
           scores->n_chosen_logprobs % count == 0;
}

/* They run to the sequence's last row. */
static bool hidden_states_fit(const Pb__HiddenStates *states, const StepSequence *sequence)
{
    return states->first_position >= sequence->start && states->first_position < sequence->end &&
           states->n_values % (size_t)(sequence->end - states->first_position) == 0;
}

static bool check_sequence(const Shard *shard, const Cursor *at, Error *error)
{
    const Pb__SequenceResult *extra = at->extra;
    if (extra && extra->failure)
        return true;
    for (size_t i = 0; i < at->token_count; i++)
        if (at->tokens[i] < 0 || at->tokens[i] >= shard->scheduler->vocabulary_size)
            return error_set(error, ERROR_SYSTEM, "Token %d is outside the vocabulary.", at->tokens[i]);
    if (extra && extra->scores && !scores_fit(extra->scores, at->sequence))
        return error_set(error, ERROR_SYSTEM, "The scores of sequence %d do not fit its rows.", extra->sequence);
    if (extra && extra->hidden_states && !hidden_states_fit(extra->hidden_states, at->sequence))
        return error_set(error, ERROR_SYSTEM, "The hidden states of sequence %d do not fit its rows.", extra->sequence);
    return true;
}

static bool check_result(const Shard *shard, const Step *step, const Pb__StepResult *result, Error *error)
{
    if (result->n_tokens != (size_t)step->draw_count)
        return error_set(error, ERROR_SYSTEM, "It has %zu tokens, not %d.", result->n_tokens, step->draw_count);
    Cursor at = {.step = step, .result = result};
    while (cursor_next(&at))
        if (!check_sequence(shard, &at, error))
            return false;
    if (at.extras_read != result->n_sequences)
        return error_set(error, ERROR_SYSTEM, "Its sequences are out of order, or not the step's.");
    return true;
}

/* Reporting. Rows that are computed again after a preemption may yield what has been sent; that part is cut off. */

#define DROP_LEADING(message, field, dropped, total)                        \
    do {                                                                    \
        size_t dropped_values = (message)->n_##field / (total) * (dropped); \
        if (dropped_values) {                                               \
            (message)->field += dropped_values;                             \
            (message)->n_##field -= dropped_values;                         \
        }                                                                   \
    } while (0)

static Pb__Scores *take_new_scores(Request *request, Pb__Scores *scores)
{
    size_t total = scores->n_logprobs;
    int32_t end = scores->first_position + (int32_t)total;
    if (end <= request->scores_end)
        return NULL;
    if (scores->first_position < request->scores_end) {
        size_t dropped = (size_t)(request->scores_end - scores->first_position);
        DROP_LEADING(scores, logprobs, dropped, total);
        DROP_LEADING(scores, top_tokens, dropped, total);
        DROP_LEADING(scores, top_logprobs, dropped, total);
        DROP_LEADING(scores, chosen_logprobs, dropped, total);
        scores->first_position = request->scores_end;
    }
    request->scores_end = end;
    return scores;
}

static Pb__HiddenStates *take_new_hidden_states(Request *request, Pb__HiddenStates *states, int32_t end)
{
    if (end <= request->hidden_states_end)
        return NULL;
    if (states->first_position < request->hidden_states_end) {
        DROP_LEADING(states, values, (size_t)(request->hidden_states_end - states->first_position),
                     (size_t)(end - states->first_position));
        states->first_position = request->hidden_states_end;
    }
    request->hidden_states_end = end;
    return states;
}

#define DROP_TRAILING(message, field, dropped, total) \
    ((message)->n_##field -= (message)->n_##field / (total) * (dropped))

/* Accepted guesses may run past a stop token. Returns the position at which the rows that count end. */
static int32_t cut_at_stop_token(Cursor *at)
{
    size_t total = at->token_count, dropped = 0;
    for (size_t i = 0; i < total && !dropped; i++)
        dropped = request_stops_at(at->sequence->request, at->tokens[i]) ? total - 1 - i : 0;
    at->token_count -= dropped;
    Pb__Scores *scores = dropped && at->extra ? at->extra->scores : NULL;
    if (scores) {
        DROP_TRAILING(scores, logprobs, dropped, total);
        DROP_TRAILING(scores, top_tokens, dropped, total);
        DROP_TRAILING(scores, top_logprobs, dropped, total);
        DROP_TRAILING(scores, chosen_logprobs, dropped, total);
    }
    if (dropped && at->extra && at->extra->hidden_states)
        DROP_TRAILING(at->extra->hidden_states, values, dropped, total);
    return at->sequence->end - (int32_t)dropped;
}

/* Returns NULL if the sequence yielded nothing new. */
static Pb__Output *report(Shard *shard, Cursor *at)
{
    int32_t end = cut_at_stop_token(at);
    Request *request = at->sequence->request;
    const Pb__SequenceResult *extra = at->extra;
    Pb__Scores *scores = extra && extra->scores ? take_new_scores(request, extra->scores) : NULL;
    Pb__HiddenStates *states =
        extra && extra->hidden_states ? take_new_hidden_states(request, extra->hidden_states, end) : NULL;
    if (!at->tokens && !scores && !states)
        return NULL;

    Pb__Output *output = outbox_add_output(&shard->scheduler->outbox, request);
    output->scores = scores;
    output->hidden_states = states;
    output->tokens = at->tokens;
    output->n_tokens = at->token_count;
    for (size_t i = 0; at->tokens && i < at->token_count; i++)
        array_push(&request->tokens, at->tokens[i]);
    shard->load.tokens_generated += at->token_count;
    guesses_report(shard, at->sequence, output);
    return output;
}

static bool find_finish(const Cursor *at, Pb__Finish__Reason *reason)
{
    const Request *request = at->sequence->request;
    if (at->tokens && request_stops_at(request, at->tokens[at->token_count - 1]))
        *reason = PB__FINISH__REASON__STOP_TOKEN;
    else if (at->tokens && at->extra && at->extra->grammar_ended)
        *reason = PB__FINISH__REASON__GRAMMAR_END;
    else if (at->sequence->end == request_row_limit(request))
        *reason = PB__FINISH__REASON__LENGTH;
    else
        return false;
    return true;
}

static void retire_sequence(Shard *shard, Cursor *at)
{
    Request *request = at->sequence->request;
    request->steps_in_flight--;
    page_pool_slide_window(shard->pool, &request->table, at->sequence->end);
    if (request->is_finished) {
        state_settle(shard, request);
        return;
    }
    if (at->extra && at->extra->failure) {
        state_finish(shard, request, NULL, PB__FINISH__REASON__FAILED, at->extra->failure);
        return;
    }
    if (request->shipment)
        supply_note_progress(shard->scheduler->supplier, request, at->sequence->end,
                             at->extra ? at->extra->scores : NULL);
    Pb__Output *output = request->is_for_peer ? NULL : report(shard, at);
    Pb__Finish__Reason reason;
    if (find_finish(at, &reason)) {
        admission_note_completion(shard);
        state_finish(shard, request, output, reason, NULL);
    } else {
        state_settle(shard, request);
    }
}

static void retire_oldest(Scheduler *scheduler)
{
    uint64_t number = scheduler->retired_steps++;
    int64_t row_count = 0;
    for (Shard *shard = scheduler->shards; shard < state_shards_end(scheduler); shard++) {
        const Step *step = state_step(shard, number);
        for (Cursor at = {.step = step, .result = step->result}; cursor_next(&at);)
            retire_sequence(shard, &at);
        row_count += step->row_count;
        shard->load.steps = scheduler->retired_steps;
        shard->load_has_changed |= step->row_count > 0;
    }
    planner_note_duration(scheduler, row_count, scheduler->now_ns - scheduler->busy_since_ns);
    guesses_note_duration(scheduler, number, scheduler->now_ns - scheduler->busy_since_ns);
    scheduler->busy_since_ns = scheduler->now_ns;
}

static bool note_checksum(Step *step, int32_t rank, uint64_t checksum, Error *error)
{
    if (step->report_count++ == 0) {
        step->first_reporter = rank;
        step->checksum = checksum;
    }
    if (checksum == step->checksum)
        return true;
    return error_set(error, ERROR_SYSTEM, "Ranks %d and %d drew different tokens in step %" PRIu64 ".",
                     step->first_reporter, rank, step->number);
}

bool results_take(Scheduler *scheduler, int32_t rank, const Pb__StepResult *result, Error *error)
{
    if (result->number < scheduler->retired_steps || result->number >= scheduler->issued_steps ||
        !rank_set_add(state_reported(scheduler, result->number), rank))
        return error_set(error, ERROR_SYSTEM, "Rank %d reported step %" PRIu64 ", which was not awaited from it.", rank,
                         result->number);
    Shard *shard = &scheduler->shards[layout_shard_of(&scheduler->layout, rank)];
    Step *step = state_step(shard, result->number);
    if (!note_checksum(step, rank, result->checksum, error))
        return false;
    if (layout_leads_shard(&scheduler->layout, rank)) {
        if (!guesses_settle(shard, step, result, error) || !check_result(shard, step, result, error))
            return error_prefix(error, "Rank %d's result for step %" PRIu64 " is malformed", rank, step->number);
        arena_reset(&step->result_arena);
        step->result = message_copy(&step->result_arena, &result->base);
    }
    while (state_steps_in_flight(scheduler) &&
           state_reported(scheduler, scheduler->retired_steps)->count == scheduler->rank_count)
        retire_oldest(scheduler);
    return true;
}
