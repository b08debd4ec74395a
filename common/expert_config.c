#include "common/expert_config.h"

enum {
    EXPERT_WIDTH_MAX = 1 << 17,
    USUAL_GATE_LIMIT = 7,
};

/* Those of each family's class in Transformers. DeepSeek-V2's has none for num_experts_per_tok. */
static const struct {
    Routing routing;
    int32_t width;
    int32_t shared_count;
    int32_t dense_layers;
} DEFAULTS[] = {
    [EXPERTS_MIXTRAL] = {.routing = {8, 2, 1, 1, .renormalizes = true, .scale = 1}},
    [EXPERTS_QWEN3] = {{128, 8, 1, 1, .scale = 1}, .width = 768},
    [EXPERTS_DEEPSEEK_V2] = {{64, 0, 1, 1, .scale = 1}, .width = 1407, .shared_count = 2},
    [EXPERTS_DEEPSEEK_V3] = {{256, 8, 8, 4, .renormalizes = true, .scale = 2.5f},
                             .width = 2048,
                             .shared_count = 1,
                             .dense_layers = 3},
    [EXPERTS_GPT_OSS] = {.routing = {128, 4, 1, 1, .renormalizes = true, .scale = 1}},
};

static bool read_counts(Routing *routing, const Json *model, Error *error)
{
    static const char *const KEYS[] = {"num_local_experts", "num_experts", "n_routed_experts"};
    for (size_t i = 0; i < sizeof KEYS / sizeof *KEYS; i++)
        if (!json_field_int32(model, KEYS[i], 1, EXPERTS_MAX, &routing->experts, error))
            return false;
    return json_field_int32(model, "num_experts_per_tok", 1, EXPERTS_PER_TOKEN_MAX, &routing->chosen, error) &&
           (routing->chosen > 0 || error_set(error, ERROR_BAD_REQUEST, "num_experts_per_tok is not given."));
}

static bool read_qwen3_layers(ExpertConfig *config, const Json *model, int32_t layer_count, Error *error)
{
    int32_t step = 1;
    if (!json_field_int32(model, "decoder_sparse_step", 1, INT32_MAX, &step, error))
        return false;
    for (int32_t layer = 0; layer < layer_count; layer++)
        config->is_in_layer[layer] = (layer + 1) % step == 0;

    const Json *dense = json_get(model, "mlp_only_layers");
    bool is_list = !dense || json_kind(dense) == JSON_ARRAY;
    for (size_t i = 0; is_list && i < json_count(dense); i++) {
        int64_t layer = json_integer(json_at(dense, i));
        is_list = json_kind(json_at(dense, i)) == JSON_INTEGER;
        if (layer >= 0 && layer < layer_count)
            config->is_in_layer[layer] = false;
    }
    return is_list || error_set(error, ERROR_BAD_REQUEST, "mlp_only_layers must be a list of integers.");
}

static bool read_deepseek_layers(ExpertConfig *config, const Json *model, int32_t layer_count, Error *error)
{
    int32_t dense_layers = DEFAULTS[config->style].dense_layers, step = 1;
    if (json_has(model, "n_shared_experts"))
        config->shared_count = 0;
    if (!json_field_int32(model, "first_k_dense_replace", 0, INT32_MAX, &dense_layers, error) ||
        !json_field_int32(model, "moe_layer_freq", 1, INT32_MAX, &step, error) ||
        !json_field_int32(model, "n_shared_experts", 0, EXPERTS_PER_TOKEN_MAX - config->routing.chosen,
                          &config->shared_count, error))
        return false;
    for (int32_t layer = dense_layers; layer < layer_count; layer++)
        config->is_in_layer[layer] = layer % step == 0;
    return true;
}

static bool read_deepseek_routing(ExpertConfig *config, const Json *model, Error *error)
{
    Routing *routing = &config->routing;
    bool is_v3 = config->style == EXPERTS_DEEPSEEK_V3;
    Text scoring = text_of(is_v3 ? "sigmoid" : "softmax"), method = text_of(is_v3 ? "noaux_tc" : "greedy");
    double scale = routing->scale;
    if (!json_field_text(model, "scoring_func", &scoring, error) ||
        !json_field_text(model, "topk_method", &method, error) ||
        !json_field_real(model, "routed_scaling_factor", &scale, error))
        return false;
    routing->scale = (float)scale;
    routing->uses_sigmoid = text_is(scoring, "sigmoid");
    if (!routing->uses_sigmoid && !text_is(scoring, "softmax"))
        return error_set(error, ERROR_UNSUPPORTED,
                         "The scoring_func \"%.*s\" is not supported. These are: softmax and sigmoid.",
                         TEXT_ARGUMENTS(scoring));
    if (text_is(method, "greedy")) {
        routing->groups = routing->kept_groups = 1;
        return true;
    }
    routing->ranks_groups_by_two = config->has_correction_bias = text_is(method, "noaux_tc");
    if (!config->has_correction_bias && !text_is(method, "group_limited_greedy"))
        return error_set(error, ERROR_UNSUPPORTED,
                         "The topk_method \"%.*s\" is not supported. These are: greedy, group_limited_greedy and "
                         "noaux_tc.",
                         TEXT_ARGUMENTS(method));
    return json_field_int32(model, "n_group", 1, EXPERT_GROUPS_MAX, &routing->groups, error) &&
           json_field_int32(model, "topk_group", 1, EXPERT_GROUPS_MAX, &routing->kept_groups, error);
}

static bool check_routing(const Routing *routing, Error *error)
{
    int32_t group_experts = routing->experts / routing->groups;
    if (routing->experts % routing->groups != 0 || (routing->ranks_groups_by_two && group_experts < 2))
        return error_set(error, ERROR_BAD_REQUEST, "n_group (%d) must divide the %d experts into equal groups%s.",
                         routing->groups, routing->experts, routing->ranks_groups_by_two ? " of two or more" : "");
    if (routing->kept_groups > routing->groups)
        return error_set(error, ERROR_BAD_REQUEST, "topk_group (%d) must not exceed n_group (%d).",
                         routing->kept_groups, routing->groups);
    if (routing->chosen > routing->kept_groups * group_experts)
        return error_set(error, ERROR_BAD_REQUEST,
                         "num_experts_per_tok (%d) must not exceed the %d experts that a token chooses from.",
                         routing->chosen, routing->kept_groups * group_experts);
    return true;
}

static bool read_gate_limit(ExpertConfig *config, const Json *model, Error *error)
{
    config->gate_limit = USUAL_GATE_LIMIT;
    return json_field_real(model, "swiglu_limit", &config->gate_limit, error) &&
           (config->gate_limit > 0 ||
            error_set(error, ERROR_BAD_REQUEST, "swiglu_limit must be above 0, got %g.", config->gate_limit));
}

bool expert_config_read(ExpertConfig *config, const Json *model, int32_t layer_count, int32_t mlp_width, Error *error)
{
    if (config->style == EXPERTS_NONE)
        return true;
    config->routing = DEFAULTS[config->style].routing;
    config->width = DEFAULTS[config->style].width;
    config->shared_count = DEFAULTS[config->style].shared_count;
    if (!read_counts(&config->routing, model, error))
        return false;
    if (config->style == EXPERTS_GPT_OSS && !read_gate_limit(config, model, error))
        return false;
    if (config->style == EXPERTS_MIXTRAL || config->style == EXPERTS_GPT_OSS) {
        config->width = mlp_width;
        for (int32_t layer = 0; layer < layer_count; layer++)
            config->is_in_layer[layer] = true;
        return check_routing(&config->routing, error);
    }
    return json_field_int32(model, "moe_intermediate_size", 1, EXPERT_WIDTH_MAX, &config->width, error) &&
           json_field_bool(model, "norm_topk_prob", &config->routing.renormalizes, error) &&
           (config->style == EXPERTS_QWEN3 ? read_qwen3_layers(config, model, layer_count, error)
                                           : read_deepseek_layers(config, model, layer_count, error) &&
                                                 read_deepseek_routing(config, model, error)) &&
           check_routing(&config->routing, error);
}

bool expert_config_check_parts(const ExpertConfig *config, int32_t parts, int32_t rank_count, Error *error)
{
    if (parts <= 1)
        return true;
    if (config->style == EXPERTS_NONE)
        return error_set(error, ERROR_BAD_REQUEST, "--ep %d spreads experts over ranks, and this model has none.",
                         parts);
    if (rank_count % parts != 0 || config->routing.experts % parts != 0)
        return error_set(error, ERROR_BAD_REQUEST, "--ep %d must divide both --tp (%d) and the model's %d experts.",
                         parts, rank_count, config->routing.experts);
    return true;
}
