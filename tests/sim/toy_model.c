#include "tests/sim/toy_model.h"

static void add_score(Yield *yield, const JobSpec *spec, uint64_t context, int32_t position, int32_t token)
{
    array_push(&yield->scores, (float)position);
    for (int32_t rank = 0; rank <= spec->top_count; rank++)
        array_push(&yield->scores, toy_score(context, token, rank));
}

static void add_hidden_state(Yield *yield, uint64_t context, int32_t position)
{
    array_push(&yield->hidden_states, (float)position);
    for (int32_t column = 0; column < HIDDEN_WIDTH; column++)
        array_push(&yield->hidden_states, toy_hidden_state(context, column));
}

static uint64_t read_prompt(Yield *yield, const JobSpec *spec)
{
    uint64_t context = 0;
    for (int32_t position = 0; position < spec->prompt_tokens; position++) {
        /* A score comes from the row before its token, and attended positions have no rows. */
        bool follows_row = !spec->media.is_attended || position > spec->media.token_count;
        if (spec->first_scored_position && position >= spec->first_scored_position && follows_row)
            add_score(yield, spec, context, position, spec->prompt[position]);
        int32_t input = toy_input(spec->media, position, spec->prompt[position]);
        context = toy_attend(context, toy_kv(spec, spec->weights, context, input));
        bool draws = position == spec->prompt_tokens - 1 && spec->max_new_tokens;
        if (spec->hidden_states == PB__SCORING__HIDDEN_STATES__ALL && !draws)
            add_hidden_state(yield, context, position);
    }
    return context;
}

static Pb__Finish__Reason generate(Yield *yield, const JobSpec *spec, uint64_t context, int32_t vocabulary_size)
{
    uint64_t grammar_state = 0;
    for (int32_t position = spec->prompt_tokens; position < spec->prompt_tokens + spec->max_new_tokens; position++) {
        if (position == spec->failing_position)
            return PB__FINISH__REASON__FAILED;
        int32_t token = toy_draw(context, spec->seed, grammar_state, vocabulary_size);
        array_push(&yield->tokens, token);
        if (spec->scores_outputs)
            add_score(yield, spec, context, position, token);
        if (spec->hidden_states != PB__SCORING__HIDDEN_STATES__NONE)
            add_hidden_state(yield, context, position - 1);
        if (spec->grammar)
            grammar_state = toy_grammar_accept(grammar_state, token);
        if (spec->has_stop_token && token == spec->stop_token)
            return PB__FINISH__REASON__STOP_TOKEN;
        if (toy_grammar_has_ended(grammar_state))
            return PB__FINISH__REASON__GRAMMAR_END;
        context = toy_attend(context, toy_kv(spec, spec->weights, context, token));
    }
    return PB__FINISH__REASON__LENGTH;
}

Yield toy_run_alone(const JobSpec *spec, int32_t vocabulary_size)
{
    Yield yield = {0};
    yield.reason = generate(&yield, spec, read_prompt(&yield, spec), vocabulary_size);
    return yield;
}

void yield_release(Yield *yield)
{
    free(yield->tokens.items);
    free(yield->scores.items);
    free(yield->hidden_states.items);
}
