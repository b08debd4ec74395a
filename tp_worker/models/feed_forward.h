/* The second half of a decoder layer: a gated MLP, or a mixture of such experts. */
#pragma once

#include "tp_worker/models/layers.h"

/* Reads `stream->normed`, and adds the result to the stream. It enters the scope of `layer`. */
void feed_forward(Builder *b, const ModelConfig *config, int32_t layer, Stream *stream, Norm own_norm, Norm next_norm);
