/* media_driver reads a file from its input, and writes what Sluice makes of it to its output:
 *
 *     media_driver image [WIDTH HEIGHT FILTER]   a PPM file, resized if asked
 *     media_driver audio                         the samples, as floats
 *     media_driver spectrogram BINS              30 s of frames, as floats */
#include <stdio.h>

#include "tokenizer_proc/media/audio.h"
#include "tokenizer_proc/media/resize.h"
#include "tokenizer_proc/media/spectrogram.h"

enum {
    PIXELS_MAX = 1 << 22,
    FRAMES = 3000,
};

static int32_t number_of(const char *digits)
{
    return (int32_t)strtol(digits, NULL, 10);
}

static bool write_image(Text file, char **size, Error *error)
{
    Image image;
    if (!image_decode(file, PIXELS_MAX, &image, error))
        return false;
    if (size[0])
        image = image_resize(image, number_of(size[1]), number_of(size[0]), (ResizeFilter)number_of(size[2]));
    printf("P6 %d %d 255\n", image.width, image.height);
    fwrite(image.pixels, image_line_bytes(image), image.height, stdout);
    free(image.pixels);
    return true;
}

static bool write_audio(Text file, const char *bins, Error *error)
{
    Samples samples = {0};
    bool ok = audio_decode(file, AUDIO_SAMPLES_MAX, &samples, error);
    if (ok && bins) {
        size_t count = (size_t)FRAMES * number_of(bins);
        float *levels = NEW_ARRAY(float, count);
        spectrogram_make(samples.items, samples.count, FRAMES, number_of(bins), levels);
        fwrite(levels, sizeof *levels, count, stdout);
        free(levels);
    } else if (ok) {
        fwrite(samples.items, sizeof *samples.items, samples.count, stdout);
    }
    free(samples.items);
    return ok;
}

int main(int count, char **arguments)
{
    CHECK(count >= 2);
    TextBuffer file = {0};
    char block[4096];
    for (size_t length; (length = fread(block, 1, sizeof block, stdin)) > 0;)
        text_buffer_append(&file, (Text){block, length});
    Error error;
    bool ok = strcmp(arguments[1], "image") == 0 ? write_image(text_buffer_view(&file), arguments + 2, &error)
                                                 : write_audio(text_buffer_view(&file), arguments[2], &error);
    if (!ok)
        fprintf(stderr, "%s\n", error.message);
    text_buffer_release(&file);
    return ok ? 0 : 2;
}
