#include "common/window_config.h"

enum {
    USUAL_TOKENS = 4096,
    USUAL_PATTERN_LAYERS = 6,
    USUAL_FULL_LAYERS = 28,
};

static bool read_layer_types(WindowConfig *window, const Json *types, int32_t layer_count, Error *error)
{
    /* A longer list lets an override cut num_hidden_layers alone. */
    if (json_kind(types) != JSON_ARRAY || json_count(types) < (size_t)layer_count)
        return error_set(error, ERROR_BAD_REQUEST, "layer_types must be a list with an entry for each of %d layers.",
                         layer_count);
    for (int32_t layer = 0; layer < layer_count; layer++) {
        Text type = json_text(json_at(types, (size_t)layer));
        window->is_in_layer[layer] = text_is(type, "sliding_attention");
        if (!window->is_in_layer[layer] && !text_is(type, "full_attention"))
            return error_set(error, ERROR_UNSUPPORTED,
                             "The layer type \"%.*s\" is not supported. These are: full_attention and "
                             "sliding_attention.",
                             TEXT_ARGUMENTS(type));
    }
    return true;
}

static bool read_layers(WindowConfig *window, WindowRule rule, const Json *model, int32_t layer_count, Error *error)
{
    bool has_pattern = rule == WINDOW_ALTERNATING || rule == WINDOW_PATTERNED;
    const Json *types = json_get(model, "layer_types");
    if (types && (has_pattern || rule == WINDOW_ON_REQUEST))
        return read_layer_types(window, types, layer_count, error);
    int32_t period = rule == WINDOW_PATTERNED ? USUAL_PATTERN_LAYERS : 2;
    int32_t full_layers = rule == WINDOW_ON_REQUEST ? USUAL_FULL_LAYERS : 0;
    if ((rule == WINDOW_PATTERNED &&
         !json_field_int32(model, "sliding_window_pattern", 1, INT32_MAX, &period, error)) ||
        (rule == WINDOW_ON_REQUEST && !json_field_int32(model, "max_window_layers", 0, INT32_MAX, &full_layers, error)))
        return false;
    for (int32_t layer = full_layers; layer < layer_count; layer++)
        window->is_in_layer[layer] = !has_pattern || (layer + 1) % period != 0;
    return true;
}

bool window_config_read(WindowConfig *window, WindowRule rule, const Json *model, int32_t layer_count, Error *error)
{
    int32_t tokens = window->tokens ? window->tokens : USUAL_TOKENS;
    if (rule == WINDOW_IF_GIVEN || json_has(model, "sliding_window"))
        tokens = 0;
    *window = (WindowConfig){0};
    bool has_switch = rule == WINDOW_ON_REQUEST || rule == WINDOW_ON_SWITCH;
    bool slides = rule != WINDOW_NEVER && !has_switch;
    if (has_switch && !json_field_bool(model, "use_sliding_window", &slides, error))
        return false;
    if (slides && (!json_field_int32(model, "sliding_window", 2, INT32_MAX, &tokens, error) ||
                   !read_layers(window, rule, model, layer_count, error)))
        return false;
    for (int32_t layer = 0; layer < layer_count; layer++)
        if (window->is_in_layer[layer])
            window->tokens = tokens;
    return true;
}
