/* Multi-head latent attention, as in DeepSeek-V2 (DeepSeek-AI, 2024). A token's keys and values, for all heads, are
 * linear in one short latent. Only that is cached, beside one rotated key that the heads share. */
#pragma once

#include "tp_worker/models/layers.h"

AttentionSpec latent_attention_spec(const Builder *b, const ModelConfig *config);

/* Returns this rank's heads, side by side. Every rank computes and caches the whole latent. */
const Tensor *latent_attention(Builder *b, const ModelConfig *config, Normed in, const Tensor *angles,
                               const Tensor *mask_bits);
