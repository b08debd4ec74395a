/* The pre-norm decoder that every family shares. They differ in their biases, in norms on the heads, in a latent and in
 * experts, which ModelConfig spells out. */
#pragma once

#include "tp_worker/models/builder.h"

void decoder_record(Builder *b, const ModelConfig *config);
