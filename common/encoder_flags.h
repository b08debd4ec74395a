/* The flags that a model with an EncoderConfig cannot be served with. */
#pragma once

#include "common/model_config.h"

bool encoder_flags_check(const ModelConfig *config, const Options *options, Error *error);
