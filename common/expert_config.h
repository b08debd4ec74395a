/* The mixture-of-experts part of config.json. */
#pragma once

#include <stdint.h>

#include "common/error.h"
#include "common/json.h"
#include "common/limits.h"

enum {
    EXPERTS_MAX = 512,
    EXPERT_GROUPS_MAX = 32,
    EXPERTS_PER_TOKEN_MAX = 32, /* routed and shared together */
};

/* Whose keys, defaults and tensor names a model has. */
typedef enum {
    EXPERTS_NONE,
    EXPERTS_MIXTRAL,
    EXPERTS_QWEN3,
    EXPERTS_DEEPSEEK_V2,
    EXPERTS_DEEPSEEK_V3,
    EXPERTS_GPT_OSS,
} ExpertStyle;

/* How a token's router logits choose experts and weigh them. An expert's score is the softmax or the sigmoid of its
 * logit, and its rank is its score plus any correction bias. The experts form equal runs, called groups. The best
 * `chosen` of the best `kept_groups` groups are taken, and ties go to the lower number. A weight is a score, divided by
 * the sum of the chosen scores if `renormalizes`, times `scale`. */
typedef struct {
    int32_t experts;
    int32_t chosen;
    int32_t groups;
    int32_t kept_groups;
    bool ranks_groups_by_two; /* by the sum of a group's best two ranks, not by its best */
    bool uses_sigmoid;
    bool renormalizes;
    float scale;
} Routing;

/* All zero for a dense model. */
typedef struct {
    ExpertStyle style;
    Routing routing;
    bool has_correction_bias;
    int32_t width;        /* of one expert's inner layer */
    int32_t shared_count; /* experts of that width which every token takes, with a weight of 1 */
    double gate_limit;    /* gpt-oss's swiglu_limit */
    bool is_in_layer[LAYERS_MAX];
} ExpertConfig;

/* `config->style` is set already. `mlp_width` is intermediate_size. */
bool expert_config_read(ExpertConfig *config, const Json *model, int32_t layer_count, int32_t mlp_width, Error *error);
/* Whether --ep `parts` suits the model and --tp `rank_count`. */
bool expert_config_check_parts(const ExpertConfig *config, int32_t parts, int32_t rank_count, Error *error);
