#include "common/generation_config.h"

#include <math.h>

#include "common/arithmetic.h"
#include "common/file.h"

/* An id outside the vocabulary is never drawn, and so ends nothing. */
static bool add_eos_token(ModelConfig *config, int64_t token, Error *error)
{
    if (token < 0 || token >= config->vocabulary_size)
        return true;
    for (int32_t i = 0; i < config->eos_token_count; i++)
        if (config->eos_tokens[i] == token)
            return true;
    if (config->eos_token_count == EOS_TOKENS_MAX)
        return error_set(error, ERROR_UNSUPPORTED, "eos_token_id names more than %d tokens.", EOS_TOKENS_MAX);
    config->eos_tokens[config->eos_token_count++] = (int32_t)token;
    return true;
}

static bool read_eos_tokens(ModelConfig *config, const Json *file, Error *error)
{
    const Json *field = json_get(file, "eos_token_id");
    bool is_list = json_kind(field) == JSON_ARRAY;
    size_t count = is_list ? json_count(field) : field != NULL;
    for (size_t i = 0; i < count; i++) {
        const Json *token = is_list ? json_at(field, i) : field;
        if (json_kind(token) != JSON_INTEGER)
            return error_set(error, ERROR_BAD_REQUEST, "eos_token_id must be an integer or a list of them, got %s.",
                             json_kind_name(token));
        if (!add_eos_token(config, json_integer(token), error))
            return false;
    }
    return true;
}

bool generation_config_read_eos(ModelConfig *config, const Json *model, int32_t family_token, Error *error)
{
    return json_has(model, "eos_token_id") ? read_eos_tokens(config, model, error)
                                           : add_eos_token(config, family_token, error);
}

static bool read_bounded(const Json *file, const char *key, double highest, double *value, Error *error)
{
    if (!json_field_real(file, key, value, error))
        return false;
    if (*value < 0 || *value > highest)
        return error_set(error, ERROR_BAD_REQUEST, "%s must be between 0 and %g, got %g.", key, highest, *value);
    return true;
}

static bool read_generation(ModelConfig *config, const Json *file, Error *error)
{
    SamplingDefaults *sampling = &config->sampling;
    *sampling = (SamplingDefaults){.temperature = 1, .top_p = 1, .repetition_penalty = 1};
    if (!read_eos_tokens(config, file, error) ||
        !read_bounded(file, "temperature", INFINITY, &sampling->temperature, error) ||
        !json_field_int32(file, "top_k", -1, INT32_MAX, &sampling->top_k, error) ||
        !read_bounded(file, "top_p", 1, &sampling->top_p, error) ||
        !read_bounded(file, "min_p", 1, &sampling->min_p, error) ||
        !read_bounded(file, "repetition_penalty", INFINITY, &sampling->repetition_penalty, error))
        return false;
    sampling->top_k = MAX(sampling->top_k, 0);
    return true;
}

bool generation_config_load(ModelConfig *config, const char *path, Error *error)
{
    Json *file = NULL;
    bool ok = (!file_exists(path) || json_parse_file(path, &file, error)) &&
              (read_generation(config, file, error) || error_prefix(error, "%s", path));
    json_release(file);
    return ok;
}
