#include "tokenizer_proc/media/image.h"

#include <png.h>
#include <turbojpeg.h>
#include <webp/decode.h>

#include "common/memory.h"
#include "tokenizer_proc/media/orientation.h"

enum {
    SIDE_MAX = 1 << 15,
    INK_CHANNELS = 4,
};

typedef struct {
    Text file;
    int64_t pixels_max;
    Image image;
    Orientation orientation;
    Error *error;
} Decoding;

Image image_create(int32_t height, int32_t width)
{
    return (Image){memory_allocate((size_t)height * width, COLOUR_CHANNELS), height, width};
}

Image image_crop(Image image, int32_t top, int32_t left, int32_t height, int32_t width)
{
    Image part = image_create(height, width);
    for (int32_t y = 0; y < height; y++)
        memcpy(image_pixel(part, y, 0), image_pixel(image, top + y, left), image_line_bytes(part));
    return part;
}

static bool make_room(Decoding *decoding, int64_t height, int64_t width)
{
    if (height < 1 || width < 1 || height > SIDE_MAX || width > SIDE_MAX || height * width > decoding->pixels_max)
        return error_set(decoding->error, ERROR_BAD_REQUEST,
                         "It is %ld by %ld pixels; the limits are %d a side and %ld in all (--max-image-pixels).",
                         (long)width, (long)height, SIDE_MAX, (long)decoding->pixels_max);
    decoding->image = image_create((int32_t)height, (int32_t)width);
    return true;
}

static bool refuse_damage(Error *error, const char *format, const char *cause)
{
    return error_set(error, ERROR_BAD_REQUEST, "The %s file cannot be decoded: %s.", format, cause);
}

/* JPEG */

/* Like Pillow, it takes a file with stray bytes, but not one that is cut short. */
static bool is_usable(tjhandle decoder, int status, Error *error)
{
    return status == 0 ||
           (tjGetErrorCode(decoder) == TJERR_WARNING && !strstr(tjGetErrorStr2(decoder), "Premature end")) ||
           refuse_damage(error, "JPEG", tjGetErrorStr2(decoder));
}

/* JPEG stores how little there is of each ink. */
static void mix_inks(Image image, const uint8_t *inks)
{
    uint8_t *out = image.pixels;
    for (size_t i = 0; i < (size_t)image.height * image.width; i++, inks += INK_CHANNELS)
        for (int channel = 0; channel < COLOUR_CHANNELS; channel++)
            *out++ = (uint8_t)((inks[channel] * inks[INK_CHANNELS - 1] + 127) / 255);
}

static bool decode_jpeg(Decoding *decoding)
{
    const unsigned char *bytes = (const unsigned char *)decoding->file.bytes;
    size_t length = decoding->file.length;
    tjhandle decoder = tjInitDecompress();
    CHECK(decoder);
    int width = 0, height = 0, sampling, colours = TJCS_RGB;
    /* Its status says little: it fails on chroma sampling that it has no name for, and passes a file with no image. */
    tjDecompressHeader3(decoder, bytes, length, &width, &height, &sampling, &colours);
    bool ok = width > 0 ? make_room(decoding, height, width)
                        : refuse_damage(decoding->error, "JPEG", "its header is damaged or of an unknown kind");
    if (ok) {
        uint8_t *inks =
            colours == TJCS_CMYK || colours == TJCS_YCCK ? memory_allocate((size_t)height * width, INK_CHANNELS) : NULL;
        int status = tjDecompress2(decoder, bytes, length, inks ? inks : decoding->image.pixels, width, 0, height,
                                   inks ? TJPF_CMYK : TJPF_RGB, TJFLAG_LIMITSCANS);
        ok = is_usable(decoder, status, decoding->error);
        if (inks)
            mix_inks(decoding->image, inks);
        free(inks);
    }
    tjDestroy(decoder);
    decoding->orientation = orientation_of_jpeg(decoding->file);
    return ok;
}

/* PNG */

static void give_png_bytes(png_structp png, png_bytep out, size_t count)
{
    Text *rest = png_get_io_ptr(png);
    if (count > rest->length)
        png_error(png, "it is cut short");
    memcpy(out, rest->bytes, count);
    *rest = text_slice(*rest, count, rest->length);
}

static void fail_png(png_structp png, png_const_charp cause)
{
    refuse_damage(png_get_error_ptr(png), "PNG", cause);
    png_longjmp(png, 1);
}

static void ignore_png_warning(png_structp png, png_const_charp warning)
{
    (void)png, (void)warning;
}

static bool read_png(Decoding *decoding, png_structp png, png_infop info)
{
    png_read_info(png, info);
    if (!make_room(decoding, png_get_image_height(png, info), png_get_image_width(png, info)))
        return false;
    png_set_expand(png);
    png_set_strip_16(png);
    png_set_strip_alpha(png);
    png_set_gray_to_rgb(png);
    int passes = png_set_interlace_handling(png);
    png_read_update_info(png, info);
    CHECK(png_get_rowbytes(png, info) == image_line_bytes(decoding->image));
    for (int32_t line = 0; line < passes * decoding->image.height; line++)
        png_read_row(png, image_pixel(decoding->image, line % decoding->image.height, 0), NULL);
    return true;
}

static bool catch_png_errors(Decoding *decoding, png_structp png, png_infop info)
{
    if (setjmp(png_jmpbuf(png)))
        return false;
    return read_png(decoding, png, info);
}

static bool decode_png(Decoding *decoding)
{
    Text rest = decoding->file;
    png_structp png = png_create_read_struct(PNG_LIBPNG_VER_STRING, decoding->error, fail_png, ignore_png_warning);
    png_infop info = png_create_info_struct(png);
    CHECK(png && info);
    png_set_read_fn(png, &rest, give_png_bytes);
    /* Compressed text and profiles could be made to take any time and memory, and nothing here needs them. */
    png_set_keep_unknown_chunks(png, PNG_HANDLE_CHUNK_NEVER, NULL, -1);
    bool ok = catch_png_errors(decoding, png, info);
    png_destroy_read_struct(&png, &info, NULL);
    decoding->orientation = orientation_of_png(decoding->file);
    return ok;
}

/* WebP */

static bool decode_webp(Decoding *decoding)
{
    const uint8_t *bytes = (const uint8_t *)decoding->file.bytes;
    WebPBitstreamFeatures features;
    if (WebPGetFeatures(bytes, decoding->file.length, &features) != VP8_STATUS_OK)
        return refuse_damage(decoding->error, "WebP", "its header is damaged");
    if (features.has_animation)
        return error_set(decoding->error, ERROR_UNSUPPORTED, "It is an animated WebP file, which is not supported.");
    if (!make_room(decoding, features.height, features.width))
        return false;
    Image image = decoding->image;
    decoding->orientation = orientation_of_webp(decoding->file);
    return WebPDecodeRGBInto(bytes, decoding->file.length, image.pixels, image.height * image_line_bytes(image),
                             (int)image_line_bytes(image)) ||
           refuse_damage(decoding->error, "WebP", "it is damaged or cut short");
}

bool image_decode(Text file, int64_t pixels_max, Image *image, Error *error)
{
    Decoding decoding = {file, pixels_max, .error = error};
    bool is_webp =
        text_starts_with(file, TEXT("RIFF")) && file.length >= 12 && text_is(text_slice(file, 8, 12), "WEBP");
    bool ok = text_starts_with(file, TEXT("\xff\xd8\xff")) ? decode_jpeg(&decoding)
              : text_starts_with(file, TEXT("\x89PNG"))    ? decode_png(&decoding)
              : is_webp                                    ? decode_webp(&decoding)
                        : error_set(error, ERROR_BAD_REQUEST, "It is not a JPEG, PNG or WebP file.");
    if (ok)
        *image = orientation_undo(decoding.orientation, decoding.image);
    else
        free(decoding.image.pixels);
    return ok;
}
