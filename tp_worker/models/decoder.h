/* The pre-norm decoder that every family shares. They differ in their biases, in norms on the heads, in a latent and in
 * experts, which ModelConfig spells out. */
#pragma once

#include "tp_worker/models/layers.h"

/* What is worked out once a step, for all the layers. */
typedef struct {
    const Tensor *angles;
    const Tensor *window_angles;
    const Tensor *block_mask;
} Positions;

void decoder_record(Builder *b, const ModelConfig *config);

/* For drafts: all of that but the head; or the layers alone from `first_layer` on, given the first one's input. */
ModelEnds decoder_forward(Builder *b, const ModelConfig *config);
Positions decoder_positions(Builder *b, const ModelConfig *config);
void decoder_layers(Builder *b, const ModelConfig *config, int32_t first_layer, Stream *stream, Positions positions);
