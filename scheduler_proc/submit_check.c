#include "scheduler_proc/submit_check.h"

#include <float.h>
#include <math.h>

#include "common/arithmetic.h"
#include "common/limits.h"
#include "scheduler_proc/media.h"

static bool check_range(const char *name, double value, double least, double most, Error *error)
{
    if (value >= least && value <= most)
        return true;
    return error_set(error, ERROR_BAD_REQUEST, "%s is %.10g, but must be from %.10g to %.10g.", name, value, least,
                     most);
}

static bool check_tokens(const char *name, const int32_t *tokens, size_t count, int32_t vocabulary_size, Error *error)
{
    for (size_t i = 0; i < count; i++)
        if (tokens[i] < 0 || tokens[i] >= vocabulary_size)
            return error_set(error, ERROR_BAD_REQUEST, "%s holds token %d, but the model's tokens run from 0 to %d.",
                             name, tokens[i], vocabulary_size - 1);
    return true;
}

static bool check_length(const Pb__Submit *submit, int32_t request_tokens_max, Error *error)
{
    if (!submit->n_prompt)
        return error_set(error, ERROR_BAD_REQUEST, "The input has no tokens.");
    if (!check_range("max_new_tokens", submit->max_new_tokens, 0, INT32_MAX, error))
        return false;
    if (submit->n_prompt + (size_t)submit->max_new_tokens > (size_t)request_tokens_max)
        return error_set(error, ERROR_BAD_REQUEST,
                         "The input (%zu tokens) and max_new_tokens (%d) are together more than the %d tokens that one "
                         "request can hold.",
                         submit->n_prompt, submit->max_new_tokens, request_tokens_max);
    return true;
}

static bool check_biases(const Pb__Sampling *sampling, int32_t vocabulary_size, Error *error)
{
    if (sampling->n_bias_tokens != sampling->n_bias_values)
        return error_set(error, ERROR_BAD_REQUEST, "logit_bias has %zu tokens and %zu values.", sampling->n_bias_tokens,
                         sampling->n_bias_values);
    for (size_t i = 0; i < sampling->n_bias_values; i++)
        if (!check_range("A value of logit_bias", sampling->bias_values[i], -INFINITY, FLT_MAX, error))
            return false;
    return check_range("The size of logit_bias", sampling->n_bias_tokens, 0, LOGIT_BIASES_MAX, error) &&
           check_tokens("logit_bias", sampling->bias_tokens, sampling->n_bias_tokens, vocabulary_size, error);
}

static bool check_sampling(const Pb__Sampling *sampling, int32_t vocabulary_size, Error *error)
{
    const Pb__Grammar *grammar = sampling->grammar;
    if (grammar && !protobuf_c_enum_descriptor_get_value(&pb__grammar__kind__descriptor, (int)grammar->kind))
        return error_set(error, ERROR_BAD_REQUEST, "The grammar is of an unknown kind, %d.", (int)grammar->kind);
    return check_range("temperature", sampling->temperature, 0, FLT_MAX, error) &&
           check_range("top_k", sampling->top_k, 0, INT32_MAX, error) &&
           check_range("top_p", sampling->top_p, 0, 1, error) && check_range("min_p", sampling->min_p, 0, 1, error) &&
           check_range("frequency_penalty", sampling->frequency_penalty, -FLT_MAX, FLT_MAX, error) &&
           check_range("presence_penalty", sampling->presence_penalty, -FLT_MAX, FLT_MAX, error) &&
           check_range("repetition_penalty", sampling->repetition_penalty, 0, FLT_MAX, error) &&
           check_range("min_new_tokens", sampling->min_new_tokens, 0, INT32_MAX, error) &&
           check_range("The number of stop tokens", sampling->n_stop_tokens, 0, STOP_TOKENS_MAX, error) &&
           check_biases(sampling, vocabulary_size, error);
}

static bool check_scoring(const Pb__Scoring *scoring, int32_t vocabulary_size, Error *error)
{
    return (!scoring->has_prompt_start ||
            check_range("The first scored position", scoring->prompt_start, 1, INT32_MAX, error)) &&
           check_range("top_logprobs_num", scoring->top_count, 0, TOP_LOGPROBS_MAX, error) &&
           check_range("The size of token_ids_logprob", scoring->n_chosen_tokens, 0, CHOSEN_LOGPROBS_MAX, error) &&
           check_tokens("token_ids_logprob", scoring->chosen_tokens, scoring->n_chosen_tokens, vocabulary_size,
                        error) &&
           check_range("return_hidden_states", (int)scoring->hidden_states, PB__SCORING__HIDDEN_STATES__NONE,
                       PB__SCORING__HIDDEN_STATES__POOLED, error);
}

static bool check_resume(const Pb__Submit *submit, int32_t vocabulary_size, Error *error)
{
    const Pb__Resume *resume = submit->resume;
    double positions = (double)(submit->n_prompt + resume->n_output);
    return check_range("The length of the output so far", resume->n_output, 0, MAX(submit->max_new_tokens - 1, 0),
                       error) &&
           check_tokens("The output so far", resume->output, resume->n_output, vocabulary_size, error) &&
           check_range("The end of the scores so far", resume->scores_end, 0, positions, error) &&
           check_range("The end of the hidden states so far", resume->hidden_states_end, 0, positions, error) &&
           check_range("The number of preemptions", resume->preemptions, 0, INT32_MAX / 2, error);
}

bool submit_check(const Pb__Submit *submit, int32_t vocabulary_size, int32_t request_tokens_max, Error *error)
{
    return check_length(submit, request_tokens_max, error) &&
           check_tokens("The input", submit->prompt, submit->n_prompt, vocabulary_size, error) &&
           media_check(submit, error) && check_sampling(submit->sampling, vocabulary_size, error) &&
           (!submit->resume || check_resume(submit, vocabulary_size, error)) &&
           (!submit->scoring || check_scoring(submit->scoring, vocabulary_size, error));
}

bool submit_check_whole_prompt(const Pb__Submit *submit, int32_t step_rows_max, Error *error)
{
    return submit->n_prompt <= (size_t)step_rows_max ||
           error_set(error, ERROR_BAD_REQUEST,
                     "The input (%zu tokens) attends both ways, so it must fit in one step of %d tokens "
                     "(--chunked-prefill-size).",
                     submit->n_prompt, step_rows_max);
}
