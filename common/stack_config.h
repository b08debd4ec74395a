/* Reading the shape of an encoder's layers, whose keys differ from family to family. */
#pragma once

#include "common/encoder_config.h"
#include "common/json.h"

typedef struct {
    const char *layer_count;
    const char *width;
    const char *mlp_width;
    const char *heads;
    const char *nonlinearity; /* NULL where it is not one of Nonlinearity */
} StackKeys;

extern const StackKeys usual_stack_keys;

/* `stack` holds the family's defaults. */
bool stack_config_read(StackConfig *stack, const Json *model, const StackKeys *keys, Error *error);
