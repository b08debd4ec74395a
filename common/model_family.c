#include "common/model_family.h"

#include "common/encoder_family.h"
#include "common/memory.h"

#define DEEPSEEK_V3_DEFAULTS                                                                                        \
    .vocabulary_size = 129280, .layer_count = 61, .draft_layer_count = 1, .hidden_width = 7168, .mlp_width = 18432, \
    .query_heads = 128, .experts.style = EXPERTS_DEEPSEEK_V3

#define GEMMA_DEFAULTS                                                                                              \
    .layer_count = 26, .hidden_width = 2304, .mlp_width = 9216, .query_heads = 8, .kv_heads = 4, .head_width = 256, \
    .score_divisor = 256, .ties_embeddings = true, .has_post_norms = true, .has_offset_norms = true,                \
    .scales_embeddings = true, .uses_gelu = true

static const Family FAMILIES[] = {
    {.defaults =
         {.architecture = "LlamaForCausalLM", .model_type = "llama", .vocabulary_size = 32000, .mlp_width = 11008},
     .trained_tokens = 2048,
     .eos_token = 2,
     .reads_attention_bias = true,
     .reads_mlp_bias = true},
    {.defaults = {.architecture = "MistralForCausalLM",
                  .model_type = "mistral",
                  .vocabulary_size = 32000,
                  .mlp_width = 14336,
                  .kv_heads = 8},
     .trained_tokens = 131072,
     .eos_token = 2,
     .window = WINDOW_ALWAYS},
    {.defaults = {.architecture = "Qwen2ForCausalLM",
                  .model_type = "qwen2",
                  .vocabulary_size = 151936,
                  .mlp_width = 22016,
                  .kv_heads = 32,
                  .has_qkv_bias = true},
     .trained_tokens = 32768,
     .eos_token = -1,
     .window = WINDOW_ON_REQUEST},
    {.defaults = {.architecture = "Qwen3ForCausalLM",
                  .model_type = "qwen3",
                  .vocabulary_size = 151936,
                  .mlp_width = 22016,
                  .kv_heads = 32,
                  .head_width = 128,
                  .has_head_norms = true},
     .trained_tokens = 32768,
     .eos_token = -1,
     .reads_attention_bias = true,
     .window = WINDOW_ON_REQUEST},
    {.defaults = {.architecture = "MixtralForCausalLM",
                  .model_type = "mixtral",
                  .vocabulary_size = 32000,
                  .mlp_width = 14336,
                  .kv_heads = 8,
                  .norm_epsilon = 1e-5f,
                  .rope.theta = 1e6,
                  .experts.style = EXPERTS_MIXTRAL},
     .trained_tokens = 131072,
     .eos_token = 2,
     .window = WINDOW_IF_GIVEN},
    {.defaults = {.architecture = "Qwen3MoeForCausalLM",
                  .model_type = "qwen3_moe",
                  .vocabulary_size = 151936,
                  .layer_count = 24,
                  .hidden_width = 2048,
                  .mlp_width = 6144,
                  .kv_heads = 4,
                  .has_head_norms = true,
                  .experts.style = EXPERTS_QWEN3},
     .trained_tokens = 32768,
     .eos_token = -1,
     .reads_attention_bias = true,
     .window = WINDOW_ON_SWITCH},
    {.defaults = {.architecture = "DeepseekV2ForCausalLM",
                  .model_type = "deepseek_v2",
                  .vocabulary_size = 102400,
                  .mlp_width = 11008,
                  .experts.style = EXPERTS_DEEPSEEK_V2},
     .trained_tokens = 2048,
     .eos_token = 2,
     .reads_attention_bias = true,
     .reads_mlp_bias = true,
     .has_latent = true},
    {.defaults = {.architecture = "DeepseekV3ForCausalLM", .model_type = "deepseek_v3", DEEPSEEK_V3_DEFAULTS},
     .trained_tokens = 4096,
     .eos_token = 1,
     .reads_attention_bias = true,
     .has_latent = true},
    {.defaults = {.architecture = "DeepseekV32ForCausalLM",
                  .model_type = "deepseek_v32",
                  .indexer = {.heads = 64, .width = 128, .chosen_tokens = 2048},
                  DEEPSEEK_V3_DEFAULTS},
     .trained_tokens = 163840,
     .eos_token = 1,
     .reads_attention_bias = true,
     .has_latent = true},
    {.defaults = {.architecture = "Gemma2ForCausalLM",
                  .model_type = "gemma2",
                  .vocabulary_size = 256000,
                  .score_cap = 50,
                  .logit_cap = 30,
                  GEMMA_DEFAULTS},
     .trained_tokens = 8192,
     .eos_token = 1,
     .reads_attention_bias = true,
     .window = WINDOW_ALTERNATING},
    {.defaults = {.architecture = "Gemma3ForCausalLM",
                  .model_type = "gemma3_text",
                  .vocabulary_size = 262208,
                  .has_head_norms = true,
                  .rope.theta = 1e6,
                  .window_rope.theta = 1e4,
                  GEMMA_DEFAULTS},
     .trained_tokens = 131072,
     .eos_token = 1,
     .reads_attention_bias = true,
     .window = WINDOW_PATTERNED},
    {.defaults = {.architecture = "GptOssForCausalLM",
                  .model_type = "gpt_oss",
                  .vocabulary_size = 201088,
                  .layer_count = 36,
                  .hidden_width = 2880,
                  .mlp_width = 2880,
                  .query_heads = 64,
                  .kv_heads = 8,
                  .head_width = 64,
                  .norm_epsilon = 1e-5f,
                  .has_output_bias = true,
                  .has_sinks = true,
                  .window.tokens = 128,
                  .rope.theta = 150000,
                  .experts.style = EXPERTS_GPT_OSS},
     .trained_tokens = 131072,
     .eos_token = -1,
     .reads_attention_bias = true,
     .window = WINDOW_ALTERNATING,
     .rope_scaling = "{\"rope_type\": \"yarn\", \"factor\": 32, \"truncate\": false, "
                     "\"original_max_position_embeddings\": 4096}"},
};

const Family *model_family_find(const Json *model, Error *error)
{
    Text architecture = json_text(json_at(json_get(model, "architectures"), 0));
    Text name = architecture.length ? architecture : json_text(json_get(model, "model_type"));
    for (size_t i = 0; i < COUNT_OF(FAMILIES); i++) {
        const ModelConfig *defaults = &FAMILIES[i].defaults;
        if (text_is(name, architecture.length ? defaults->architecture : defaults->model_type))
            return &FAMILIES[i];
    }
    if (name.length == 0) {
        error_write(error, ERROR_BAD_REQUEST, "Neither architectures nor model_type is given.");
        return NULL;
    }
    TextBuffer known = {0};
    for (size_t i = 0; i < COUNT_OF(FAMILIES); i++)
        text_buffer_format(&known, "%s%s", i ? ", " : "", FAMILIES[i].defaults.architecture);
    encoder_family_list(&known);
    error_write(error, ERROR_UNSUPPORTED, "The architecture \"%.*s\" is not supported. These are: %s.",
                TEXT_ARGUMENTS(name), known.bytes);
    text_buffer_release(&known);
    return NULL;
}
