/* Images in memory, and reading them from JPEG, PNG and WebP files. */
#pragma once

#include <stdint.h>

#include "common/encoder_config.h"
#include "common/error.h"
#include "common/text.h"

/* 8-bit RGB, line by line. Release it with free(pixels). */
typedef struct {
    uint8_t *pixels;
    int32_t height;
    int32_t width;
} Image;

static inline size_t image_line_bytes(Image image)
{
    return (size_t)image.width * COLOUR_CHANNELS;
}

static inline uint8_t *image_pixel(Image image, int32_t y, int32_t x)
{
    return image.pixels + y * image_line_bytes(image) + (size_t)x * COLOUR_CHANNELS;
}

Image image_create(int32_t height, int32_t width);
Image image_crop(Image image, int32_t top, int32_t left, int32_t height, int32_t width);

/* Gives what Pillow's exif_transpose and convert("RGB") do: upright, and with any alpha dropped. The size is checked
 * before anything is decoded. On failure there is nothing to release. */
bool image_decode(Text file, int64_t pixels_max, Image *image, Error *error);
