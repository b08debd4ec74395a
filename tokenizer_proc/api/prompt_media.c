#include "tokenizer_proc/api/prompt_media.h"

#include <openssl/evp.h>
#include <openssl/sha.h>

#include "tokenizer_proc/api/fields.h"
#include "tokenizer_proc/limits.h"
#include "tokenizer_proc/media/pictures.h"
#include "tokenizer_proc/media/source.h"
#include "tokenizer_proc/media/spectrogram.h"

typedef ARRAY(const Json *) References;

/* A prompt that is being rewritten with its images. */
typedef struct {
    Call *call;
    TokenIds tokens;
    ARRAY(Pb__Media *) media;
} Rewrite;

/* A page of the prefix cache may hold only a few bits of the digest. The secret keeps a client from searching for an
 * image that has the same ones as another's. */
static Pb__Media *make_media(Call *call, int32_t height, int32_t width, void *data, size_t bytes)
{
    Pb__Media *item = ARENA_NEW(&call->arena, Pb__Media);
    pb__media__init(item);
    item->height = height;
    item->width = width;
    item->has_data = item->has_digest = true;
    item->data = (ProtobufCBinaryData){bytes, data};
    item->digest = (ProtobufCBinaryData){SHA256_DIGEST_LENGTH, arena_allocate(&call->arena, SHA256_DIGEST_LENGTH, 1)};
    EVP_MD_CTX *hash = EVP_MD_CTX_new();
    CHECK(hash && EVP_DigestInit(hash, EVP_sha256()) &&
          EVP_DigestUpdate(hash, call->model->media_secret, sizeof call->model->media_secret) &&
          EVP_DigestUpdate(hash, &width, sizeof width) && EVP_DigestUpdate(hash, data, bytes) &&
          EVP_DigestFinal(hash, item->digest.data, NULL));
    EVP_MD_CTX_free(hash);
    return item;
}

static bool has_media_key(const Json *value)
{
    static const char *const keys[] = {"image_data", "audio_data", "image_url", "source"};
    for (JsonMember member = {0}; json_next_member(value, &member);) {
        for (size_t i = 0; i < COUNT_OF(keys); i++)
            if (strcmp(member.key, keys[i]) == 0 && member.value)
                return true;
        if (has_media_key(member.value))
            return true;
    }
    for (size_t i = 0; json_kind(value) == JSON_ARRAY && i < json_count(value); i++)
        if (has_media_key(json_at(value, i)))
            return true;
    return false;
}

/* An earlier response brings its images along. */
bool prompt_media_may_be_in(const ServedModel *model, const Json *body)
{
    return model->config.encoder.tower_kind && (json_get(body, "previous_response_id") || has_media_key(body));
}

static bool read_file(Call *call, const Json *reference, TextBuffer *file, Error *error)
{
    if (call->has_lost_client)
        return error_set(error, ERROR_UNAVAILABLE, "The client has left.");
    if (call->arena.used_bytes > SUBMITTED_BYTES_MAX)
        return error_set(error, ERROR_BAD_REQUEST,
                         "The media before it already take more than %d MiB. Split the request.",
                         SUBMITTED_BYTES_MAX >> 20);
    const Json *url = json_kind(reference) == JSON_OBJECT ? json_get(reference, "url") : reference;
    return fields_require_kind(url, "Its URL or data", JSON_STRING, error) &&
           source_read(json_text(url), call->model->options, &call->downloads, file, error);
}

/* Images */

static bool append_marks(Rewrite *rewrite, const char *text, Error *error)
{
    const ServedModel *model = rewrite->call->model;
    return !*text || (served_model_require_tokenizer(model, "An image", error) &&
                      tokenizer_encode(model->tokenizer, text_of(text), false, &rewrite->tokens, error));
}

static bool append_picture(Rewrite *rewrite, const Picture *picture, Error *error)
{
    if (!append_marks(rewrite, picture->before, error))
        return false;
    Call *call = rewrite->call;
    const VisionConfig *vision = &call->model->config.encoder.vision;
    Image image = picture->image;
    size_t bytes = image.height * image_line_bytes(image);
    Pb__Media *item = make_media(call, image.height, image.width, arena_copy(&call->arena, image.pixels, bytes), bytes);
    item->position = (int32_t)rewrite->tokens.count;
    item->token_count = picture_token_count(picture, vision);
    array_push(&rewrite->media, item);
    for (int32_t i = 0; i < item->token_count; i++)
        array_push(&rewrite->tokens, vision->token);
    return true;
}

static bool append_image(Rewrite *rewrite, const Json *reference, Error *error)
{
    const ServedModel *model = rewrite->call->model;
    if (rewrite->tokens.count >= (size_t)model->config.context_tokens)
        return error_set(error, ERROR_BAD_REQUEST,
                         "The input before it (%zu tokens) is longer than the model's context length (%d tokens).",
                         rewrite->tokens.count, model->config.context_tokens);
    TextBuffer file = {0};
    Image image;
    Pictures pictures = {0};
    bool ok = read_file(rewrite->call, reference, &file, error) &&
              image_decode(text_buffer_view(&file), model->options->max_image_pixels, &image, error) &&
              pictures_make(&pictures, image, &model->config.encoder, error);
    for (size_t i = 0; ok && i < pictures.list.count; i++)
        ok = append_picture(rewrite, &pictures.list.items[i], error);
    ok = ok && append_marks(rewrite, pictures.after, error);
    pictures_release(&pictures);
    text_buffer_release(&file);
    return ok;
}

static bool check_placeholders(const ServedModel *model, TokenList tokens, size_t image_count, Error *error)
{
    if (!encoder_reads_images(&model->config.encoder))
        return error_set(error, ERROR_UNSUPPORTED, "There are images, in image_data or image_url, and %s takes none.",
                         model->config.architecture);
    int32_t placeholder = model->config.encoder.vision.token;
    size_t count = 0;
    for (size_t i = 0; i < tokens.count; i++)
        count += tokens.items[i] == placeholder;
    Text spelling = model->tokenizer ? tokenizer_token_spelling(model->tokenizer, placeholder) : TEXT("");
    return count == image_count ||
           error_set(error, ERROR_BAD_REQUEST,
                     "There are %zu images, and the prompt has the token %.*s (%d) %zu times. Each image needs one.",
                     image_count, TEXT_ARGUMENTS(spelling), placeholder, count);
}

static bool add_images(Call *call, Prompt *prompt, const References *images, Error *error)
{
    if (images->count == 0)
        return true;
    Rewrite rewrite = {.call = call};
    bool ok = check_placeholders(call->model, prompt->tokens, images->count, error);
    for (size_t i = 0, next = 0; ok && i < prompt->tokens.count; i++) {
        if (prompt->tokens.items[i] != call->model->config.encoder.vision.token)
            array_push(&rewrite.tokens, prompt->tokens.items[i]);
        else if (!append_image(&rewrite, images->items[next++], error))
            ok = error_prefix(error, "Image %zu", next - 1);
    }
    if (ok) {
        prompt->tokens =
            (TokenList){arena_copy(&call->arena, rewrite.tokens.items, rewrite.tokens.count * sizeof(int32_t)),
                        rewrite.tokens.count};
        prompt->media =
            (MediaList){arena_copy(&call->arena, rewrite.media.items, rewrite.media.count * sizeof(Pb__Media *)),
                        rewrite.media.count};
    }
    free(rewrite.tokens.items);
    free(rewrite.media.items);
    return ok;
}

bool prompt_media_read_messages(Call *call, const Json *messages, Prompt *prompt, Error *error)
{
    References images = {0};
    for (size_t i = 0; i < json_count(messages); i++) {
        const Json *parts = json_get(json_at(messages, i), "content");
        for (size_t part = 0; part < json_count(parts); part++)
            if (text_is(json_text(json_get(json_at(parts, part), "type")), "image_url"))
                array_push(&images, json_get(json_at(parts, part), "image_url"));
    }
    bool ok = add_images(call, prompt, &images, error);
    free(images.items);
    return ok;
}

/* Audio */

size_t prompt_media_window_samples(const ServedModel *model)
{
    return (size_t)2 * model->config.encoder.audio.rows * SPECTROGRAM_HOP;
}

Pb__Media *prompt_media_hear(Call *call, const float *samples, size_t count)
{
    const AudioConfig *audio = &call->model->config.encoder.audio;
    size_t values = (size_t)2 * audio->rows * audio->mel_bins;
    float *levels = ARENA_ARRAY(&call->arena, float, values);
    spectrogram_make(samples, count, 2 * audio->rows, audio->mel_bins, levels);
    Pb__Media *window = make_media(call, 2 * audio->rows, audio->mel_bins, levels, values * sizeof *levels);
    window->token_count = audio->span_tokens;
    window->is_attended = true;
    return window;
}

void prompt_media_begin_with(Call *call, Prompt *prompt, Pb__Media *window)
{
    TokenList own = prompt->tokens;
    prompt->tokens = (TokenList){ARENA_ARRAY(&call->arena, int32_t, window->token_count + own.count),
                                 window->token_count + own.count};
    for (size_t i = 0; i < own.count; i++)
        prompt->tokens.items[window->token_count + i] = own.items[i];
    prompt->media = (MediaList){arena_copy(&call->arena, &window, sizeof(Pb__Media *)), 1};
}

static bool add_audio(Call *call, Prompt *prompt, const References *recordings, Error *error)
{
    const ServedModel *model = call->model;
    if (recordings->count == 0)
        return true;
    if (model->config.encoder.tower_kind != TOWER_WHISPER)
        return error_set(error, ERROR_UNSUPPORTED, "audio_data is set, but %s does not take audio.",
                         model->config.architecture);
    if (recordings->count > 1 || prompt->tokens.count == 0)
        return error_set(error, ERROR_BAD_REQUEST,
                         "A prompt takes one recording in audio_data, and at least one token.");
    TextBuffer file = {0};
    Samples samples = {0};
    size_t most = prompt_media_window_samples(model);
    bool ok = read_file(call, recordings->items[0], &file, error) &&
              audio_decode(text_buffer_view(&file), most, &samples, error);
    if (ok)
        prompt_media_begin_with(call, prompt, prompt_media_hear(call, samples.items, samples.count));
    else if (error->kind == ERROR_UNSUPPORTED)
        error_write(error, ERROR_BAD_REQUEST,
                    "It is longer than %zu seconds. /v1/audio/transcriptions takes longer ones.", most / AUDIO_RATE);
    free(samples.items);
    text_buffer_release(&file);
    return ok || error_prefix(error, "audio_data");
}

/* Fields */

typedef bool MediaAdder(Call *call, Prompt *prompt, const References *references, Error *error);

/* A lone prompt takes all that is listed. In a batch, each prompt takes its own entry, or all take the one value. */
static bool read_field(Call *call, const Json *body, const char *key, MediaAdder *add, Error *error)
{
    Request *request = &call->request;
    bool ok = true;
    for (size_t i = 0; ok && i < request->prompt_count && fields_is_set(json_get(body, key)); i++) {
        const Json *value = json_get(body, key);
        if ((request->prompt_count > 1 || json_kind(json_at(value, 0)) == JSON_ARRAY) &&
            !fields_pick(call, body, key, i, &value, error))
            return false;
        References references = {0};
        for (size_t item = 0; json_kind(value) == JSON_ARRAY && item < json_count(value); item++)
            array_push(&references, json_at(value, item));
        if (value && json_kind(value) != JSON_ARRAY)
            array_push(&references, value);
        ok = add(call, &request->prompts[i], &references, error) ||
             (request->prompt_count > 1 && error_prefix(error, "Prompt %zu", i));
        free(references.items);
    }
    return ok;
}

bool prompt_media_read_fields(Call *call, const Json *body, Error *error)
{
    return read_field(call, body, "image_data", add_images, error) &&
           read_field(call, body, "audio_data", add_audio, error);
}
