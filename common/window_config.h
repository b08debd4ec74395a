/* The layers of a model that attend within a sliding window. */
#pragma once

#include "common/error.h"
#include "common/json.h"
#include "common/limits.h"

typedef enum {
    WINDOW_NEVER,
    WINDOW_ALWAYS,     /* unless sliding_window is null */
    WINDOW_ON_REQUEST, /* with use_sliding_window, in the layers that are named */
    WINDOW_ON_SWITCH,  /* with use_sliding_window, in every layer */
    WINDOW_IF_GIVEN,
    WINDOW_ALTERNATING, /* in the layers that layer_types names, or else in every other one */
    WINDOW_PATTERNED,   /* likewise, or else in all but the last of each sliding_window_pattern */
} WindowRule;

typedef struct {
    int32_t tokens; /* the query's own included; 0 where every layer sees the whole context */
    bool is_in_layer[LAYERS_MAX];
} WindowConfig;

/* `window->tokens` holds the family's default, or 0 for the usual one. */
bool window_config_read(WindowConfig *window, WindowRule rule, const Json *model, int32_t layer_count, Error *error);
