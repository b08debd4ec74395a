#include "common/pooling_config.h"

#include "common/file.h"
#include "common/memory.h"
#include "common/tokenizer_file.h"

enum {
    LABELS_MAX = 1 << 16,
};

static const struct {
    const char *name;
    const char *older_key;
    Pooling pooling; /* POOLING_NONE if it is not supported */
} MODES[] = {
    {"cls", "pooling_mode_cls_token", POOLING_FIRST},
    {"max", "pooling_mode_max_tokens", POOLING_MAX},
    {"mean", "pooling_mode_mean_tokens", POOLING_MEAN},
    {"mean_sqrt_len_tokens", "pooling_mode_mean_sqrt_len_tokens", POOLING_MEAN_ROOT},
    {"lasttoken", "pooling_mode_lasttoken", POOLING_LAST},
    {"weightedmean", "pooling_mode_weightedmean_tokens", POOLING_NONE},
};

static bool read_mode(PoolingConfig *pooling, const Json *settings, Error *error)
{
    const Json *named = json_get(settings, "pooling_mode");
    named = json_count(named) == 1 ? json_at(named, 0) : named;
    int count = 0;
    pooling->pooling = named ? POOLING_NONE : POOLING_MEAN;
    for (size_t i = 0; i < COUNT_OF(MODES); i++) {
        if (named ? text_is(json_text(named), MODES[i].name) : json_is_true(json_get(settings, MODES[i].older_key))) {
            pooling->pooling = MODES[i].pooling;
            count++;
        }
    }
    return (pooling->pooling && count <= 1) ||
           error_set(error, ERROR_UNSUPPORTED,
                     "The pooling mode must be just one of cls, max, mean, mean_sqrt_len_tokens and lasttoken.");
}

static bool read_module(PoolingConfig *pooling, const Json *module, const char *folder, Error *error)
{
    Text type = json_text(json_get(module, "type")), place = json_text(json_get(module, "path"));
    if (text_ends_with(type, TEXT(".Normalize"))) {
        pooling->normalizes = true;
        return true;
    }
    if (!text_ends_with(type, TEXT(".Pooling")))
        return text_ends_with(type, TEXT(".Transformer")) ||
               error_set(error, ERROR_UNSUPPORTED,
                         "The module \"%.*s\" is not supported. These are: Transformer, Pooling and Normalize.",
                         TEXT_ARGUMENTS(type));
    char *name = string_format("%.*s/config.json", TEXT_ARGUMENTS(place));
    Json *settings;
    bool ok = tokenizer_file_parse(folder, name, true, &settings, error) && read_mode(pooling, settings, error);
    json_release(settings);
    free(name);
    return ok;
}

static bool read_modules(PoolingConfig *pooling, const char *folder, Error *error)
{
    char *path = string_format("%s/modules.json", folder);
    TextBuffer text = {0};
    Json *modules = NULL;
    bool ok = !file_exists(path) ||
              (file_read_text(path, &text, error) && json_parse(text_buffer_view(&text), &modules, error));
    for (size_t i = 0; ok && i < json_count(modules); i++)
        ok = read_module(pooling, json_at(modules, i), folder, error);
    if (!ok)
        error_write_prefix(error, "%s", path);
    json_release(modules);
    text_buffer_release(&text);
    free(path);
    return ok;
}

static bool read_text_settings(PoolingConfig *pooling, const char *folder, Error *error)
{
    Json *transformer, *whole = NULL;
    bool ok = tokenizer_file_parse(folder, "sentence_bert_config.json", false, &transformer, error) &&
              json_field_bool(transformer, "do_lower_case", &pooling->lowercases, error) &&
              tokenizer_file_parse(folder, "config_sentence_transformers.json", false, &whole, error);
    Text prompt_name = json_text(json_get(whole, "default_prompt_name"));
    if (ok && json_text(json_get(json_get(whole, "prompts"), prompt_name.bytes)).length)
        ok =
            error_set(error, ERROR_UNSUPPORTED,
                      "config_sentence_transformers.json has a default_prompt_name, which is not supported. Remove it, "
                      "and begin each text with the prompt.");
    json_release(transformer);
    json_release(whole);
    return ok;
}

static bool check_decoder(const PoolingConfig *pooling, const Json *model, Error *error)
{
    if ((json_get(model, "is_causal") && !json_is_true(json_get(model, "is_causal"))) ||
        json_is_true(json_get(model, "use_bidirectional_attention")))
        return error_set(error, ERROR_UNSUPPORTED,
                         "A decoder that embeds with bidirectional attention is not supported.");
    return pooling->pooling == POOLING_LAST ||
           error_set(error, ERROR_UNSUPPORTED, "A decoder can embed only with the pooling mode lasttoken.");
}

bool pooling_config_read_embedder(EncoderConfig *encoder, const Json *model, const char *folder, bool must_embed,
                                  Error *error)
{
    PoolingConfig *pooling = &encoder->pooling;
    if (encoder->tower_kind)
        return true;
    if (!read_modules(pooling, folder, error))
        return false;
    bool is_bidirectional = encoder_is_bidirectional(encoder);
    if (!pooling->pooling && must_embed)
        *pooling = (PoolingConfig){is_bidirectional ? POOLING_MEAN : POOLING_LAST, .normalizes = true};
    return !pooling->pooling ||
           (read_text_settings(pooling, folder, error) && (is_bidirectional || check_decoder(pooling, model, error)));
}

/* As in sentence-transformers, a lone score goes through a sigmoid unless one of three places names a function. */
static bool read_score_function(PoolingConfig *pooling, const Json *model, const Json *settings, Error *error)
{
    const Json *named = json_get(settings, "activation_fn");
    named = named ? named : json_get(json_get(model, "sentence_transformers"), "activation_fn");
    named = named ? named : json_get(model, "sbert_ce_default_activation_function");
    Text name = json_text(named);
    pooling->applies_sigmoid = named ? text_ends_with(name, TEXT(".Sigmoid")) : pooling->label_count == 1;
    return !named || pooling->applies_sigmoid || text_ends_with(name, TEXT(".Identity")) ||
           error_set(error, ERROR_UNSUPPORTED,
                     "The activation function \"%.*s\" is not supported; Sigmoid and Identity are.",
                     TEXT_ARGUMENTS(name));
}

bool pooling_config_read_classifier(PoolingConfig *pooling, const Json *model, const char *folder, Error *error)
{
    size_t labels = json_count(json_get(model, "id2label"));
    *pooling = (PoolingConfig){POOLING_FIRST, .label_count = labels && labels <= LABELS_MAX ? (int32_t)labels : 2};
    Json *settings = NULL;
    bool ok = json_field_int32(model, "num_labels", 1, LABELS_MAX, &pooling->label_count, error) &&
              tokenizer_file_parse(folder, "config_sentence_transformers.json", false, &settings, error) &&
              read_score_function(pooling, model, settings, error) && read_text_settings(pooling, folder, error);
    json_release(settings);
    return ok;
}
