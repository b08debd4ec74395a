/* A model's tower for images, and how images are prepared for it. */
#pragma once

#include "common/encoder_config.h"
#include "common/json.h"

/* `model` is the whole of config.json. */
bool vision_config_read_idefics3(EncoderConfig *encoder, const Json *model, Error *error);
bool vision_config_read_qwen(EncoderConfig *encoder, const Json *model, Error *error);

/* After one of those: reads the image_processor of processor_config.json, or else preprocessor_config.json. */
bool vision_config_load_processor(EncoderConfig *encoder, const char *folder, int32_t context_tokens, Error *error);
