/* What a model folder says of generating: the tokens that end a reply, and the sampling defaults. */
#pragma once

#include "common/model_config.h"

/* Adds the end tokens of config.json, or `family_token` (-1 for none) where it has no such key. */
bool generation_config_read_eos(ModelConfig *config, const Json *model, int32_t family_token, Error *error);

/* Reads generation_config.json, which need not exist. */
bool generation_config_load(ModelConfig *config, const char *path, Error *error);
