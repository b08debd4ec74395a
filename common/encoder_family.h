/* The architectures that are more than a decoder of text, or other than one. Each is read in two parts: what is its
 * own goes to an EncoderConfig, and the rest is restated as the config.json of a decoder with the same shapes. */
#pragma once

#include "common/model_config.h"

typedef struct EncoderFamily EncoderFamily;

/* NULL for any other architecture. */
const EncoderFamily *encoder_family_find(const Json *model);
void encoder_family_list(TextBuffer *names);

/* Rewrites `model`, which is then to be read as a decoder's. */
bool encoder_family_restate(const EncoderFamily *family, Json *model, EncoderConfig *encoder, Error *error);

/* After that reading: names the model, reads the folder's other files, and refuses the flags that it cannot be served
 * with. A plain decoder comes here too, with no family, since it may be served as an embedder. */
bool encoder_family_complete(const EncoderFamily *family, ModelConfig *config, const Json *model, const char *folder,
                             const Options *options, Error *error);
