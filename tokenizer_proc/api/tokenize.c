/* /tokenize and /detokenize. */
#include "tokenizer_proc/api/chat.h"
#include "tokenizer_proc/api/endpoints.h"
#include "tokenizer_proc/api/fields.h"
#include "tokenizer_proc/api/prompts.h"

static void write_tokenized(Call *call, const TokenList *lists, size_t count, bool is_batch)
{
    JsonWriter writer = {.out = &call->out};
    json_begin_object(&writer, NULL);
    if (is_batch) {
        json_begin_array(&writer, "tokens");
        for (size_t i = 0; i < count; i++)
            reply_write_tokens(&writer, NULL, lists[i].items, lists[i].count);
        json_end_array(&writer);
        json_begin_array(&writer, "count");
        for (size_t i = 0; i < count; i++)
            json_write_integer(&writer, NULL, (int64_t)lists[i].count);
        json_end_array(&writer);
    } else {
        reply_write_tokens(&writer, "tokens", lists->items, lists->count);
        json_write_integer(&writer, "count", (int64_t)lists->count);
    }
    json_write_integer(&writer, "max_model_len", call->model->config.context_tokens);
    json_end_object(&writer);
}

static bool tokenize_messages(Call *call, const Json *body, Error *error)
{
    TokenList tokens;
    if (!chat_tokenize(call, body, body, &tokens, error))
        return false;
    write_tokenized(call, &tokens, 1, false);
    return true;
}

static bool tokenize(Call *call, const Json *body, Error *error)
{
    const Json *prompt = json_get(body, "prompt");
    if (!prompt == !json_get(body, "messages"))
        return error_set(error, ERROR_BAD_REQUEST, "Exactly one of prompt and messages must be given.");
    if (!prompt)
        return tokenize_messages(call, body, error);

    TextList texts;
    bool adds_special_tokens = true;
    if (!fields_read_texts(call, prompt, "prompt", &texts, error) ||
        !json_field_bool(body, "add_special_tokens", &adds_special_tokens, error))
        return false;
    TokenList *lists = ARENA_ARRAY(&call->arena, TokenList, texts.count);
    for (size_t i = 0; i < texts.count; i++)
        if (!prompts_tokenize(call, texts.items[i], adds_special_tokens, &lists[i], error))
            return false;
    write_tokenized(call, lists, texts.count, json_kind(prompt) == JSON_ARRAY);
    return true;
}

const Endpoint tokenize_endpoint = {.dialect = DIALECT_OPENAI, .read = tokenize};

static bool write_decoded(JsonWriter *writer, Call *call, const Json *ids, bool skips_special_tokens, Error *error)
{
    TokenList tokens;
    if (!fields_require_kind(ids, "tokens", JSON_ARRAY, error) ||
        !fields_read_tokens(call, ids, "tokens", SIZE_MAX, &tokens, error))
        return false;
    TextBuffer text = {0};
    tokenizer_decode(call->model->tokenizer, tokens.items, tokens.count, skips_special_tokens, &text);
    json_write_text(writer, NULL, text_buffer_view(&text));
    text_buffer_release(&text);
    return true;
}

static bool detokenize(Call *call, const Json *body, Error *error)
{
    const Json *ids = json_get(body, "tokens");
    bool skips_special_tokens = true, is_batch = prompts_are_batch(ids);
    if (!served_model_require_tokenizer(call->model, "This route", error) ||
        !json_field_bool(body, "skip_special_tokens", &skips_special_tokens, error))
        return false;
    JsonWriter writer = {.out = &call->out};
    json_begin_object(&writer, NULL);
    json_write_key(&writer, TEXT("text"));
    if (is_batch)
        json_begin_array(&writer, NULL);
    for (size_t i = 0; i < (is_batch ? json_count(ids) : 1); i++)
        if (!write_decoded(&writer, call, is_batch ? json_at(ids, i) : ids, skips_special_tokens, error))
            return false;
    if (is_batch)
        json_end_array(&writer);
    json_end_object(&writer);
    return true;
}

const Endpoint detokenize_endpoint = {.dialect = DIALECT_OPENAI, .read = detokenize};
