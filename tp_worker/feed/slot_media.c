#include "tp_worker/feed/slot_media.h"

void slot_media_release(SlotMedia *media)
{
    arena_release(&media->arena);
}

static bool is_image(const Pb__Media *image, const EncoderConfig *config)
{
    const VisionConfig *vision = &config->vision;
    int32_t side = vision_token_side(vision);
    bool is_tile = image->height == vision->tile_side && image->width == vision->tile_side;
    bool is_whole_tokens = image->height > 0 && image->height % side == 0 && image->width % side == 0;
    return !image->is_attended && (config->tower_kind == TOWER_QWEN ? is_whole_tokens : is_tile) &&
           image->token_count == (int64_t)(image->height / side) * (image->width / side) &&
           image->token_count <= vision->tokens_max;
}

static bool is_audio(const Pb__Media *window, const Pb__Admission *admission, const AudioConfig *audio)
{
    return window->is_attended && window->position == 0 && window->token_count == audio->span_tokens &&
           admission->computed_tokens >= audio->span_tokens && window->height == 2 * audio->rows &&
           window->width == audio->mel_bins;
}

static bool fits(const Pb__Media *item, int32_t earliest, const Pb__Admission *admission, const EncoderConfig *config)
{
    bool sees = encoder_reads_images(config);
    if (!config->tower_kind || item->position < earliest || item->token_count <= 0 ||
        item->token_count > admission->prompt_tokens - item->position ||
        !(sees ? is_image(item, config) : is_audio(item, admission, &config->audio)))
        return false;
    return item->position + item->token_count <= admission->cached_tokens ||
           item->data.len == (size_t)item->height * item->width * (sees ? COLOUR_CHANNELS : sizeof(float));
}

bool slot_media_admit(SlotMedia *media, const Pb__Admission *admission, const EncoderConfig *config, Error *error)
{
    slot_media_release(media);
    const Pb__Scoring *scoring = admission->scoring;
    bool has_types = scoring && scoring->has_second_type_start && config->type_count > 1;
    *media = (SlotMedia){.cached_tokens = admission->cached_tokens,
                         .prompt_tokens = admission->prompt_tokens,
                         .second_type_start = has_types ? scoring->second_type_start : INT32_MAX};
    if (admission->n_media > 0 &&
        (admission->cached_tokens < 0 || admission->cached_tokens > admission->computed_tokens))
        return error_set(error, ERROR_SYSTEM, "Slot %d has more tokens cached than computed.", admission->slot);
    media->items = ARENA_ARRAY(&media->arena, Pb__Media *, admission->n_media);
    for (int32_t earliest = 0; media->count < admission->n_media; media->count++) {
        Pb__Media item = *admission->media[media->count];
        if (!fits(&item, earliest, admission, config))
            return error_set(error, ERROR_SYSTEM, "The media of slot %d do not suit the model.", admission->slot);
        item.data.data = item.data.len ? arena_copy(&media->arena, item.data.data, item.data.len) : NULL;
        item.digest = (ProtobufCBinaryData){0};
        media->items[media->count] = arena_copy(&media->arena, &item, sizeof item);
        earliest = item.position + item.token_count;
    }
    return true;
}
