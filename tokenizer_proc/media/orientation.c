#include "tokenizer_proc/media/orientation.h"

#include <stdlib.h>

#include "common/arithmetic.h"

#define EXIF_MARK TEXT("Exif\0\0")

enum {
    UPRIGHT = 1,
    ORIENTATION_TAG = 0x112,
    TAG_BYTES = 12,
    TYPE_LONG = 4,
    JPEG_APP1 = 0xe1,
    JPEG_START_OF_SCAN = 0xda,
};

/* 0 past the end. */
static size_t number_at(Text bytes, size_t at, size_t width, bool is_big_endian)
{
    size_t number = 0;
    for (size_t i = 0; at + width <= bytes.length && i < width; i++)
        number = number << 8 | (uint8_t)bytes.bytes[at + (is_big_endian ? i : width - 1 - i)];
    return number;
}

static Text part_of(Text bytes, size_t at, size_t length)
{
    return text_slice(bytes, MIN(at, bytes.length), MIN(at + length, bytes.length));
}

static Orientation orientation_of_exif(Text block)
{
    if (text_starts_with(block, EXIF_MARK))
        block = text_slice(block, EXIF_MARK.length, block.length);
    bool is_big = text_starts_with(block, TEXT("MM"));
    size_t directory = number_at(block, 4, 4, is_big), count = number_at(block, directory, 2, is_big);
    for (size_t tag = directory + 2; count > 0; count--, tag += TAG_BYTES)
        if (number_at(block, tag, 2, is_big) == ORIENTATION_TAG)
            return (Orientation)number_at(block, tag + 8, number_at(block, tag + 2, 2, is_big) == TYPE_LONG ? 4 : 2,
                                          is_big);
    return UPRIGHT;
}

Orientation orientation_of_jpeg(Text file)
{
    for (size_t at = 2; number_at(file, at, 1, true) == UINT8_MAX;) {
        size_t marker = number_at(file, at + 1, 1, true), length = number_at(file, at + 2, 2, true);
        if (marker == JPEG_START_OF_SCAN)
            break;
        Text segment = part_of(file, at + 4, MAX(length, 2) - 2);
        if (marker == JPEG_APP1 && text_starts_with(segment, EXIF_MARK))
            return orientation_of_exif(segment);
        at += marker == UINT8_MAX ? 1 : 2 + length;
    }
    return UPRIGHT;
}

Orientation orientation_of_png(Text file)
{
    for (size_t at = 8; at < file.length; at += 12 + number_at(file, at, 4, true))
        if (text_is(part_of(file, at + 4, 4), "eXIf"))
            return orientation_of_exif(part_of(file, at + 8, number_at(file, at, 4, true)));
    return UPRIGHT;
}

Orientation orientation_of_webp(Text file)
{
    for (size_t at = 12; at < file.length; at += 8 + ROUND_UP(number_at(file, at + 4, 4, false), 2))
        if (text_is(part_of(file, at, 4), "EXIF"))
            return orientation_of_exif(part_of(file, at + 8, number_at(file, at + 4, 4, false)));
    return UPRIGHT;
}

Image orientation_undo(Orientation orientation, Image image)
{
    if (orientation <= UPRIGHT || orientation > 8)
        return image;
    bool swaps_sides = orientation >= 5;
    bool from_right = orientation == 2 || orientation == 3 || orientation >= 7;
    bool from_bottom = orientation == 3 || orientation == 4 || orientation == 6 || orientation == 7;
    Image upright = swaps_sides ? image_create(image.width, image.height) : image_create(image.height, image.width);
    for (int32_t y = 0; y < image.height; y++) {
        for (int32_t x = 0; x < image.width; x++) {
            const uint8_t *from =
                image_pixel(image, from_bottom ? image.height - 1 - y : y, from_right ? image.width - 1 - x : x);
            memcpy(swaps_sides ? image_pixel(upright, x, y) : image_pixel(upright, y, x), from, COLOUR_CHANNELS);
        }
    }
    free(image.pixels);
    return upright;
}
