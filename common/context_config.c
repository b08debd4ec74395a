#include "common/context_config.h"

#include "common/arithmetic.h"
#include "common/memory.h"

enum {
    CONTEXT_TOKENS_MAX = 1 << 24,
    DEFAULT_WINDOW_TOKENS = 4096,
};

static bool read_whether_layers_slide(const ModelConfig *config, const Json *model, bool *slides, Error *error)
{
    bool requested = false;
    int32_t full_layers = 28;
    if (!json_field_bool(model, "use_sliding_window", &requested, error) ||
        !json_field_int32(model, "max_window_layers", 0, INT32_MAX, &full_layers, error))
        return false;
    const Json *types = json_get(model, "layer_types");
    bool named = !types && full_layers < config->layer_count;
    for (size_t i = 0; i < json_count(types); i++)
        named |= text_is(json_text(json_at(types, i)), "sliding_attention");
    *slides = requested && named;
    return true;
}

/* `*window_tokens` is INT32_MAX where no layer slides. */
static bool read_window(const ModelConfig *config, const Family *family, const Json *model, int32_t *window_tokens,
                        Error *error)
{
    bool slides =
        family->window == WINDOW_ALWAYS || (family->window == WINDOW_IF_GIVEN && json_has(model, "sliding_window"));
    if (family->window == WINDOW_ON_SWITCH && !json_field_bool(model, "use_sliding_window", &slides, error))
        return false;
    if (family->window == WINDOW_ON_REQUEST && !read_whether_layers_slide(config, model, &slides, error))
        return false;
    *window_tokens = slides && !json_has(model, "sliding_window") ? DEFAULT_WINDOW_TOKENS : INT32_MAX;
    return !slides || json_field_int32(model, "sliding_window", 2, INT32_MAX, window_tokens, error);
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

/* Within one window, sliding attention is full attention. So such a model is served exactly, up to that length. */
bool context_config_read(ModelConfig *config, const Family *family, const Json *model, int32_t asked_tokens,
                         Error *error)
{
    int32_t trained = family->trained_tokens, window;
    if (!json_field_int32(model, "max_position_embeddings", 2, INT32_MAX, &trained, error) ||
        !rope_config_read(&config->rope, model, config->head_width, trained, error) ||
        !read_window(config, family, model, &window, error))
        return false;
    int32_t own = config->rope.default_tokens;
    if (!read_stated_context(model, &own, error))
        return false;

    int32_t longest = allows_longer_context() ? INT32_MAX : MAX(own, config->rope.longest_tokens);
    longest = MIN(longest, CONTEXT_TOKENS_MAX);
    if (asked_tokens > window)
        return error_set(error, ERROR_UNSUPPORTED,
                         "--context-length %d is longer than the model's sliding_window (%d tokens), and attention "
                         "past the window is not supported.",
                         asked_tokens, window);
    if (asked_tokens > longest)
        return error_set(error, ERROR_BAD_REQUEST,
                         "--context-length %d is longer than the model's own (%d tokens). Raise "
                         "max_position_embeddings with --json-model-override-args to go past it.",
                         asked_tokens, longest);
    config->window_tokens = asked_tokens <= 0 && window < own ? window : 0;
    config->context_tokens = asked_tokens > 0 ? asked_tokens : MIN(MIN(own, window), CONTEXT_TOKENS_MAX);
    return true;
}
