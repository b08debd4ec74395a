/* The families of models that are served, and what each takes for granted where config.json is silent. */
#pragma once

#include "common/model_config.h"

/* The defaults are those of the family's class in Transformers. A 0 is Llama's, or is worked out from other sizes. */
typedef struct {
    ModelConfig defaults;
    int32_t trained_tokens;
    int32_t eos_token; /* -1 for none */
    bool reads_attention_bias;
    bool reads_mlp_bias;
    bool has_latent;
    WindowRule window;
    const char *rope_scaling; /* as JSON, for a config.json that says nothing of it */
} Family;

/* By `architectures`, or else by `model_type`. The refusal lists the families that there are. */
const Family *model_family_find(const Json *model, Error *error);
