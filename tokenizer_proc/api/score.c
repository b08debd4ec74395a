/* /v1/score: how likely each of a few tokens is to follow the query and each item. */
#include <math.h>

#include "common/limits.h"
#include "tokenizer_proc/api/endpoints.h"
#include "tokenizer_proc/api/fields.h"
#include "tokenizer_proc/api/openai.h"
#include "tokenizer_proc/api/prompts.h"
#include "tokenizer_proc/limits.h"

typedef struct {
    Text model_name;
    bool applies_softmax;
} State;

static bool join_texts(Call *call, const Json *first, const Json *second, TokenList *tokens, Error *error)
{
    TextBuffer text = {0};
    text_buffer_append(&text, json_text(first));
    text_buffer_append(&text, json_text(second));
    bool ok = prompts_tokenize(call, text_buffer_view(&text), true, tokens, error);
    text_buffer_release(&text);
    return ok;
}

static bool join_tokens(Call *call, const Json *first, const Json *second, TokenList *tokens, Error *error)
{
    TokenList parts[2];
    if (!fields_read_tokens(call, first, "query or item", SIZE_MAX, &parts[0], error) ||
        !fields_read_tokens(call, second, "query or item", SIZE_MAX, &parts[1], error))
        return false;
    tokens->count = parts[0].count + parts[1].count;
    tokens->items = ARENA_ARRAY(&call->arena, int32_t, tokens->count);
    memcpy(tokens->items, parts[0].items, parts[0].count * sizeof(int32_t));
    memcpy(tokens->items + parts[0].count, parts[1].items, parts[1].count * sizeof(int32_t));
    return true;
}

static bool read_pairs(Call *call, const Json *body, Error *error)
{
    const Json *query = json_get(body, "query"), *items = json_get(body, "items");
    bool is_text = json_kind(query) == JSON_STRING, is_batch = prompts_are_batch(items), item_first = false;
    size_t count = is_batch ? json_count(items) : 1, query_size = is_text ? json_text(query).length : json_count(query);
    if (count * query_size > SUBMITTED_BYTES_MAX / sizeof(int32_t))
        return error_set(error, ERROR_BAD_REQUEST,
                         "The query, once for each of %zu items, is too large. Send fewer items.", count);
    if (!json_field_bool(body, "item_first", &item_first, error) || !prompts_add(call, count, "items", error))
        return false;
    for (size_t i = 0; i < count; i++) {
        const Json *item = is_batch ? json_at(items, i) : items;
        if (json_kind(item) != json_kind(query) || (!is_text && json_kind(query) != JSON_ARRAY))
            return error_set(error, ERROR_BAD_REQUEST,
                             "query and each of items must all be strings, or all be arrays of token ids.");
        const Json *first = item_first ? item : query, *second = item_first ? query : item;
        if (!(is_text ? join_texts : join_tokens)(call, first, second, &call->request.prompts[i].tokens, error) ||
            !prompts_check_length(call, i, error))
            return false;
    }
    return true;
}

static bool read_score(Call *call, const Json *body, Error *error)
{
    State *state = call->state;
    TokenList labels = {0};
    if (!openai_read_basics(call, body, &state->model_name, error) ||
        !json_field_bool(body, "apply_softmax", &state->applies_softmax, error) ||
        !fields_read_tokens(call, json_get(body, "label_token_ids"), "label_token_ids", CHOSEN_LOGPROBS_MAX, &labels,
                            error))
        return false;
    if (call->request.is_streamed)
        return error_set(error, ERROR_BAD_REQUEST, "stream is set, but scores are not streamed.");
    if (labels.count == 0)
        return error_set(error, ERROR_BAD_REQUEST, "label_token_ids must name at least one token.");
    if (!read_pairs(call, body, error))
        return false;
    for (size_t i = 0; i < call->request.prompt_count; i++) {
        Prompt *prompt = &call->request.prompts[i];
        prompt->parameters.max_new_tokens = 1;
        prompt->parameters.sampling.temperature = 0;
        prompt->scoring.outputs = true;
        prompt->scoring.chosen_tokens = labels.items;
        prompt->scoring.n_chosen_tokens = labels.count;
    }
    return fields_read_routing(call, body, error);
}

static double log_sum(ScoredTokens labels)
{
    double largest = -INFINITY, sum = 0;
    for (size_t i = 0; i < labels.count; i++)
        largest = fmax(largest, labels.logprobs[i]);
    for (size_t i = 0; i < labels.count; i++)
        sum += exp(labels.logprobs[i] - largest);
    return largest + log(sum);
}

static void write_row(JsonWriter *writer, const Choice *choice, bool applies_softmax)
{
    Score score;
    if (!choice_score_at(choice, choice->prompt->tokens.count, &score)) {
        json_write_null(writer, NULL); /* it was aborted */
        return;
    }
    double offset = applies_softmax ? log_sum(score.chosen) : 0;
    json_begin_array(writer, NULL);
    for (size_t i = 0; i < score.chosen.count; i++)
        json_write_real(writer, NULL, exp(score.chosen.logprobs[i] - offset));
    json_end_array(writer);
}

static void write_scores(Call *call, JsonWriter *writer)
{
    const State *state = call->state;
    json_begin_object(writer, NULL);
    json_write_string(writer, "object", "scoring");
    json_write_text(writer, "model", state->model_name);
    json_begin_array(writer, "scores");
    for (size_t i = 0; i < generation_choice_count(call->generation); i++)
        write_row(writer, generation_choice(call->generation, i), state->applies_softmax);
    json_end_array(writer);
    Usage usage = usage_of_call(call);
    usage.completion_tokens = 0; /* the token that is drawn to get the scores is no part of the reply */
    usage_write(writer, call, usage);
    json_end_object(writer);
}

const Endpoint score_endpoint = {
    .dialect = DIALECT_OPENAI, .state_bytes = sizeof(State), .read = read_score, .write_reply = write_scores};
