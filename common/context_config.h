/* How far a model sees: its rotary embedding, its sliding windows, and the context length to serve. */
#pragma once

#include "common/model_family.h"

/* The shapes must have been read. `asked_tokens` is --context-length, or 0. */
bool context_config_read(ModelConfig *config, const Family *family, const Json *model, int32_t asked_tokens,
                         Error *error);
