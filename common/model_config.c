#include "common/model_config.h"

#include "common/arithmetic.h"
#include "common/context_config.h"
#include "common/encoder_family.h"
#include "common/generation_config.h"
#include "common/json.h"
#include "common/memory.h"

enum {
    /* Far above any real model, and low enough that products of two sizes stay in range. */
    WIDTH_MAX = 1 << 20,
    VOCABULARY_MAX = 1 << 24,
    HEADS_MAX = 1024,
};

static bool refuse_unsupported(const Json *model, Error *error)
{
    bool is_bidirectional = false;
    return json_field_bool(model, "use_bidirectional_attention", &is_bidirectional, error) &&
           (!is_bidirectional || error_set(error, ERROR_UNSUPPORTED, "use_bidirectional_attention is not supported."));
}

static bool check_activation(const ModelConfig *config, const Json *model, Error *error)
{
    const char *key = config->uses_gelu ? "hidden_activation" : "hidden_act";
    const char *own = config->uses_gelu ? "gelu_pytorch_tanh" : "silu",
               *alias = config->uses_gelu ? "gelu_new" : "swish";
    Text activation = text_of(own);
    return json_field_text(model, key, &activation, error) &&
           (text_is(activation, own) || text_is(activation, alias) ||
            error_set(error, ERROR_UNSUPPORTED, "The %s \"%.*s\" is not supported; %s is.", key,
                      TEXT_ARGUMENTS(activation), own));
}

/* A null leaves 0. */
static bool read_positive_or_null(const Json *model, const char *key, double *value, Error *error)
{
    if (json_has(model, key))
        *value = 0;
    return json_field_real(model, key, value, error) &&
           (!json_get(model, key) || *value > 0 ||
            error_set(error, ERROR_BAD_REQUEST, "%s must be above 0, got %g.", key, *value));
}

/* Only Gemma has these keys, and only Gemma 2 caps its scores. */
static bool read_score_options(ModelConfig *config, const Json *model, Error *error)
{
    return config->score_divisor == 0 ||
           (read_positive_or_null(model, "query_pre_attn_scalar", &config->score_divisor, error) &&
            read_positive_or_null(model, "final_logit_softcapping", &config->logit_cap, error) &&
            (config->score_cap == 0 ||
             read_positive_or_null(model, "attn_logit_softcapping", &config->score_cap, error)));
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
           indexer_config_read(&config->indexer, &config->latent, config->head_width, model, error) &&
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
    return check_activation(config, model, error) && read_score_options(config, model, error);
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

static bool read_model(ModelConfig *config, const Json *model, const Options *options, Error *error)
{
    const Family *family = model_family_find(model, error);
    if (!family)
        return false;
    *config = family->defaults;
    config->expert_parts = MAX(options->ep_size, 1);
    return quantization_config_read(&config->quantization, model, options, error) && refuse_unsupported(model, error) &&
           read_shapes(config, family, model, error) && read_layer_options(config, family, model, error) &&
           read_dtype(config, model, options->dtype, error) &&
           expert_config_read(&config->experts, model, config->layer_count, config->mlp_width, error) &&
           context_config_read(config, family, model, options->context_length, error) &&
           mask_config_read(&config->mask, options, config->vocabulary_size, config->indexer.heads > 0, error) &&
           generation_config_read_eos(config, model, family->eos_token, error);
}

static bool read_any_model(ModelConfig *config, Json *model, const char *folder, const Options *options, Error *error)
{
    const EncoderFamily *family = encoder_family_find(model);
    EncoderConfig encoder = {0};
    if ((family && !encoder_family_restate(family, model, &encoder, error)) ||
        !read_model(config, model, options, error))
        return false;
    config->encoder = encoder;
    return encoder_family_complete(family, config, model, folder, options, error);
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

static bool load_model_file(ModelConfig *config, const char *folder, const char *path, const Options *options,
                            Error *error)
{
    Json *model = NULL;
    bool ok = json_parse_file(path, &model, error) &&
              apply_overrides(model, options->json_model_override_args, error) &&
              (read_any_model(config, model, folder, options, error) || error_prefix(error, "%s", path));
    json_release(model);
    return ok;
}

bool model_config_load(ModelConfig *config, const char *folder, const Options *options, Error *error)
{
    char *model_path = string_format("%s/config.json", folder);
    char *generation_path = string_format("%s/generation_config.json", folder);
    bool ok = load_model_file(config, folder, model_path, options, error) &&
              generation_config_load(config, generation_path, error);
    free(model_path);
    free(generation_path);
    return ok;
}
