#include "tp_worker/step/sampler.h"

#include "common/limits.h"

void sampler_release(Sampler *sampler)
{
    if (sampler->matcher)
        matcher_destroy(sampler->matcher);
    free(sampler->failure);
    free(sampler->biases.items);
    free(sampler->chosen_tokens.items);
}

static Sampler plain_greedy(int32_t prompt_tokens)
{
    return (Sampler){.rule = {.top_p = 1, .repetition_penalty = 1, .prompt_tokens = prompt_tokens, .mask = -1},
                     .first_scored_position = INT32_MAX};
}

static bool contains(const int32_t *tokens, size_t count, int32_t token)
{
    for (size_t i = 0; i < count; i++)
        if (tokens[i] == token)
            return true;
    return false;
}

static bool check_tokens(const char *what, const int32_t *tokens, size_t count, size_t most, int32_t vocabulary_size,
                         Error *error)
{
    if (count > most)
        return error_set(error, ERROR_BAD_REQUEST, "There are %zu %s, and at most %zu are allowed.", count, what, most);
    for (size_t i = 0; i < count; i++)
        if (tokens[i] < 0 || tokens[i] >= vocabulary_size)
            return error_set(error, ERROR_BAD_REQUEST, "The %s include %d, which is outside the vocabulary of %d.",
                             what, tokens[i], vocabulary_size);
    return true;
}

static void add_biases(Sampler *sampler, const Pb__Sampling *sampling, bool on_stop_tokens)
{
    for (size_t i = 0; i < sampling->n_bias_tokens; i++)
        if (contains(sampling->stop_tokens, sampling->n_stop_tokens, sampling->bias_tokens[i]) == on_stop_tokens)
            array_push(&sampler->biases, (TokenValue){sampling->bias_tokens[i], sampling->bias_values[i]});
}

static bool set_biases(Sampler *sampler, const Pb__Sampling *sampling, int32_t vocabulary_size, Error *error)
{
    if (!check_tokens("biased tokens", sampling->bias_tokens, sampling->n_bias_tokens, LOGIT_BIASES_MAX,
                      vocabulary_size, error) ||
        !check_tokens("banned tokens", sampling->early_bans, sampling->n_early_bans,
                      LOGIT_BIASES_MAX - sampling->n_bias_tokens, vocabulary_size, error))
        return false;
    if (sampling->n_bias_values != sampling->n_bias_tokens || sampling->n_stop_tokens > STOP_TOKENS_MAX)
        return error_set(error, ERROR_BAD_REQUEST, "There are %zu biases for %zu tokens, and %zu stop tokens.",
                         sampling->n_bias_values, sampling->n_bias_tokens, sampling->n_stop_tokens);
    for (size_t i = 0; sampling->min_new_tokens > 0 && i < sampling->n_stop_tokens; i++) {
        int32_t token = sampling->stop_tokens[i];
        if (token >= 0 && token < vocabulary_size && !contains(sampling->stop_tokens, i, token))
            array_push(&sampler->biases, (TokenValue){token, -INFINITY});
    }
    for (size_t i = 0; sampling->min_new_tokens > 0 && i < sampling->n_early_bans; i++) {
        int32_t token = sampling->early_bans[i];
        if (!contains(sampling->stop_tokens, sampling->n_stop_tokens, token) &&
            !contains(sampling->bias_tokens, sampling->n_bias_tokens, token))
            array_push(&sampler->biases, (TokenValue){token, -INFINITY});
    }
    sampler->ban_count = (int32_t)sampler->biases.count;
    add_biases(sampler, sampling, false);
    size_t before_stop_biases = sampler->biases.count;
    add_biases(sampler, sampling, true);
    sampler->stop_bias_count = (int32_t)(sampler->biases.count - before_stop_biases);
    sampler->min_new_tokens = sampling->min_new_tokens;
    return true;
}

static void set_rule(LogitRow *rule, const Pb__Sampling *sampling, int32_t vocabulary_size)
{
    rule->seed = sampling->seed;
    rule->frequency_penalty = sampling->frequency_penalty;
    rule->presence_penalty = sampling->presence_penalty;
    rule->repetition_penalty = sampling->repetition_penalty;
    if (sampling->temperature > 0) {
        rule->temperature = sampling->temperature;
        rule->top_k = sampling->top_k > 0 && sampling->top_k < vocabulary_size ? sampling->top_k : 0;
        rule->top_p = sampling->top_p;
        rule->min_p = sampling->min_p;
    }
}

static bool set_scoring(Sampler *sampler, const Pb__Scoring *scoring, const SamplerContext *context, Error *error)
{
    if (!scoring)
        return true;
    if (!check_tokens("tokens to score", scoring->chosen_tokens, scoring->n_chosen_tokens, CHOSEN_LOGPROBS_MAX,
                      context->vocabulary_size, error))
        return false;
    if (scoring->top_count < 0 || scoring->top_count > TOP_LOGPROBS_MAX ||
        scoring->top_count > context->vocabulary_size)
        return error_set(error, ERROR_BAD_REQUEST, "Cannot report the %d likeliest tokens of a vocabulary of %d.",
                         scoring->top_count, context->vocabulary_size);
    if (scoring->hidden_states != PB__SCORING__HIDDEN_STATES__NONE && !context->returns_hidden_states)
        return error_set(error, ERROR_BAD_REQUEST, "Hidden states need --enable-return-hidden-states.");

    sampler->scores_outputs = scoring->outputs;
    if (scoring->has_prompt_start && scoring->prompt_start < sampler->rule.prompt_tokens)
        sampler->first_scored_position = scoring->prompt_start;
    sampler->hidden_states = scoring->hidden_states;
    sampler->rule.top_count = scoring->top_count;
    sampler->rule.chosen_count = (int32_t)scoring->n_chosen_tokens;
    for (size_t i = 0; i < scoring->n_chosen_tokens; i++)
        array_push(&sampler->chosen_tokens, scoring->chosen_tokens[i]);
    return true;
}

static bool set_grammar(Sampler *sampler, const Pb__Admission *admission, const SamplerContext *context, Error *error)
{
    if (!admission->has_grammar_id)
        return true;
    if (!context->grammars)
        return error_set(error, ERROR_UNSUPPORTED, "Structured output is turned off.");
    sampler->matcher = matcher_create(context->grammars, admission->grammar_id);
    for (size_t i = 0; i < admission->n_output; i++)
        if (!matcher_accept(sampler->matcher, admission->output[i]))
            return error_set(error, ERROR_SYSTEM, "The grammar no longer accepts token %zu of the output.", i);
    return true;
}

Sampler sampler_make(const Pb__Admission *admission, const SamplerContext *context)
{
    Sampler sampler = plain_greedy(admission->prompt_tokens);
    set_rule(&sampler.rule, admission->sampling, context->vocabulary_size);
    Error error;
    if (set_biases(&sampler, admission->sampling, context->vocabulary_size, &error) &&
        set_scoring(&sampler, admission->scoring, context, &error) && set_grammar(&sampler, admission, context, &error))
        return sampler;
    sampler_release(&sampler);
    Sampler failed = plain_greedy(admission->prompt_tokens);
    failed.failure = string_copy(error.message);
    return failed;
}

Biases sampler_biases(const Sampler *sampler, int32_t position)
{
    int32_t count = (int32_t)sampler->biases.count;
    if (count == 0)
        return (Biases){0};
    int32_t generated = position + 1 - sampler->rule.prompt_tokens;
    if (generated < sampler->min_new_tokens)
        return (Biases){sampler->biases.items, count - sampler->stop_bias_count};
    return (Biases){sampler->biases.items + sampler->ban_count, count - sampler->ban_count};
}

bool sampler_accept(Sampler *sampler, int32_t token)
{
    if (sampler->failure)
        return false;
    if (token == TOKEN_FAILED)
        sampler->failure = string_copy("No token could be drawn: every logit was masked, infinite or not a number.");
    else if (sampler->matcher && !matcher_accept(sampler->matcher, token))
        sampler->failure = string_format("The grammar does not accept the token that was drawn (%d).", token);
    return !sampler->failure && sampler->matcher && matcher_is_finished(sampler->matcher);
}
