#include "common/vision_config.h"

#include "common/arithmetic.h"
#include "common/memory.h"
#include "common/stack_config.h"
#include "common/tokenizer_file.h"

enum {
    PATCH_SIDE_MAX = 64,
    SIDE_MAX = 4096,
    PIXELS_MAX = 1 << 25,
};

static bool read_patches(VisionConfig *vision, const Json *model, const Json *tower, Error *error)
{
    return json_field_int32(model, "image_token_id", 0, INT32_MAX, &vision->token, error) &&
           json_field_int32(tower, "patch_size", 1, PATCH_SIDE_MAX, &vision->patch_side, error);
}

bool vision_config_read_idefics3(EncoderConfig *encoder, const Json *model, Error *error)
{
    const Json *tower = json_get(model, "vision_config");
    VisionConfig *vision = &encoder->vision;
    encoder->tower_kind = TOWER_IDEFICS3;
    encoder->tower = (StackConfig){12, 1152, 3072, 16, 1e-6f, NONLINEARITY_GELU_TANH};
    *vision = (VisionConfig){.token = 128257,
                             .patch_side = 32,
                             .merge_side = 2,
                             .filter = FILTER_LANCZOS,
                             .means = {0.5f, 0.5f, 0.5f},
                             .deviations = {0.5f, 0.5f, 0.5f},
                             .tile_side = 224,
                             .longest_side = 4 * 364,
                             .is_tiled = true,
                             .frames = 1};
    if (!stack_config_read(&encoder->tower, tower, &usual_stack_keys, error) ||
        !read_patches(vision, model, tower, error) ||
        !json_field_int32(tower, "image_size", 1, SIDE_MAX, &vision->tile_side, error) ||
        !json_field_int32(model, "scale_factor", 1, MERGE_SIDE_MAX, &vision->merge_side, error))
        return false;
    int32_t patches = vision->tile_side / vision->patch_side;
    if (patches == 0 || patches % vision->merge_side != 0)
        return error_set(error, ERROR_BAD_REQUEST,
                         "A tile has %d patches a side, which scale_factor (%d) does not divide.", patches,
                         vision->merge_side);
    vision->window_side = patches / vision->merge_side;
    vision->tokens_max = vision->window_side * vision->window_side;
    return true;
}

static bool read_windows(VisionConfig *vision, const Json *tower, Error *error)
{
    int32_t window_pixels = 112;
    if (!json_field_int32(tower, "window_size", vision_token_side(vision), SIDE_MAX, &window_pixels, error))
        return false;
    vision->window_side = MAX(window_pixels / vision_token_side(vision), 1);
    const Json *layers = json_get(tower, "fullatt_block_indexes");
    vision->full_layers = layers ? 0 : 0x80808080;
    for (size_t i = 0; i < json_count(layers); i++) {
        int64_t layer = json_integer(json_at(layers, i));
        if (layer < 0 || layer >= TOWER_LAYERS_MAX)
            return error_set(error, ERROR_UNSUPPORTED, "fullatt_block_indexes must be below %d.", TOWER_LAYERS_MAX);
        vision->full_layers |= UINT64_C(1) << layer;
    }
    return true;
}

bool vision_config_read_qwen(EncoderConfig *encoder, const Json *model, Error *error)
{
    static const StackKeys keys = {"depth", "hidden_size", "intermediate_size", "num_heads", NULL};
    const Json *tower = json_get(model, "vision_config");
    VisionConfig *vision = &encoder->vision;
    encoder->tower_kind = TOWER_QWEN;
    encoder->tower = (StackConfig){32, 3584, 3420, 16, .norm_epsilon = 1e-6f};
    *vision = (VisionConfig){.token = 151655,
                             .patch_side = 14,
                             .merge_side = 2,
                             .filter = FILTER_BICUBIC,
                             .means = {0.48145466f, 0.4578275f, 0.40821073f},
                             .deviations = {0.26862954f, 0.26130258f, 0.27577711f},
                             .pixels_min = 56 * 56,
                             .pixels_max = 28 * 28 * 1280,
                             .frames = 2,
                             .rope_theta = 10000};
    if (json_get(tower, "hidden_act") && !text_is(json_text(json_get(tower, "hidden_act")), "silu"))
        return error_set(error, ERROR_UNSUPPORTED, "The hidden_act of vision_config must be silu.");
    return stack_config_read(&encoder->tower, tower, &keys, error) && read_patches(vision, model, tower, error) &&
           json_field_int32(tower, "spatial_merge_size", 1, MERGE_SIDE_MAX, &vision->merge_side, error) &&
           json_field_int32(tower, "temporal_patch_size", 1, 8, &vision->frames, error) &&
           json_field_real(json_get(tower, "rope_parameters"), "rope_theta", &vision->rope_theta, error) &&
           read_windows(vision, tower, error);
}

static bool read_channels(const Json *processor, const char *key, float *values, Error *error)
{
    const Json *given = json_get(processor, key);
    for (size_t i = 0; given && i < COLOUR_CHANNELS; i++) {
        const Json *value = json_count(given) == COLOUR_CHANNELS ? json_at(given, i) : given;
        if (!json_is_number(value))
            return error_set(error, ERROR_BAD_REQUEST, "%s must be a number or three of them.", key);
        values[i] = (float)json_number(value);
    }
    return true;
}

static bool read_colours(VisionConfig *vision, const Json *processor, Error *error)
{
    bool rescales = true, normalizes = true;
    double factor = 1.0 / 255;
    int32_t filter = vision->filter;
    if (!json_field_bool(processor, "do_rescale", &rescales, error) ||
        !json_field_bool(processor, "do_normalize", &normalizes, error) ||
        !json_field_real(processor, "rescale_factor", &factor, error) ||
        !json_field_int32(processor, "resample", FILTER_LANCZOS, FILTER_BICUBIC, &filter, error) ||
        !read_channels(processor, "image_mean", vision->means, error) ||
        !read_channels(processor, "image_std", vision->deviations, error))
        return false;
    vision->filter = (ResizeFilter)filter;
    factor = rescales ? factor : 1;
    for (int i = 0; i < COLOUR_CHANNELS; i++) {
        if (factor <= 0 || vision->deviations[i] <= 0)
            return error_set(error, ERROR_BAD_REQUEST, "rescale_factor and image_std must be above 0.");
        vision->means[i] = normalizes ? (float)(vision->means[i] / factor) : 0;
        vision->deviations[i] = (float)((normalizes ? vision->deviations[i] : 1) / factor);
    }
    return true;
}

static bool read_tiling(VisionConfig *vision, const Json *processor, Error *error)
{
    bool resizes = true;
    int32_t tile_side = 364;
    if (!json_field_bool(processor, "do_resize", &resizes, error) ||
        !json_field_bool(processor, "do_image_splitting", &vision->is_tiled, error) ||
        !json_field_int32(json_get(processor, "size"), "longest_edge", 1, SIDE_MAX, &vision->longest_side, error) ||
        !json_field_int32(json_get(processor, "max_image_size"), "longest_edge", 1, SIDE_MAX, &tile_side, error))
        return false;
    if (!resizes || json_get(json_get(processor, "size"), "height"))
        return error_set(error, ERROR_UNSUPPORTED, "Images must be resized, to the longest_edge of size.");
    return tile_side == vision->tile_side ||
           error_set(error, ERROR_UNSUPPORTED, "max_image_size (%d) must be the tower's image_size (%d).", tile_side,
                     vision->tile_side);
}

static bool read_pixel_bounds(VisionConfig *vision, const Json *processor, int32_t context_tokens, Error *error)
{
    const Json *size = json_get(processor, "size");
    int32_t token_pixels = vision_token_side(vision) * vision_token_side(vision);
    if (!json_field_int32(size, "shortest_edge", 1, PIXELS_MAX, &vision->pixels_min, error) ||
        !json_field_int32(size, "longest_edge", token_pixels, PIXELS_MAX, &vision->pixels_max, error) ||
        !json_field_int32(processor, "min_pixels", 1, PIXELS_MAX, &vision->pixels_min, error) ||
        !json_field_int32(processor, "max_pixels", token_pixels, PIXELS_MAX, &vision->pixels_max, error))
        return false;
    /* A thin image's short side is rounded up to one token, and a small image's sides both are. */
    vision->tokens_max = MIN(MAX(MAX(vision->pixels_max, 4 * vision->pixels_min) / token_pixels, 256), context_tokens);
    return true;
}

bool vision_config_load_processor(EncoderConfig *encoder, const char *folder, int32_t context_tokens, Error *error)
{
    Json *whole, *own = NULL;
    bool ok = tokenizer_file_parse(folder, "processor_config.json", false, &whole, error);
    const Json *processor = json_get(whole, "image_processor");
    if (ok && !processor) {
        ok = tokenizer_file_parse(folder, "preprocessor_config.json", true, &own, error);
        processor = own;
    }
    VisionConfig *vision = &encoder->vision;
    ok = ok && ((read_colours(vision, processor, error) &&
                 (encoder->tower_kind == TOWER_QWEN ? read_pixel_bounds(vision, processor, context_tokens, error)
                                                    : read_tiling(vision, processor, error))) ||
                error_prefix(error, "The image processor of %s", folder));
    json_release(whole);
    json_release(own);
    return ok;
}
