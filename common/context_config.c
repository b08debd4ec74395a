#include "common/context_config.h"

#include "common/arithmetic.h"
#include "common/memory.h"

enum {
    CONTEXT_TOKENS_MAX = 1 << 24,
};

/* The sliding layers' embedding is not scaled, so the two reach as far as it does. */
static bool read_two_ropes(ModelConfig *config, RopeSource full, int32_t trained_tokens, Error *error)
{
    RopeSource sliding = {full.model, "rope_local_base_freq", NULL, json_get(full.parameters, "sliding_attention")};
    if (sliding.parameters || json_has(full.parameters, "full_attention"))
        full.parameters = json_get(full.parameters, "full_attention");
    if (!rope_config_read(&config->rope, full, config->head_width, trained_tokens, error) ||
        !rope_config_read(&config->window_rope, sliding, config->head_width, trained_tokens, error))
        return false;
    config->rope.default_tokens = config->window_rope.default_tokens;
    return true;
}

static bool read_rope(ModelConfig *config, const Family *family, const Json *model, int32_t trained_tokens,
                      Error *error)
{
    RopeSource source = {model, "rope_theta", json_get(model, "rope_scaling"), json_get(model, "rope_parameters")};
    if (config->window_rope.theta > 0)
        return read_two_ropes(config, source, trained_tokens, error);
    Json *usual = NULL;
    if (family->rope_scaling && !source.parameters && !source.scaling) {
        CHECK(json_parse(text_of(family->rope_scaling), &usual, error));
        source.scaling = usual;
    }
    bool ok = rope_config_read(&config->rope, source, config->head_width, trained_tokens, error);
    json_release(usual);
    return ok;
}

static bool read_stated_context(const Json *model, int32_t *tokens, Error *error)
{
    static const char *const KEYS[] = {"max_sequence_length", "seq_length", "max_seq_len", "model_max_length"};
    for (size_t i = 0; i < COUNT_OF(KEYS); i++)
        if (json_get(model, KEYS[i]))
            return json_field_int32(model, KEYS[i], 2, INT32_MAX, tokens, error);
    return true;
}

static bool allows_longer_context(void)
{
    const char *value = getenv("SGLANG_ALLOW_OVERWRITE_LONGER_CONTEXT_LEN");
    return value && (strcmp(value, "1") == 0 || strcasecmp(value, "true") == 0);
}

bool context_config_read(ModelConfig *config, const Family *family, const Json *model, int32_t asked_tokens,
                         Error *error)
{
    int32_t trained = family->trained_tokens;
    if (!json_field_int32(model, "max_position_embeddings", 2, INT32_MAX, &trained, error) ||
        !read_rope(config, family, model, trained, error) ||
        !window_config_read(&config->window, family->window, model, config->layer_count, error))
        return false;
    int32_t own = config->rope.default_tokens;
    if (!read_stated_context(model, &own, error))
        return false;

    int32_t longest = allows_longer_context() ? INT32_MAX : MAX(own, config->rope.longest_tokens);
    longest = MIN(longest, CONTEXT_TOKENS_MAX);
    if (asked_tokens > longest)
        return error_set(error, ERROR_BAD_REQUEST,
                         "--context-length %d is longer than the model's own (%d tokens). Raise "
                         "max_position_embeddings with --json-model-override-args to go past it.",
                         asked_tokens, longest);
    config->context_tokens = asked_tokens > 0 ? asked_tokens : MIN(own, CONTEXT_TOKENS_MAX);
    if (config->window.tokens >= config->context_tokens)
        config->window.tokens = 0;
    return true;
}
