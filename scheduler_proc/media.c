#include "scheduler_proc/media.h"

enum {
    DIGEST_WORDS = 8,
};

static bool fits(const Pb__Submit *submit, const Pb__Media *item, int64_t earliest)
{
    int64_t end = (int64_t)item->position + item->token_count;
    /* An attended item has no rows, so a token must follow it. */
    if (item->position < earliest || item->token_count <= 0 || end + item->is_attended > (int64_t)submit->n_prompt ||
        (item->is_attended && item->position > 0) || item->digest.len != DIGEST_WORDS * sizeof(int32_t))
        return false;
    for (int64_t position = item->position; position < end; position++)
        if (submit->prompt[position] != submit->prompt[submit->media[0]->position])
            return false;
    return true;
}

bool media_check(const Pb__Submit *submit, Error *error)
{
    int64_t earliest = 0;
    for (size_t i = 0; i < submit->n_media; i++) {
        if (!fits(submit, submit->media[i], earliest))
            return error_set(error, ERROR_BAD_REQUEST, "Item %zu of the media does not fit the prompt.", i);
        earliest = (int64_t)submit->media[i]->position + submit->media[i]->token_count;
    }
    return true;
}

RequestMedia media_take(const Pb__Submit *submit, int32_t *tokens, Arena *arena)
{
    if (submit->n_media == 0)
        return (RequestMedia){0};
    const Pb__Media *first = submit->media[0];
    RequestMedia media = {ARENA_ARRAY(arena, Pb__Media *, submit->n_media), submit->n_media, tokens[first->position],
                          first->is_attended ? first->token_count : 0};
    for (size_t i = 0; i < media.count; i++) {
        Pb__Media *item = media.items[i] = arena_copy(arena, submit->media[i], sizeof *item);
        int32_t words[DIGEST_WORDS];
        memcpy(words, item->digest.data, sizeof words);
        for (int32_t offset = 0; offset < item->token_count; offset++)
            tokens[item->position + offset] = words[offset % DIGEST_WORDS] | INT32_MIN;
        item->base.n_unknown_fields = 0;
        item->has_digest = false;
        item->data.data = item->data.len ? arena_copy(arena, item->data.data, item->data.len) : NULL;
    }
    return media;
}

void media_describe(const RequestMedia *media, int32_t cached_tokens, Pb__Admission *admission, Arena *arena)
{
    if (media->count == 0)
        return;
    admission->has_cached_tokens = true;
    admission->cached_tokens = cached_tokens;
    admission->media = ARENA_ARRAY(arena, Pb__Media *, media->count);
    admission->n_media = media->count;
    for (size_t i = 0; i < media->count; i++) {
        Pb__Media *item = admission->media[i] = arena_copy(arena, media->items[i], sizeof *item);
        item->has_data = item->position + item->token_count > cached_tokens;
    }
}
