/* The pre-norm decoder that Llama, Mistral, Mixtral, Qwen2 and Qwen3 share. They differ in their biases, in norms on
 * the heads and in experts, which ModelConfig spells out. */
#pragma once

#include "tp_worker/models/builder.h"

void decoder_record(Builder *b, const ModelConfig *config);
