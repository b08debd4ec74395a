#include "common/model_config.h"

#include <math.h>

#include "common/arithmetic.h"
#include "common/file.h"
#include "common/json.h"
#include "common/memory.h"

enum {
    /* Far above any real model, and low enough that products of two sizes stay in range. */
    WIDTH_MAX = 1 << 20,
    VOCABULARY_MAX = 1 << 24,
    HEADS_MAX = 1024,
    CONTEXT_TOKENS_MAX = 1 << 24,
    DEFAULT_WINDOW_TOKENS = 4096,
};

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
    {.defaults = {.architecture = "DeepseekV3ForCausalLM",
                  .model_type = "deepseek_v3",
                  .vocabulary_size = 129280,
                  .layer_count = 61,
                  .draft_layer_count = 1,
                  .hidden_width = 7168,
                  .mlp_width = 18432,
                  .query_heads = 128,
                  .experts.style = EXPERTS_DEEPSEEK_V3},
     .trained_tokens = 4096,
     .eos_token = 1,
     .reads_attention_bias = true,
     .has_latent = true},
};

static const Family *find_family(const Json *model, Error *error)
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
    error_write(error, ERROR_UNSUPPORTED, "The architecture \"%.*s\" is not supported. These are: %s.",
                TEXT_ARGUMENTS(name), known.bytes);
    text_buffer_release(&known);
    return NULL;
}

static bool refuse_unsupported(const Json *model, const Options *options, Error *error)
{
    const Json *quantization = json_get(model, "quantization_config");
    if (quantization && !options->dry_run) {
        Text method = json_text(json_get(quantization, "quant_method"));
        return error_set(error, ERROR_UNSUPPORTED,
                         "The checkpoint is quantized (quantization_config, method \"%.*s\"). Only bfloat16, float16 "
                         "and float32 weights are supported.",
                         TEXT_ARGUMENTS(method));
    }
    Text activation = TEXT("silu");
    if (!json_field_text(model, "hidden_act", &activation, error))
        return false;
    if (!text_is(activation, "silu") && !text_is(activation, "swish"))
        return error_set(error, ERROR_UNSUPPORTED, "The hidden_act \"%.*s\" is not supported; silu is.",
                         TEXT_ARGUMENTS(activation));
    return true;
}

static bool read_grouped_heads(ModelConfig *config, const Json *model, Error *error)
{
    if (json_has(model, "num_key_value_heads"))
        config->kv_heads = 0;
    if (!json_field_int32(model, "num_key_value_heads", 1, HEADS_MAX, &config->kv_heads, error) ||
        !json_field_int32(model, "head_dim", 1, HEAD_WIDTH_MAX, &config->head_width, error))
        return false;
    if (config->kv_heads == 0)
        config->kv_heads = config->query_heads;
    if (config->head_width == 0)
        config->head_width = config->hidden_width / config->query_heads;

    if (config->query_heads % config->kv_heads != 0)
        return error_set(error, ERROR_BAD_REQUEST,
                         "num_attention_heads (%d) must be a multiple of num_key_value_heads (%d).",
                         config->query_heads, config->kv_heads);
    if (config->head_width == 0 || config->head_width > HEAD_WIDTH_MAX || config->head_width % 8 != 0)
        return error_set(error, ERROR_UNSUPPORTED, "head_dim must be a multiple of 8 up to %d, got %d.", HEAD_WIDTH_MAX,
                         config->head_width);
    return true;
}

/* num_key_value_heads says nothing of what such a model caches. */
static bool read_latent_heads(ModelConfig *config, const Json *model, Error *error)
{
    config->kv_heads = 1;
    return latent_config_read(&config->latent, &config->head_width, model, error) &&
           json_field_int32(model, "num_nextn_predict_layers", 0, LAYERS_MAX, &config->draft_layer_count, error);
}

static bool read_shapes(ModelConfig *config, const Family *family, const Json *model, Error *error)
{
    config->hidden_width = config->hidden_width ? config->hidden_width : 4096;
    config->layer_count = config->layer_count ? config->layer_count : 32;
    config->query_heads = config->query_heads ? config->query_heads : 32;
    if (!json_field_int32(model, "vocab_size", 1, VOCABULARY_MAX, &config->vocabulary_size, error) ||
        !json_field_int32(model, "hidden_size", 1, WIDTH_MAX, &config->hidden_width, error) ||
        !json_field_int32(model, "intermediate_size", 1, WIDTH_MAX, &config->mlp_width, error) ||
        !json_field_int32(model, "num_hidden_layers", 1, LAYERS_MAX, &config->layer_count, error) ||
        !json_field_int32(model, "num_attention_heads", 1, HEADS_MAX, &config->query_heads, error) ||
        !(family->has_latent ? read_latent_heads : read_grouped_heads)(config, model, error))
        return false;
    if (config->hidden_width % 8 != 0)
        return error_set(error, ERROR_UNSUPPORTED, "hidden_size must be a multiple of 8, got %d.",
                         config->hidden_width);
    return true;
}

static bool read_layer_options(ModelConfig *config, const Family *family, const Json *model, Error *error)
{
    double epsilon = config->norm_epsilon > 0 ? config->norm_epsilon : 1e-6;
    if (!json_field_real(model, "rms_norm_eps", &epsilon, error) ||
        !json_field_bool(model, "tie_word_embeddings", &config->ties_embeddings, error) ||
        (family->reads_attention_bias && !json_field_bool(model, "attention_bias", &config->has_output_bias, error)) ||
        (family->reads_mlp_bias && !json_field_bool(model, "mlp_bias", &config->has_mlp_bias, error)))
        return false;
    if (epsilon < 0)
        return error_set(error, ERROR_BAD_REQUEST, "rms_norm_eps must not be negative, got %g.", epsilon);
    config->norm_epsilon = (float)epsilon;
    config->has_qkv_bias |= config->has_output_bias;
    return true;
}

static bool read_dtype(ModelConfig *config, const Json *model, const char *flag, Error *error)
{
    Text name = TEXT("bfloat16");
    if (flag && strcmp(flag, "auto") != 0)
        name = text_of(flag);
    else if (!json_field_text(model, "torch_dtype", &name, error) || !json_field_text(model, "dtype", &name, error))
        return false;
    if (text_is(name, "bfloat16"))
        config->dtype = DTYPE_BF16;
    else if (text_is(name, "float16") || text_is(name, "half"))
        config->dtype = DTYPE_F16;
    else if (text_is(name, "float32") || text_is(name, "float"))
        config->dtype = DTYPE_F32;
    else
        return error_set(error, ERROR_UNSUPPORTED,
                         "The dtype \"%.*s\" is not supported. These are: bfloat16, float16 and float32.",
                         TEXT_ARGUMENTS(name));
    return true;
}

static bool read_whether_layers_slide(const ModelConfig *config, const Json *model, bool *slides, Error *error)
{
    bool requested = false;
    int32_t full_layers = 28;
    if (!json_field_bool(model, "use_sliding_window", &requested, error) ||
        !json_field_int32(model, "max_window_layers", 0, INT32_MAX, &full_layers, error))
        return false;
    const Json *types = json_get(model, "layer_types");
    bool named = !types && full_layers < config->layer_count;
    for (size_t i = 0; i < json_count(types); i++)
        named |= text_is(json_text(json_at(types, i)), "sliding_attention");
    *slides = requested && named;
    return true;
}

/* `*window_tokens` is INT32_MAX where no layer slides. */
static bool read_window(const ModelConfig *config, const Family *family, const Json *model, int32_t *window_tokens,
                        Error *error)
{
    bool slides =
        family->window == WINDOW_ALWAYS || (family->window == WINDOW_IF_GIVEN && json_has(model, "sliding_window"));
    if (family->window == WINDOW_ON_SWITCH && !json_field_bool(model, "use_sliding_window", &slides, error))
        return false;
    if (family->window == WINDOW_ON_REQUEST && !read_whether_layers_slide(config, model, &slides, error))
        return false;
    *window_tokens = slides && !json_has(model, "sliding_window") ? DEFAULT_WINDOW_TOKENS : INT32_MAX;
    return !slides || json_field_int32(model, "sliding_window", 2, INT32_MAX, window_tokens, error);
}

static bool read_stated_context(const Json *model, int32_t *tokens, Error *error)
{
    static const char *const KEYS[] = {"max_sequence_length", "seq_length", "max_seq_len", "model_max_length"};
    for (size_t i = 0; i < COUNT_OF(KEYS); i++)
        if (json_get(model, KEYS[i]))
            return json_field_int32(model, KEYS[i], 2, INT32_MAX, tokens, error);
    return true;
}

static bool allows_longer_context(void)
{
    const char *value = getenv("SGLANG_ALLOW_OVERWRITE_LONGER_CONTEXT_LEN");
    return value && (strcmp(value, "1") == 0 || strcasecmp(value, "true") == 0);
}

/* Within one window, sliding attention is full attention. So such a model is served exactly, up to that length. */
static bool read_context(ModelConfig *config, const Family *family, const Json *model, int32_t asked, Error *error)
{
    int32_t trained = family->trained_tokens, window;
    if (!json_field_int32(model, "max_position_embeddings", 2, INT32_MAX, &trained, error) ||
        !rope_config_read(&config->rope, model, config->head_width, trained, error) ||
        !read_window(config, family, model, &window, error))
        return false;
    int32_t own = config->rope.default_tokens;
    if (!read_stated_context(model, &own, error))
        return false;

    int32_t longest = allows_longer_context() ? INT32_MAX : MAX(own, config->rope.longest_tokens);
    longest = MIN(longest, CONTEXT_TOKENS_MAX);
    if (asked > window)
        return error_set(error, ERROR_UNSUPPORTED,
                         "--context-length %d is longer than the model's sliding_window (%d tokens), and attention "
                         "past the window is not supported.",
                         asked, window);
    if (asked > longest)
        return error_set(error, ERROR_BAD_REQUEST,
                         "--context-length %d is longer than the model's own (%d tokens). Raise "
                         "max_position_embeddings with --json-model-override-args to go past it.",
                         asked, longest);
    config->window_tokens = asked <= 0 && window < own ? window : 0;
    config->context_tokens = asked > 0 ? asked : MIN(MIN(own, window), CONTEXT_TOKENS_MAX);
    return true;
}

/* An id outside the vocabulary is never drawn, and so ends nothing. */
static bool add_eos_token(ModelConfig *config, int64_t token, Error *error)
{
    if (token < 0 || token >= config->vocabulary_size)
        return true;
    for (int32_t i = 0; i < config->eos_token_count; i++)
        if (config->eos_tokens[i] == token)
            return true;
    if (config->eos_token_count == EOS_TOKENS_MAX)
        return error_set(error, ERROR_UNSUPPORTED, "eos_token_id names more than %d tokens.", EOS_TOKENS_MAX);
    config->eos_tokens[config->eos_token_count++] = (int32_t)token;
    return true;
}

static bool read_eos_tokens(ModelConfig *config, const Json *file, Error *error)
{
    const Json *field = json_get(file, "eos_token_id");
    bool is_list = json_kind(field) == JSON_ARRAY;
    size_t count = is_list ? json_count(field) : field != NULL;
    for (size_t i = 0; i < count; i++) {
        const Json *token = is_list ? json_at(field, i) : field;
        if (json_kind(token) != JSON_INTEGER)
            return error_set(error, ERROR_BAD_REQUEST, "eos_token_id must be an integer or a list of them, got %s.",
                             json_kind_name(token));
        if (!add_eos_token(config, json_integer(token), error))
            return false;
    }
    return true;
}

static bool read_model(ModelConfig *config, const Json *model, const Options *options, Error *error)
{
    const Family *family = find_family(model, error);
    if (!family)
        return false;
    *config = family->defaults;
    config->expert_parts = MAX(options->ep_size, 1);
    config->is_quantized = json_get(model, "quantization_config") != NULL;
    return refuse_unsupported(model, options, error) && read_shapes(config, family, model, error) &&
           read_layer_options(config, family, model, error) && read_dtype(config, model, options->dtype, error) &&
           expert_config_read(&config->experts, model, config->layer_count, config->mlp_width, error) &&
           read_context(config, family, model, options->context_length, error) &&
           (json_has(model, "eos_token_id") ? read_eos_tokens(config, model, error)
                                            : add_eos_token(config, family->eos_token, error));
}

static bool read_bounded(const Json *file, const char *key, double highest, double *value, Error *error)
{
    if (!json_field_real(file, key, value, error))
        return false;
    if (*value < 0 || *value > highest)
        return error_set(error, ERROR_BAD_REQUEST, "%s must be between 0 and %g, got %g.", key, highest, *value);
    return true;
}

static bool read_generation(ModelConfig *config, const Json *file, Error *error)
{
    SamplingDefaults *sampling = &config->sampling;
    *sampling = (SamplingDefaults){.temperature = 1, .top_p = 1, .repetition_penalty = 1};
    if (!read_eos_tokens(config, file, error) ||
        !read_bounded(file, "temperature", INFINITY, &sampling->temperature, error) ||
        !json_field_int32(file, "top_k", -1, INT32_MAX, &sampling->top_k, error) ||
        !read_bounded(file, "top_p", 1, &sampling->top_p, error) ||
        !read_bounded(file, "min_p", 1, &sampling->min_p, error) ||
        !read_bounded(file, "repetition_penalty", INFINITY, &sampling->repetition_penalty, error))
        return false;
    sampling->top_k = MAX(sampling->top_k, 0);
    return true;
}

static bool apply_overrides(Json *model, const char *text, Error *error)
{
    if (!text)
        return true;
    Json *overrides = NULL;
    if (!json_parse(text_of(text), &overrides, error))
        return error_prefix(error, "--json-model-override-args");
    bool is_object = json_kind(overrides) == JSON_OBJECT;
    if (is_object)
        json_merge(model, overrides);
    json_release(overrides);
    return is_object || error_set(error, ERROR_BAD_REQUEST, "--json-model-override-args must be a JSON object.");
}

static bool load_model_file(ModelConfig *config, const char *path, const Options *options, Error *error)
{
    Json *model = NULL;
    bool ok = json_parse_file(path, &model, error) &&
              apply_overrides(model, options->json_model_override_args, error) &&
              (read_model(config, model, options, error) || error_prefix(error, "%s", path));
    json_release(model);
    return ok;
}

static bool load_generation_file(ModelConfig *config, const char *path, Error *error)
{
    Json *file = NULL;
    bool ok = (!file_exists(path) || json_parse_file(path, &file, error)) &&
              (read_generation(config, file, error) || error_prefix(error, "%s", path));
    json_release(file);
    return ok;
}

bool model_config_load(ModelConfig *config, const char *folder, const Options *options, Error *error)
{
    char *model_path = string_format("%s/config.json", folder);
    char *generation_path = string_format("%s/generation_config.json", folder);
    bool ok =
        load_model_file(config, model_path, options, error) && load_generation_file(config, generation_path, error);
    free(model_path);
    free(generation_path);
    return ok;
}
