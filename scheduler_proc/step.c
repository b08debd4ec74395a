#include "scheduler_proc/step.h"

#include "proto/followers.h"
#include "scheduler_proc/adapters.h"

void step_begin(Step *step, uint64_t number)
{
    step->number = number;
    step->row_count = step->draw_count = step->guesser_count = 0;
    step->sequences.count = step->admissions.count = step->page_writes.count = 0;
    step->slots.count = step->token_counts.count = step->followers.count = step->tokens.count = 0;
    step->guess_depths.count = 0;
    step->window_page_writes.count = 0;
    step->report_count = 0;
    step->has_long = false;
    step->result = NULL;
    arena_reset(&step->message_arena);
}

void step_release(Step *step)
{
    free(step->sequences.items);
    free(step->admissions.items);
    free(step->page_writes.items);
    free(step->window_page_writes.items);
    free(step->slots.items);
    free(step->token_counts.items);
    free(step->followers.items);
    free(step->tokens.items);
    free(step->guess_depths.items);
    arena_release(&step->message_arena);
    arena_release(&step->result_arena);
}

void step_add_page_write(Step *step, const Request *request, int32_t ordinal)
{
    array_push(&step->page_writes, request->slot);
    array_push(&step->page_writes, ordinal);
    array_push(&step->page_writes, request->table.pages.items[ordinal]);
}

void step_add_window_page_writes(Step *step, Request *request, const PagePool *pool)
{
    for (; request->told_window_end < request->table.window_end; request->told_window_end++) {
        array_push(&step->window_page_writes, request->slot);
        array_push(&step->window_page_writes, request->told_window_end);
        array_push(&step->window_page_writes,
                   page_pool_companion(pool, request->table.pages.items[request->told_window_end]));
    }
}

void step_add_admission(Step *step, const Request *request)
{
    Pb__Admission *admission = ARENA_NEW(&step->message_arena, Pb__Admission);
    pb__admission__init(admission);
    admission->slot = request->slot;
    admission->computed_tokens = request->issued_rows;
    admission->prompt_tokens = request->prompt_tokens;
    admission->sampling = request->sampling;
    admission->scoring = request_remaining_scoring(request, &step->message_arena);
    admission->has_adapter_slot = request->adapter != NULL;
    admission->adapter_slot = request->adapter ? request->adapter->slot : NO_ADAPTER_SLOT;
    if (request->has_grammar) {
        admission->has_grammar_id = true;
        admission->grammar_id = request->id;
        admission->output = request->tokens.items + request->prompt_tokens;
        admission->n_output = request->tokens.count - (size_t)request->prompt_tokens;
    }
    media_describe(&request->media, request->hit_tokens, admission, &step->message_arena);
    array_push(&step->admissions, admission);
    for (int32_t ordinal = 0; ordinal < (int32_t)request->table.pages.count; ordinal++)
        step_add_page_write(step, request, ordinal);
}

static int32_t follower_of(const Request *request, int32_t end)
{
    if (end < request->prompt_tokens)
        return media_plain_token(&request->media, request->tokens.items[end]);
    /* Output that is computed again after a preemption has been scored already. */
    return end < request->admitted_tokens || request->max_new_tokens == 0 ? FOLLOWER_NOTHING : FOLLOWER_DRAW;
}

static void add_tokens(Step *step, const Request *request, int32_t start, size_t count)
{
    array_reserve(&step->tokens, step->tokens.count + count);
    for (size_t i = 0; i < count; i++)
        step->tokens.items[step->tokens.count + i] =
            media_plain_token(&request->media, request->tokens.items[start + i]);
    step->tokens.count += count;
}

void step_add_rows(Step *step, Request *request, int32_t count)
{
    int32_t start = request->issued_rows;
    int32_t end = start + count;
    int32_t follower = follower_of(request, end);
    bool is_known = start < request->admitted_tokens;
    CHECK(end <= request_row_limit(request) && (is_known ? end <= request->admitted_tokens : count == 1));

    if (is_known)
        add_tokens(step, request, start, (size_t)count);
    array_push(&step->slots, request->slot);
    array_push(&step->token_counts, is_known ? count : 0);
    array_push(&step->followers, follower);
    array_push(&step->guess_depths, 0);
    array_push(&step->sequences, (StepSequence){request, start, end, follower == FOLLOWER_DRAW,
                                                .earlier_wrong_guesses = request->wrong_guesses});
    step->row_count += count;
    step->has_long |= count > 1;
    step->draw_count += follower == FOLLOWER_DRAW;
    request->issued_rows = end;
    request->steps_in_flight++;
}

void step_add_guesses(Step *step, int32_t depth, int32_t count)
{
    StepSequence *sequence = &step->sequences.items[step->sequences.count - 1];
    sequence->guess_depth = step->guess_depths.items[step->sequences.count - 1] = depth;
    sequence->guess_count = count;
    sequence->request->issued_rows += depth;
    sequence->request->open_guesses += depth;
    step->row_count += count;
    step->has_long = true;
    step->guesser_count++;
}

Pb__Step step_message(const Step *step)
{
    Pb__Step message = PB__STEP__INIT;
    message.number = step->number;
    message.admissions = step->admissions.items;
    message.n_admissions = step->admissions.count;
    message.page_writes = step->page_writes.items;
    message.n_page_writes = step->page_writes.count;
    message.window_page_writes = step->window_page_writes.items;
    message.n_window_page_writes = step->window_page_writes.count;
    message.slots = step->slots.items;
    message.token_counts = step->token_counts.items;
    message.followers = step->followers.items;
    message.n_slots = message.n_token_counts = message.n_followers = step->sequences.count;
    message.tokens = step->tokens.items;
    message.n_tokens = step->tokens.count;
    message.guess_depths = step->guess_depths.items;
    message.n_guess_depths = step->guesser_count ? step->guess_depths.count : 0;
    return message;
}
