#include "tokenizer_proc/generation/choice.h"

#include <math.h>

#include "common/arithmetic.h"

bool choice_prepare(Choice *choice, Error *error)
{
    const Parameters *parameters = &choice->prompt->parameters;
    const Tokenizer *tokenizer = choice->model->tokenizer;
    /* Special tokens are left out by is_shown, which knows those that a parser needs. */
    if (tokenizer)
        detokenizer_start(&choice->detokenizer, tokenizer, choice->prompt->tokens.items, choice->prompt->tokens.count,
                          false);
    if (parameters->stop_strings.count + parameters->stop_regexes.count == 0)
        return true;
    if (!served_model_require_tokenizer(choice->model, "A stop string", error))
        return false;
    choice->stops = stops_create(parameters->stop_strings.items, parameters->stop_strings.count,
                                 parameters->stop_regexes.items, parameters->stop_regexes.count, error);
    return choice->stops != NULL;
}

void choice_release(Choice *choice)
{
    if (choice->stops)
        stops_destroy(choice->stops);
    text_buffer_release(&choice->text);
    free(choice->tokens.items);
    free(choice->logprobs.items);
    free(choice->top_logprobs.items);
    free(choice->chosen_logprobs.items);
    free(choice->top_tokens.items);
    free(choice->hidden_values.items);
}

static bool is_shown(const Choice *choice, int32_t token)
{
    const Tokenizer *tokenizer = choice->model->tokenizer;
    if (!choice->prompt->parameters.skip_special_tokens || !tokenizer_is_special(tokenizer, token))
        return true;
    return formats_need_token(choice->request->reasoning_format, choice->request->tool_format,
                              tokenizer_token_bytes(tokenizer, token));
}

static void finish(Choice *choice, Finish reason)
{
    choice->finish = reason;
    choice->has_news = true;
    if (choice->model->tokenizer && reason != FINISH_STOP_TEXT) {
        detokenizer_finish(&choice->detokenizer, &choice->text);
        choice->settled_bytes = choice->text.length;
    }
}

static bool add_text(Choice *choice, int32_t token, Error *error)
{
    if (!choice->model->tokenizer || !is_shown(choice, token))
        return true;
    detokenizer_push(&choice->detokenizer, &token, 1, &choice->text);
    StopScan scan = {.settled_bytes = choice->text.length};
    if (choice->stops && !stops_scan(choice->stops, text_buffer_view(&choice->text), &scan, error))
        return false;
    bool keeps_stop = scan.has_matched && choice->prompt->parameters.no_stop_trim;
    choice->settled_bytes = keeps_stop ? scan.match_end : scan.settled_bytes;
    if (scan.has_matched) {
        choice->matched_stop = scan.stop;
        finish(choice, FINISH_STOP_TEXT);
    }
    return true;
}

static bool add_tokens(Choice *choice, const Pb__Output *output, Error *error)
{
    const Parameters *parameters = &choice->prompt->parameters;
    bool hides_last =
        output->finish && output->finish->reason == PB__FINISH__REASON__STOP_TOKEN && !parameters->no_stop_trim;
    for (size_t i = 0; i < output->n_tokens && !choice->finish; i++) {
        array_push(&choice->tokens, output->tokens[i]);
        choice->has_news |= (choice->tokens.count - 1) % parameters->stream_interval == 0;
        if (!(hides_last && i + 1 == output->n_tokens) && !add_text(choice, output->tokens[i], error))
            return false;
    }
    return true;
}

static void add_logprobs(Floats *list, const float *logprobs, size_t count)
{
    for (size_t i = 0; i < count; i++)
        array_push(list, fmaxf(logprobs[i], LOGPROB_FLOOR));
}

static bool add_scores(Choice *choice, const Pb__Scores *scores, Error *error)
{
    const Pb__Scoring *scoring = &choice->prompt->scoring;
    if (choice->logprobs.count == 0)
        choice->first_scored_position = scores->first_position;
    if ((size_t)scores->first_position != choice->first_scored_position + choice->logprobs.count ||
        scores->n_top_tokens != scores->n_logprobs * scoring->top_count ||
        scores->n_top_logprobs != scores->n_top_tokens ||
        scores->n_chosen_logprobs != scores->n_logprobs * scoring->n_chosen_tokens)
        return error_set(error, ERROR_SYSTEM, "The scheduler sent logprobs that do not fit the request.");

    add_logprobs(&choice->logprobs, scores->logprobs, scores->n_logprobs);
    add_logprobs(&choice->top_logprobs, scores->top_logprobs, scores->n_top_logprobs);
    add_logprobs(&choice->chosen_logprobs, scores->chosen_logprobs, scores->n_chosen_logprobs);
    for (size_t i = 0; i < scores->n_top_tokens; i++)
        array_push(&choice->top_tokens, scores->top_tokens[i]);
    return true;
}

static void add_hidden_states(Choice *choice, const Pb__HiddenStates *states)
{
    Floats *values = &choice->hidden_values;
    if (values->count == 0 || choice->prompt->scoring.hidden_states == PB__SCORING__HIDDEN_STATES__LAST) {
        values->count = 0;
        choice->first_hidden_position = states->first_position;
    }
    for (size_t i = 0; i < states->n_values; i++)
        array_push(values, states->values[i]);
}

static bool take_finish(Choice *choice, const Pb__Finish *ending, Error *error)
{
    const char *message = ending->message ? ending->message : "The scheduler gave no reason.";
    switch (ending->reason) {
    case PB__FINISH__REASON__STOP_TOKEN:
        if (choice->tokens.count == 0)
            return error_set(error, ERROR_SYSTEM, "The scheduler reported a stop token, but sent none.");
        finish(choice, FINISH_STOP_TOKEN);
        return true;
    case PB__FINISH__REASON__LENGTH:
        finish(choice, FINISH_LENGTH);
        return true;
    case PB__FINISH__REASON__GRAMMAR_END:
        finish(choice, FINISH_GRAMMAR);
        return true;
    case PB__FINISH__REASON__CANCELLED:
        finish(choice, FINISH_ABORT);
        return true;
    case PB__FINISH__REASON__REFUSED:
        return error_set(error, ERROR_BAD_REQUEST, "%s", message);
    case PB__FINISH__REASON__QUEUE_FULL:
        return error_set(error, ERROR_UNAVAILABLE, "The request queue is full.");
    default:
        return error_set(error, ERROR_SYSTEM, "%s", message);
    }
}

bool choice_take_output(Choice *choice, const Pb__Output *output, Error *error)
{
    if (output->has_cached_tokens)
        choice->cached_tokens = output->cached_tokens;
    if (output->has_preemptions)
        choice->preemptions = output->preemptions;
    if (output->has_guessed_tokens) {
        choice->rounds++;
        choice->guessed_tokens += output->guessed_tokens;
        choice->accepted_guesses += (int32_t)output->n_tokens - 1;
    }
    if (output->hidden_states && output->hidden_states->n_values)
        add_hidden_states(choice, output->hidden_states);
    if (output->scores && output->scores->n_logprobs && !add_scores(choice, output->scores, error))
        return false;
    if (!add_tokens(choice, output, error))
        return false;
    return choice->finish || !output->finish || take_finish(choice, output->finish, error);
}

void choice_abort(Choice *choice)
{
    finish(choice, FINISH_ABORT);
}

void choice_describe_progress(const Choice *choice, Pb__Resume *resume)
{
    resume->output = choice->tokens.items;
    resume->n_output = choice->tokens.count;
    resume->scores_end = (int32_t)(choice->first_scored_position + choice->logprobs.count);
    resume->hidden_states_end =
        (int32_t)(choice->first_hidden_position + choice->hidden_values.count / choice->model->config.hidden_width);
    resume->preemptions = choice->preemptions;
}

const char *choice_finish_name(const Choice *choice)
{
    static const char *const names[] = {
        [FINISH_STOP_TOKEN] = "stop", [FINISH_STOP_TEXT] = "stop", [FINISH_GRAMMAR] = "stop",
        [FINISH_LENGTH] = "length",   [FINISH_ABORT] = "abort",
    };
    return names[choice->finish];
}

Text choice_text(const Choice *choice)
{
    return text_slice(text_buffer_view(&choice->text), 0, choice->settled_bytes);
}

bool choice_score_at(const Choice *choice, size_t position, Score *score)
{
    size_t row = position - choice->first_scored_position;
    if (position < choice->first_scored_position || row >= choice->logprobs.count)
        return false;
    const Pb__Scoring *scoring = &choice->prompt->scoring;
    size_t top = scoring->top_count, chosen = scoring->n_chosen_tokens;
    *score = (Score){.logprob = choice->logprobs.items[row]};
    if (top)
        score->top = (ScoredTokens){choice->top_tokens.items + row * top, choice->top_logprobs.items + row * top, top};
    if (chosen)
        score->chosen = (ScoredTokens){scoring->chosen_tokens, choice->chosen_logprobs.items + row * chosen, chosen};
    return true;
}

const float *choice_hidden_state_at(const Choice *choice, size_t position)
{
    size_t width = choice->model->config.hidden_width, row = position - choice->first_hidden_position;
    bool is_held = position >= choice->first_hidden_position && row < choice->hidden_values.count / width;
    return is_held ? choice->hidden_values.items + row * width : NULL;
}

const float *choice_last_hidden_state(const Choice *choice)
{
    return choice_hidden_state_at(choice, choice->prompt->tokens.count - 1 + MAX(choice->tokens.count, 1) - 1);
}

const float *choice_vector(const Choice *choice, size_t count)
{
    return choice->hidden_values.count >= count ? choice->hidden_values.items : NULL;
}
