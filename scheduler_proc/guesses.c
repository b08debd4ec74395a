#include "scheduler_proc/guesses.h"

#include "common/arithmetic.h"

static int32_t count_streams(const Shard *shard)
{
    int32_t count = 0;
    for (Request *request = TAILQ_FIRST(&shard->running); request; request = TAILQ_NEXT(request, queue_entry))
        count += request_is_decoding(request);
    return count;
}

void guesses_begin_step(Scheduler *scheduler)
{
    if (scheduler->guess_policy.speculation.kind == SPECULATION_NONE)
        return;
    /* Half of a step is left to prompts. */
    int32_t all_streams = 0, most_rows = MIN(scheduler->step_rows_max / 2, GUESS_STEP_ROWS_MAX);
    for (Shard *shard = scheduler->shards; shard < state_shards_end(scheduler); shard++) {
        shard->stream_count = count_streams(shard);
        shard->spare_guess_rows = MAX(most_rows - shard->stream_count, 0);
        all_streams += shard->stream_count;
    }
    guess_policy_begin_step(&scheduler->guess_policy, all_streams);
}

/* The workers ban stop tokens by position, which they know in advance only until the first guess. */
static bool bans_stop_tokens(const Request *request)
{
    return request->issued_rows + 1 - request->prompt_tokens < request->sampling->min_new_tokens;
}

bool guesses_issue(Shard *shard, Step *step, Request *request)
{
    const Scheduler *scheduler = shard->scheduler;
    const Speculation *speculation = &scheduler->guess_policy.speculation;
    if (speculation->kind == SPECULATION_NONE || bans_stop_tokens(request))
        return false;

    /* A page is left for each stream's next row. */
    int32_t page_count = (int32_t)request->table.pages.count;
    int64_t most_pages = page_count + MAX(page_pool_available_count(shard->pool) - shard->stream_count, 0);
    int64_t most_room = MIN(scheduler->request_tokens_max, most_pages * scheduler->page_tokens) - request->issued_rows;
    most_room = MIN(most_room, 1 + shard->spare_guess_rows);
    int32_t depth = guess_policy_depth(&scheduler->guess_policy, request->guess_record);
    depth = MIN(depth, request_row_limit(request) - request->issued_rows - 1);
    while (depth > 0 && speculation_room(speculation, depth) > most_room)
        depth--;
    if (depth == 0)
        return false;

    int32_t room = speculation_room(speculation, depth);
    shard->spare_guess_rows -= room - 1;
    for (; page_count < DIVIDE_UP(request->issued_rows + room, scheduler->page_tokens); page_count++) {
        CHECK(page_pool_extend(shard->pool, &request->table, 1));
        step_add_page_write(step, request, page_count);
    }
    step_add_rows(step, request, 1);
    step_add_guesses(step, depth, speculation_rows(speculation, depth) - 1);
    return true;
}

static void take_back_wrong_guesses(GuessPolicy *policy, StepSequence *sequence, int32_t accepted)
{
    Request *request = sequence->request;
    int32_t guessed = sequence->guess_depth;
    sequence->end = sequence->start + 1 + accepted;
    request->open_guesses -= guessed;
    request->issued_rows -= guessed - accepted;
    request->wrong_guesses += guessed - accepted;
    guess_policy_note_guesses(policy, &request->guess_record, sequence->guess_depth, accepted);
}

bool guesses_settle(Shard *shard, Step *step, const Pb__StepResult *result, Error *error)
{
    GuessPolicy *policy = &shard->scheduler->guess_policy;
    if (result->n_accepted_guesses != (size_t)step->guesser_count)
        return error_set(error, ERROR_SYSTEM, "It settles the guesses of %zu sequences, not %d.",
                         result->n_accepted_guesses, step->guesser_count);
    if (policy->speculation.kind == SPECULATION_NONE)
        return true;
    const int32_t *accepted = result->accepted_guesses;
    for (size_t i = 0; i < step->sequences.count; i++) {
        StepSequence *sequence = &step->sequences.items[i];
        int32_t excess = (int32_t)(sequence->request->wrong_guesses - sequence->earlier_wrong_guesses);
        sequence->start -= excess;
        sequence->end -= excess;
        if (sequence->guess_depth == 0)
            continue;
        if (*accepted < 0 || *accepted > sequence->guess_depth)
            return error_set(error, ERROR_SYSTEM, "It accepts %d guesses at a depth of %d.", *accepted,
                             sequence->guess_depth);
        step->draw_count += *accepted;
        take_back_wrong_guesses(policy, sequence, *accepted++);
    }
    return true;
}

void guesses_report(Shard *shard, const StepSequence *sequence, Pb__Output *output)
{
    if (shard->scheduler->guess_policy.speculation.kind == SPECULATION_NONE ||
        sequence->start < sequence->request->admitted_tokens)
        return;
    output->has_guessed_tokens = true;
    output->guessed_tokens = sequence->guess_count;
    shard->load.rounds++;
    shard->load.guessed_tokens += (uint64_t)sequence->guess_count;
    shard->load.accepted_guesses += output->n_tokens - 1;
}

void guesses_note_duration(Scheduler *scheduler, uint64_t number, int64_t duration_ns)
{
    if (scheduler->guess_policy.speculation.kind == SPECULATION_NONE)
        return;
    GuessOutcome outcome = {.duration_ns = duration_ns};
    for (Shard *shard = scheduler->shards; shard < state_shards_end(scheduler); shard++) {
        const Step *step = state_step(shard, number);
        if (step->tokens.count > 0)
            return;
        outcome.streams += (int64_t)step->sequences.count;
        outcome.rows += step->row_count;
        outcome.tokens += step->draw_count;
    }
    guess_policy_note_step(&scheduler->guess_policy, outcome);
}
