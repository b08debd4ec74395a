#include "tokenizer_proc/api/pooled.h"

#include <math.h>

#include "common/arithmetic.h"
#include "common/utf8.h"
#include "tokenizer_proc/api/fields.h"
#include "tokenizer_proc/api/prompts.h"
#include "tokenizer_proc/text/character_rules.h"

bool pooled_require_model(const Call *call, bool classifies, Error *error)
{
    const ModelConfig *config = &call->model->config;
    const PoolingConfig *pooling = &config->encoder.pooling;
    if (classifies ? pooling->label_count > 0 : pooling->pooling && pooling->label_count == 0)
        return true;
    return error_set(error, ERROR_BAD_REQUEST, "%.*s needs %s, and this server runs %s.", TEXT_ARGUMENTS(call->path),
                     classifies ? "a cross-encoder, whose architecture ends in ForSequenceClassification"
                                : "an embedding model, or a decoder under --is-embedding",
                     config->architecture);
}

bool pooled_tokenize(Call *call, Text text, TokenList *tokens, Error *error)
{
    if (!call->model->config.encoder.pooling.lowercases || !utf8_is_valid(text))
        return prompts_tokenize(call, text, false, tokens, error);
    TextBuffer lower = {0};
    character_rule_append(character_lowercase, text, &lower);
    bool ok = prompts_tokenize(call, text_buffer_view(&lower), false, tokens, error);
    text_buffer_release(&lower);
    return ok;
}

/* The longer text gives way first, and keeps the odd token, as in Hugging Face's longest_first. */
static void cut_to_fit(size_t *first, size_t *second, size_t room)
{
    if (*first + *second <= room)
        return;
    size_t *shorter = *first > *second ? second : first, *longer = *first > *second ? first : second;
    *shorter = MIN(*shorter, room / 2);
    *longer = room - *shorter;
}

static void append(TokenList *tokens, const int32_t *more, size_t count)
{
    for (size_t i = 0; i < count; i++)
        tokens->items[tokens->count++] = more[i];
}

void pooled_frame(Call *call, TokenList first, const TokenList *second, Prompt *prompt)
{
    const ServedModel *model = call->model;
    const TokenFrame *frame = tokenizer_frame(model->tokenizer, second != NULL);
    TokenList other = second ? *second : (TokenList){0};
    size_t frame_count = frame->before.count + frame->between.count + frame->after.count,
           most = model->request_tokens_max;
    if (model->options->allow_auto_truncate && frame_count < most)
        cut_to_fit(&first.count, &other.count, most - frame_count);

    TokenList *tokens = &prompt->tokens;
    *tokens = (TokenList){ARENA_ARRAY(&call->arena, int32_t, frame_count + first.count + other.count), 0};
    append(tokens, frame->before.items, frame->before.count);
    append(tokens, first.items, first.count);
    prompt->scoring.has_second_type_start = frame->has_second_type;
    prompt->scoring.second_type_start = (int32_t)(tokens->count + frame->first_of_second_type);
    append(tokens, frame->between.items, frame->between.count);
    append(tokens, other.items, other.count);
    append(tokens, frame->after.items, frame->after.count);
}

bool pooled_finish_prompts(Call *call, const Json *body, Error *error)
{
    for (size_t i = 0; i < call->request.prompt_count; i++)
        prompt_ask_for_vector(&call->request.prompts[i]);
    if (call->request.is_streamed) {
        call->request.is_streamed = false;
        return error_set(error, ERROR_BAD_REQUEST, "stream is set, but %.*s does not stream.",
                         TEXT_ARGUMENTS(call->path));
    }
    return fields_read_routing(call, body, error);
}

int32_t pooled_width(const ServedModel *model)
{
    int32_t labels = model->config.encoder.pooling.label_count;
    return labels ? labels : model->config.hidden_width;
}

static void normalize(float *values, int32_t count)
{
    double squares = 0;
    for (int32_t i = 0; i < count; i++)
        squares += (double)values[i] * values[i];
    double length = fmax(sqrt(squares), 1e-12);
    for (int32_t i = 0; i < count; i++)
        values[i] = (float)(values[i] / length);
}

bool pooled_values(const Choice *choice, int32_t count, float *values)
{
    const PoolingConfig *pooling = &choice->model->config.encoder.pooling;
    const float *vector = choice_vector(choice, (size_t)count);
    if (!vector)
        return false;
    for (int32_t i = 0; i < count; i++)
        values[i] = pooling->applies_sigmoid ? 1 / (1 + expf(-vector[i])) : vector[i];
    if (pooling->normalizes || count < pooled_width(choice->model))
        normalize(values, count);
    return true;
}

void pooled_write_meta_info(JsonWriter *writer, const Choice *choice)
{
    json_begin_object(writer, "meta_info");
    json_write_text(writer, "id", choice->id);
    json_begin_object(writer, "finish_reason");
    json_write_string(writer, "type", choice_finish_name(choice));
    json_end_object(writer);
    json_write_integer(writer, "prompt_tokens", (int64_t)choice->prompt->tokens.count);
    json_write_integer(writer, "cached_tokens", choice->cached_tokens);
    json_write_real(writer, "e2e_latency", choice->seconds);
    json_end_object(writer);
}
