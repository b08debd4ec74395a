#include "tokenizer_proc/api/prompts.h"

#include "tokenizer_proc/api/fields.h"
#include "tokenizer_proc/limits.h"

enum {
    SAMPLED_BYTES_PER_TOKEN = 16, /* four times what prose takes */
};

/* Tokenizing the largest body takes many seconds, so a text that is unlikely to fit is first judged by ever longer
 * starts of it. A cut changes only the few tokens around it, and the margin is a whole context. */
static bool check_start_of_prompt(const Call *call, Text text, Error *error)
{
    const ServedModel *model = call->model;
    if (text.length <= SMALL_REQUEST_BYTES || !call->endpoint->write_reply || model->options->allow_auto_truncate)
        return true;
    size_t context_tokens = (size_t)model->config.context_tokens;
    for (size_t bytes = SAMPLED_BYTES_PER_TOKEN * context_tokens; 2 * bytes < text.length; bytes *= 4) {
        size_t end = bytes;
        while (end > 0 && (text.bytes[end] & 0xc0) == 0x80)
            end--;
        TokenIds ids = {0};
        bool ok = tokenizer_encode(model->tokenizer, text_slice(text, 0, end), false, &ids, error);
        free(ids.items);
        if (!ok)
            return false;
        if (ids.count > 2 * context_tokens)
            return error_set(error, ERROR_BAD_REQUEST,
                             "The input (over %zu tokens) is longer than the model's context length (%zu tokens).",
                             2 * context_tokens, context_tokens);
    }
    return true;
}

bool prompts_tokenize(Call *call, Text text, bool add_special_tokens, TokenList *tokens, Error *error)
{
    TokenIds ids = {0};
    bool ok = served_model_require_tokenizer(call->model, "Text as input", error) &&
              check_start_of_prompt(call, text, error) &&
              tokenizer_encode(call->model->tokenizer, text, add_special_tokens, &ids, error);
    if (ok)
        *tokens = (TokenList){arena_copy(&call->arena, ids.items, ids.count * sizeof *ids.items), ids.count};
    free(ids.items);
    return ok;
}

bool prompts_are_batch(const Json *prompts)
{
    JsonType first = json_kind(json_at(prompts, 0));
    return first == JSON_STRING || first == JSON_ARRAY;
}

bool prompts_add(Call *call, size_t count, const char *key, Error *error)
{
    if (count > SEQUENCES_MAX)
        return error_set(error, ERROR_BAD_REQUEST, "%s has %zu prompts; the limit is %d.", key, count, SEQUENCES_MAX);
    call->request.prompts = ARENA_ARRAY(&call->arena, Prompt, count);
    call->request.prompt_count = count;
    for (size_t i = 0; i < count; i++)
        call->request.prompts[i] = prompt_default();
    return true;
}

bool prompts_check_length(const Call *call, size_t index, Error *error)
{
    return request_check_length(&call->request.prompts[index], call->model, error) ||
           (call->request.prompt_count > 1 && error_prefix(error, "Prompt %zu", index));
}

static bool read_prompt(Call *call, const Json *value, const char *key, PromptTokenizer *tokenize, Prompt *prompt,
                        Error *error)
{
    if (json_kind(value) == JSON_STRING)
        return tokenize(call, json_text(value), prompt, error);
    if (json_kind(value) == JSON_ARRAY)
        return fields_read_tokens(call, value, key, SIZE_MAX, &prompt->tokens, error);
    return error_set(error, ERROR_BAD_REQUEST,
                     "%s must be a string, an array of token ids or an array of those, not %s.", key,
                     json_kind_name(value));
}

bool prompts_read_with(Call *call, const Json *prompts, const char *key, PromptTokenizer *tokenize, Error *error)
{
    bool is_batch = prompts_are_batch(prompts);
    if (!prompts_add(call, is_batch ? json_count(prompts) : 1, key, error))
        return false;
    for (size_t i = 0; i < call->request.prompt_count; i++) {
        if (!read_prompt(call, is_batch ? json_at(prompts, i) : prompts, key, tokenize, &call->request.prompts[i],
                         error))
            return is_batch && error_prefix(error, "Prompt %zu", i);
        if (!prompts_check_length(call, i, error))
            return false;
    }
    return true;
}

static bool tokenize_plainly(Call *call, Text text, Prompt *prompt, Error *error)
{
    return prompts_tokenize(call, text, true, &prompt->tokens, error);
}

bool prompts_read(Call *call, const Json *prompts, const char *key, Error *error)
{
    return prompts_read_with(call, prompts, key, tokenize_plainly, error);
}
