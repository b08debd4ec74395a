#include "tokenizer_proc/api/fields.h"

#include <inttypes.h>
#include <math.h>

#include "common/json_size.h"
#include "tokenizer_proc/api/bootstrap.h"
#include "tokenizer_proc/limits.h"

bool fields_parse_body(Text text, Json **body, Error *error)
{
    static const Text byte_order_mark = {"\xef\xbb\xbf", 3};
    *body = NULL;
    if (text.length == 0)
        text = TEXT("{}");
    if (text_starts_with(text, byte_order_mark))
        text = text_slice(text, byte_order_mark.length, text.length);
    return json_size_add(&(JsonSize){0}, text, "The body", error) && json_parse(text, body, error) &&
           fields_require_kind(*body, "The body", JSON_OBJECT, error);
}

bool fields_is_set(const Json *value)
{
    switch (json_kind(value)) {
    case JSON_NULL:
        return false;
    case JSON_BOOL:
        return json_is_true(value);
    case JSON_STRING:
        return json_text(value).length > 0;
    case JSON_OBJECT:
        return json_count(value) > 0;
    case JSON_ARRAY:
        for (size_t i = 0; i < json_count(value); i++)
            if (fields_is_set(json_at(value, i)))
                return true;
        return false;
    default:
        return true;
    }
}

bool fields_refuse_unsupported(const Json *body, Error *error)
{
    static const struct {
        const char *key;
        const char *feature;
    } unsupported[] = {
        {"video_data", "video"},
        {"audio", "audio as output"},
        {"input_embeds", "embeddings as input"},
        {"custom_logit_processor", "logit processors written in Python"},
        {"session_params", "sessions"},
        {"return_routed_experts", "reporting the experts that tokens chose"},
        {"return_sampling_mask", "reporting the sampling mask"},
        {"return_meta_info", "meta_info outside /generate"},
        {"max_thinking_tokens", "a budget for reasoning"},
        {"suffix", "filling in the middle"},
        {"functions", "the older form of tools"},
        {"background", "background responses"},
        {"conversation", "stored conversations"},
    };
    for (size_t i = 0; i < COUNT_OF(unsupported); i++)
        if (fields_is_set(json_get(body, unsupported[i].key)))
            return error_set(error, ERROR_UNSUPPORTED, "%s is set, but Sluice does not support %s.", unsupported[i].key,
                             unsupported[i].feature);
    return true;
}

bool fields_require_kind(const Json *value, const char *key, JsonType kind, Error *error)
{
    static const char *const names[] = {[JSON_BOOL] = "true or false",
                                        [JSON_STRING] = "a string",
                                        [JSON_ARRAY] = "an array",
                                        [JSON_OBJECT] = "an object"};
    return json_kind(value) == kind ||
           error_set(error, ERROR_BAD_REQUEST, "%s must be %s, not %s.", key, names[kind], json_kind_name(value));
}

bool fields_read_bool(const Json *value, const char *key, bool *flag, Error *error)
{
    if (value)
        *flag = json_is_true(value);
    return !value || fields_require_kind(value, key, JSON_BOOL, error);
}

bool fields_read_integer(const Json *value, const char *key, int64_t lowest, int64_t highest, int64_t *integer,
                         Error *error)
{
    if (!value)
        return true;
    double number = json_number(value);
    bool is_whole_real = json_kind(value) == JSON_REAL && number == floor(number) && fabs(number) < 0x1p63;
    if (json_kind(value) != JSON_INTEGER && !is_whole_real)
        return error_set(error, ERROR_BAD_REQUEST, "%s must be an integer, not %s.", key, json_kind_name(value));
    int64_t whole = is_whole_real ? (int64_t)number : json_integer(value);
    if (whole < lowest && highest == INT64_MAX)
        return error_set(error, ERROR_BAD_REQUEST, "%s must be at least %" PRId64 ", got %" PRId64 ".", key, lowest,
                         whole);
    if (whole < lowest || whole > highest)
        return error_set(error, ERROR_BAD_REQUEST, "%s must be between %" PRId64 " and %" PRId64 ", got %" PRId64 ".",
                         key, lowest, highest, whole);
    *integer = whole;
    return true;
}

bool fields_read_name(Call *call, const Json *value, const char *key, Text *name, Error *error)
{
    if (!value)
        return true;
    if (!fields_require_kind(value, key, JSON_STRING, error))
        return false;
    if (json_text(value).length > NAME_BYTES_MAX)
        return error_set(error, ERROR_BAD_REQUEST, "%s has %zu bytes; the limit is %d.", key, json_text(value).length,
                         NAME_BYTES_MAX);
    *name = arena_text(&call->arena, json_text(value));
    return true;
}

bool fields_read_tokens(Call *call, const Json *value, const char *key, size_t count_max, TokenList *tokens,
                        Error *error)
{
    if (!value)
        return true;
    if (!fields_require_kind(value, key, JSON_ARRAY, error))
        return false;
    size_t count = json_count(value);
    if (count > count_max)
        return error_set(error, ERROR_BAD_REQUEST, "%s has %zu ids; the limit is %zu.", key, count, count_max);

    int32_t vocabulary_size = call->model->config.vocabulary_size;
    *tokens = (TokenList){ARENA_ARRAY(&call->arena, int32_t, count), count};
    for (size_t i = 0; i < count; i++) {
        const Json *item = json_at(value, i);
        int64_t token = json_integer(item);
        if (json_kind(item) != JSON_INTEGER)
            return error_set(error, ERROR_BAD_REQUEST, "%s[%zu] must be a token id, not %s.", key, i,
                             json_kind_name(item));
        if (token < 0 || token >= vocabulary_size)
            return error_set(error, ERROR_BAD_REQUEST,
                             "%s[%zu] is %" PRId64 ", which is outside the model's vocabulary of %d tokens.", key, i,
                             token, vocabulary_size);
        tokens->items[i] = (int32_t)token;
    }
    return true;
}

bool fields_read_texts(Call *call, const Json *value, const char *key, TextList *texts, Error *error)
{
    if (!value)
        return true;
    bool is_list = json_kind(value) == JSON_ARRAY;
    size_t count = is_list ? json_count(value) : 1;
    *texts = (TextList){ARENA_ARRAY(&call->arena, Text, count), count};
    for (size_t i = 0; i < count; i++) {
        const Json *item = is_list ? json_at(value, i) : value;
        if (json_kind(item) != JSON_STRING)
            return error_set(error, ERROR_BAD_REQUEST, "%s must be a string or an array of strings, but holds %s.", key,
                             json_kind_name(item));
        texts->items[i] = arena_text(&call->arena, json_text(item));
    }
    return true;
}

bool fields_pick(const Call *call, const Json *body, const char *key, size_t prompt, const Json **value, Error *error)
{
    *value = json_get(body, key);
    if (json_kind(*value) != JSON_ARRAY)
        return true;
    if (json_count(*value) != call->request.prompt_count)
        return error_set(error, ERROR_BAD_REQUEST, "%s has %zu values for %zu prompts.", key, json_count(*value),
                         call->request.prompt_count);
    *value = json_at(*value, prompt);
    return true;
}

static bool pick_name(Call *call, const Json *body, const char *key, size_t prompt, Text *name, Error *error)
{
    const Json *value;
    return fields_pick(call, body, key, prompt, &value, error) && fields_read_name(call, value, key, name, error);
}

static bool read_cache_salt(Call *call, const Json *body, size_t index, Error *error)
{
    Text salt = TEXT(""), extra = TEXT("");
    if (!pick_name(call, body, "cache_salt", index, &salt, error) ||
        !pick_name(call, body, "extra_key", index, &extra, error))
        return false;
    if (salt.length + extra.length == 0)
        return true;
    /* The length keeps "ab" and "c" apart from "a" and "bc". */
    TextBuffer joined = {0};
    text_buffer_format(&joined, "%zu:", salt.length);
    text_buffer_append(&joined, salt);
    text_buffer_append(&joined, extra);
    call->request.prompts[index].cache_salt = arena_text(&call->arena, text_buffer_view(&joined));
    text_buffer_release(&joined);
    return true;
}

static bool read_placement(Call *call, const Json *body, size_t index, Error *error)
{
    Prompt *prompt = &call->request.prompts[index];
    const char *rank_key = json_get(body, "routed_dp_rank") ? "routed_dp_rank" : "data_parallel_rank";
    const Json *priority, *rank;
    int64_t replica = -1;
    bool ok = fields_pick(call, body, "priority", index, &priority, error) &&
              fields_read_integer(priority, "priority", INT64_MIN + 1, INT64_MAX, &prompt->priority, error) &&
              fields_pick(call, body, rank_key, index, &rank, error) &&
              fields_read_integer(rank, rank_key, 0, call->model->replica_count - 1, &replica, error);
    prompt->replica = (int32_t)replica;
    return ok;
}

bool fields_read_routing(Call *call, const Json *body, Error *error)
{
    Request *request = &call->request;
    const Json *rid = json_get(body, "rid");
    bool names_each = json_kind(rid) == JSON_ARRAY;
    request->is_named_by_client = fields_is_set(rid);
    if (!names_each && !fields_read_name(call, rid, "rid", &request->id, error))
        return false;
    for (size_t i = 0; i < request->prompt_count; i++)
        if ((names_each && !pick_name(call, body, "rid", i, &request->prompts[i].id, error)) ||
            !read_cache_salt(call, body, i, error) || !read_placement(call, body, i, error))
            return false;
    return bootstrap_read(call, body, error);
}
