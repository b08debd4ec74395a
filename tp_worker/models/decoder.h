/* The pre-norm decoder that Llama, Mistral, Qwen2 and Qwen3 share. They differ in their biases and in norms on the
 * heads, which ModelConfig spells out. */
#pragma once

#include "tp_worker/models/builder.h"

void decoder_record(Builder *b, const ModelConfig *config);
