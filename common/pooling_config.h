/* How a model's rows become one vector, from the files that sentence-transformers keeps beside config.json. */
#pragma once

#include "common/encoder_config.h"
#include "common/json.h"

/* A model embeds if it `must_embed` or has a pooling module. Without that module, an encoder takes the mean of its rows
 * and a decoder its last, and both normalize. `model` is config.json. */
bool pooling_config_read_embedder(EncoderConfig *encoder, const Json *model, const char *folder, bool must_embed,
                                  Error *error);
bool pooling_config_read_classifier(PoolingConfig *pooling, const Json *model, const char *folder, Error *error);
