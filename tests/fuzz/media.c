/* A client's images and recordings, as files. request.c has the ways in which they arrive. */
#include <math.h>

#include "tests/fuzz/fuzz.h"
#include "tokenizer_proc/media/audio.h"
#include "tokenizer_proc/media/pictures.h"
#include "tokenizer_proc/media/spectrogram.h"

enum {
    PIXELS_MAX = 1 << 12,
    SAMPLES_MAX = AUDIO_RATE,
    WINDOW_SAMPLES = AUDIO_RATE * 2 / 3,
    FRAMES = 4,
    MEL_BINS = 8,
};

static void check_pictures(Image image, const EncoderConfig *tower)
{
    Pictures pictures = {0};
    bool ok = pictures_make(&pictures, image_crop(image, 0, 0, image.height, image.width), tower, &(Error){0});
    int32_t side = vision_token_side(&tower->vision);
    for (size_t i = 0; ok && i < pictures.list.count; i++) {
        const Picture *picture = &pictures.list.items[i];
        int32_t tokens = picture_token_count(picture, &tower->vision);
        CHECK(tokens > 0 && tokens <= tower->vision.tokens_max);
        CHECK(picture->image.height * picture->image.width == tokens * side * side);
    }
    pictures_release(&pictures);
}

void fuzz_image(Text input)
{
    Image image;
    if (!image_decode(input, PIXELS_MAX, &image, &(Error){0}))
        return;
    EncoderConfig tower = {.vision = {.patch_side = 2,
                                      .merge_side = 2,
                                      .tokens_max = 16,
                                      .filter = FILTER_LANCZOS + input.length % 3,
                                      .tile_side = 8,
                                      .longest_side = 20,
                                      .is_tiled = true,
                                      .pixels_min = 40,
                                      .pixels_max = 200}};
    for (tower.tower_kind = TOWER_IDEFICS3; tower.tower_kind <= TOWER_QWEN; tower.tower_kind++)
        check_pictures(image, &tower);
    free(image.pixels);
}

void fuzz_audio(Text input)
{
    Samples samples = {0};
    bool ok = audio_decode(input, SAMPLES_MAX, &samples, &(Error){0});
    CHECK(!ok || samples.count <= SAMPLES_MAX);
    for (size_t start = 0, end; ok && start < samples.count; start = end) {
        end = audio_window_end(&samples, start, WINDOW_SAMPLES);
        CHECK(end > start && end - start <= WINDOW_SAMPLES);
        float levels[FRAMES * MEL_BINS];
        spectrogram_make(samples.items + start, end - start, FRAMES, MEL_BINS, levels);
        for (size_t i = 0; i < COUNT_OF(levels); i++)
            CHECK(isfinite(levels[i]));
    }
    free(samples.items);
}
