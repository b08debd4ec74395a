/* What a model folder says of its model: config.json with --json-model-override-args laid over it, and
 * generation_config.json. Keys that are left out take the defaults of the family's class in Transformers.
 *
 * The result is plain data, with nothing to release. Whatever Sluice cannot serve is refused here, by name. */
#pragma once

#include <stdint.h>

#include "common/dtype.h"
#include "common/encoder_config.h"
#include "common/error.h"
#include "common/expert_config.h"
#include "common/latent_config.h"
#include "common/mask_config.h"
#include "common/options.h"
#include "common/quantization_config.h"
#include "common/rope_config.h"
#include "common/window_config.h"

enum {
    EOS_TOKENS_MAX = 64,
};

/* From generation_config.json. What it leaves out is neutral. */
typedef struct {
    double temperature;
    int32_t top_k; /* 0 keeps all */
    double top_p;
    double min_p;
    double repetition_penalty;
} SamplingDefaults;

typedef struct {
    const char *architecture; /* "LlamaForCausalLM"; static, like the next */
    const char *model_type;   /* "llama" */
    DType dtype;              /* to serve in: --dtype, or else the checkpoint's own */
    QuantizationConfig quantization;

    int32_t vocabulary_size; /* rows of the embedding: every token id is below it */
    int32_t context_tokens;  /* to serve: --context-length, or else the model's own */

    int32_t layer_count;
    int32_t draft_layer_count; /* for multi-token prediction: stored after the others, and not served */
    int32_t hidden_width;
    int32_t mlp_width;
    int32_t query_heads;
    int32_t kv_heads;
    int32_t head_width;
    float norm_epsilon;
    bool has_qkv_bias;
    bool has_output_bias;
    bool has_mlp_bias;
    bool has_head_norms;
    bool ties_embeddings;
    bool has_sinks;
    bool has_post_norms;    /* each half of a layer norms its result before it joins the stream */
    bool has_offset_norms;  /* a norm multiplies by 1 + its weight */
    bool scales_embeddings; /* by the root of the hidden width */
    bool uses_gelu;         /* its tanh form, in place of SiLU */
    double score_divisor;   /* scores are divided by its root; 0 for the head's width */
    double score_cap;       /* both are soft, and 0 for none */
    double logit_cap;
    MaskConfig mask;
    WindowConfig window;
    RopeConfig rope;
    RopeConfig window_rope; /* of the layers in `window`, if it has a theta */
    IndexerConfig indexer;
    LatentConfig latent; /* with one, the single KV head is the rotated key that all heads share */
    ExpertConfig experts;
    int32_t expert_parts; /* --ep */
    EncoderConfig encoder;

    int32_t eos_tokens[EOS_TOKENS_MAX]; /* from both files, each once, all inside the vocabulary */
    int32_t eos_token_count;
    SamplingDefaults sampling;
} ModelConfig;

/* Reads json_model_override_args, context_length, dtype, ep_size and the quantization flags from `options`. It logs
 * nothing. */
bool model_config_load(ModelConfig *config, const char *folder, const Options *options, Error *error);
