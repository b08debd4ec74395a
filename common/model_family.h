/* The families of models that are served, and what each takes for granted where config.json is silent. */
#pragma once

#include "common/model_config.h"

typedef enum {
    WINDOW_NEVER,
    WINDOW_ALWAYS,     /* unless sliding_window is null */
    WINDOW_ON_REQUEST, /* with use_sliding_window, in the layers that are named */
    WINDOW_ON_SWITCH,  /* with use_sliding_window, in every layer */
    WINDOW_IF_GIVEN,
} WindowRule;

/* The defaults are those of the family's class in Transformers. A 0 is Llama's, or is worked out from other sizes. */
typedef struct {
    ModelConfig defaults;
    int32_t trained_tokens;
    int32_t eos_token; /* -1 for none */
    bool reads_attention_bias;
    bool reads_mlp_bias;
    bool has_latent;
    WindowRule window;
} Family;

/* By `architectures`, or else by `model_type`. The refusal lists the families that there are. */
const Family *model_family_find(const Json *model, Error *error);
