#include "tp_worker/speculate/draft_config.h"

#include "common/arithmetic.h"
#include "common/json.h"
#include "tp_worker/speculate/token_map.h"
#include "tp_worker/weights/catalog.h"

/* Draft heads name architectures of their own, which differ from one trainer to the next. Their model_type is enough.
 */
static bool read_model(DraftConfig *config, const DraftSource *source, Error *error)
{
    if (!source->draft_folder) {
        config->model = *source->target;
        return true;
    }
    Options options = *source->options;
    options.json_model_override_args = config->kind == DRAFT_WHOLE_MODEL ? NULL : "{\"architectures\": []}";
    options.dtype = dtype_name(source->target->dtype);
    options.context_length = 0;
    options.quantization = NULL;
    return model_config_load(&config->model, config->folder, &options, error);
}

static bool check_same(const char *key, int32_t own, int32_t targets, Error *error)
{
    return own == targets ||
           error_set(error, ERROR_BAD_REQUEST,
                     "Its %s is %d and the served model's is %d, so it was made for another model.", key, own, targets);
}

/* Models with one tokenizer may still pad their vocabularies differently. */
static bool check_vocabulary(const DraftConfig *config, const ModelConfig *target, Error *error)
{
    int32_t own = config->model.vocabulary_size;
    return abs(own - target->vocabulary_size) <= target->vocabulary_size / 100 ||
           check_same("vocab_size", own, target->vocabulary_size, error);
}

/* DeepSeek stores the layer after the others. Exported by itself, it is the only one. */
static bool read_mtp(DraftConfig *config, const DraftSource *source, Error *error)
{
    ModelConfig *model = &config->model;
    bool is_alone = source->draft_folder && model->layer_count == 1;
    if (!is_alone && (model->draft_layer_count == 0 || model->layer_count >= LAYERS_MAX))
        return error_set(error, ERROR_BAD_REQUEST,
                         "%s has no layer for multi-token prediction (num_nextn_predict_layers). Name a draft head "
                         "with --speculative-draft-model-path.",
                         config->folder);
    config->first_layer = is_alone ? 0 : model->layer_count;
    model->layer_count = config->first_layer + 1;
    model->experts.is_in_layer[config->first_layer] = model->experts.routing.experts > 0;
    return true;
}

/* EAGLE3 */

/* The ids that a configuration names are of layers whose outputs are read. */
static bool read_taps(LayerTaps *taps, const Json *file, int32_t layer_count, Error *error)
{
    const Json *ids = json_get(json_get(file, "eagle_config"), "eagle_aux_hidden_state_layer_ids");
    *taps = (LayerTaps){LAYER_TAPS_MAX, {2, layer_count / 2, layer_count - 3}};
    if (ids && json_count(ids) != LAYER_TAPS_MAX)
        return error_set(error, ERROR_UNSUPPORTED, "eagle_aux_hidden_state_layer_ids must name %d layers.",
                         LAYER_TAPS_MAX);
    for (int32_t i = 0; i < LAYER_TAPS_MAX; i++) {
        int64_t before = ids ? json_integer(json_at(ids, i)) : taps->layers[i] - 1;
        if (before < -1 || before >= layer_count)
            return error_set(error, ERROR_BAD_REQUEST,
                             "It reads the output of layer %lld, and the served model has %d layers.",
                             (long long)before, layer_count);
        taps->layers[i] = (int32_t)before + 1;
    }
    return true;
}

static bool read_eagle3(DraftConfig *config, const ModelConfig *target, Error *error)
{
    char *path = string_format("%s/config.json", config->folder);
    Json *file = NULL;
    int32_t target_width = config->model.hidden_width;
    bool ok = json_parse_file(path, &file, error) && read_taps(&config->taps, file, target->layer_count, error) &&
              json_field_int32(file, "draft_vocab_size", 1, target->vocabulary_size, &config->logit_count, error) &&
              json_field_int32(file, "target_hidden_size", 1, INT32_MAX, &target_width, error) &&
              check_same("hidden_size", target_width, target->hidden_width, error);
    json_release(file);
    free(path);
    config->has_own_embedding = config->model.hidden_width != target->hidden_width;
    config->has_own_head = true;
    return ok && (config->model.layer_count == 1 ||
                  error_set(error, ERROR_UNSUPPORTED, "An EAGLE3 head must have one layer, not %d.",
                            config->model.layer_count));
}

/* Each entry of d2t is what to add to a logit's index to get its token. */
static bool read_offsets(DraftConfig *config, const StoredTensor *d2t, int32_t vocabulary_size, Error *error)
{
    size_t count = (size_t)config->logit_count;
    bool is_wide = strcmp(d2t->format, "I64") == 0;
    if ((!is_wide && strcmp(d2t->format, "I32") != 0) || d2t->bytes != count * (is_wide ? 8 : 4))
        return error_set(error, ERROR_BAD_REQUEST, "%s: d2t must hold draft_vocab_size (%zu) integers.",
                         d2t->file->path, count);
    void *offsets = memory_allocate(1, d2t->bytes);
    bool ok = safetensors_read(d2t, 0, d2t->bytes, offsets, error);
    for (int32_t i = 0; ok && i < config->logit_count; i++) {
        int64_t offset = is_wide ? ((const int64_t *)offsets)[i] : ((const int32_t *)offsets)[i];
        if (offset < -i || offset >= vocabulary_size - i)
            ok = error_set(error, ERROR_BAD_REQUEST, "%s: Entry %d of d2t leads outside the vocabulary.",
                           d2t->file->path, i);
        else
            array_push(&config->token_map, (int32_t)(i + offset));
    }
    free(offsets);
    return ok;
}

/* The names of a head's tensors */

static bool holds(const Catalog *catalog, const char *prefix, const char *name)
{
    char *whole = string_format("%s%s", prefix, name);
    bool is_held = catalog_find(catalog, whole) != NULL;
    free(whole);
    return is_held;
}

static bool read_layout(DraftConfig *config, const Catalog *catalog, const ModelConfig *target, Error *error)
{
    const char *prefix = config->prefix = holds(catalog, "model.", "fc.weight") ? "model." : "";
    bool is_midlayer = holds(catalog, prefix, "midlayer.hidden_norm.weight");
    bool is_eagle3 = is_midlayer || holds(catalog, prefix, "layers.0.hidden_norm.weight");
    if (!holds(catalog, prefix, "fc.weight"))
        return error_set(error, ERROR_BAD_REQUEST,
                         "%s holds no EAGLE head (fc.weight). A whole model drafts with --speculative-algorithm "
                         "STANDALONE.",
                         config->folder);
    if (is_eagle3 != (config->kind == DRAFT_EAGLE3))
        return error_set(error, ERROR_BAD_REQUEST, "%s holds a head for --speculative-algorithm %s.", config->folder,
                         is_eagle3 ? "EAGLE3" : "EAGLE");
    config->layer_prefix = is_midlayer ? "midlayer." : NULL;
    config->has_fusion_bias = holds(catalog, prefix, "fc.bias");
    if (!is_eagle3)
        return true;

    config->has_own_embedding |= holds(catalog, prefix, "embed_tokens.weight");
    const StoredTensor **d2t = catalog_find(catalog, "d2t");
    config->has_own_head = d2t || holds(catalog, "", "lm_head.weight");
    if (d2t)
        return read_offsets(config, *d2t, target->vocabulary_size, error);
    return config->logit_count == MIN(config->model.vocabulary_size, target->vocabulary_size) ||
           error_set(error, ERROR_BAD_REQUEST, "%s has a draft_vocab_size, but no tensor d2t.", config->folder);
}

static bool read_head(DraftConfig *config, const ModelConfig *target, Error *error)
{
    config->prefix = "";
    if (config->kind == DRAFT_EAGLE3 && !read_eagle3(config, target, error))
        return false;
    if (config->is_dummy)
        return true;
    Catalog catalog;
    bool ok = catalog_read(&catalog, config->folder, error) && read_layout(config, &catalog, target, error);
    catalog_release(&catalog);
    return ok;
}

static bool read_token_map(DraftConfig *config, const DraftSource *source, Error *error)
{
    const char *path = source->options->speculative_token_map;
    if (!path || config->has_own_head)
        return true;
    if (!token_map_load(&config->token_map, path, source->target->vocabulary_size, error))
        return false;
    config->logit_count = (int32_t)config->token_map.count;
    return true;
}

static bool read_draft(DraftConfig *config, const DraftSource *source, Error *error)
{
    const Options *options = source->options;
    const ModelConfig *target = source->target;
    if (!read_model(config, source, error) || !check_vocabulary(config, target, error))
        return false;
    if (config->kind == DRAFT_EAGLE && (config->model.latent.width || !source->draft_folder))
        config->kind = DRAFT_MTP;
    config->logit_count = MIN(config->model.vocabulary_size, target->vocabulary_size);
    config->has_own_head = config->kind == DRAFT_WHOLE_MODEL;
    int32_t rank_count = options_shard_count(options) > 1 ? 1 : options->tp_size;
    if (rank_count == 1 || config->model.experts.routing.experts == 0)
        config->model.expert_parts = 1;

    bool is_eagle = config->kind == DRAFT_EAGLE || config->kind == DRAFT_EAGLE3;
    return (config->kind != DRAFT_MTP || read_mtp(config, source, error)) &&
           (!is_eagle || read_head(config, target, error)) &&
           (config->kind == DRAFT_WHOLE_MODEL || config->kind == DRAFT_EAGLE3 ||
            check_same("hidden_size", config->model.hidden_width, target->hidden_width, error)) &&
           model_check_split(&config->model, rank_count, 1, error);
}

bool draft_config_load(DraftConfig *config, const DraftSource *source, Error *error)
{
    SpeculationKind kind = speculation_of(source->options).kind;
    *config = (DraftConfig){.kind = kind == SPECULATION_EAGLE3  ? DRAFT_EAGLE3
                                    : kind == SPECULATION_EAGLE ? DRAFT_EAGLE
                                                                : DRAFT_WHOLE_MODEL,
                            .folder = source->draft_folder ? source->draft_folder : source->target_folder,
                            .is_dummy = speculation_has_dummy_draft(source->options)};
    return (read_draft(config, source, error) || error_prefix(error, "The draft model")) &&
           read_token_map(config, source, error);
}

void draft_config_release(DraftConfig *config)
{
    free(config->token_map.items);
}
