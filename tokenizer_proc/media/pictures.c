/* The sizes follow Transformers' processors, down to how they round. */
#include "tokenizer_proc/media/pictures.h"

#include <math.h>
#include <stdio.h>

#include "common/arithmetic.h"
#include "tokenizer_proc/media/resize.h"

#define AROUND_IMAGE "<fake_token_around_image>"

enum {
    ASPECT_RATIO_MAX = 200,
};

int32_t picture_token_count(const Picture *picture, const VisionConfig *vision)
{
    return picture->image.height / vision_token_side(vision) * (picture->image.width / vision_token_side(vision));
}

void pictures_release(Pictures *pictures)
{
    for (size_t i = 0; i < pictures->list.count; i++)
        free(pictures->list.items[i].image.pixels);
    free(pictures->list.items);
}

/* Idefics3 */

/* Makes the longer side `longest`, and rounds the other down to a pixel and then up to a `multiple`. */
static Image fit_longer_side(Image image, int32_t longest, int32_t multiple, ResizeFilter filter)
{
    double aspect = (double)image.width / image.height;
    bool is_wide = image.width >= image.height;
    int32_t shorter = MAX(ROUND_UP((int32_t)(is_wide ? longest / aspect : longest * aspect), multiple), 1);
    return image_resize(image, is_wide ? shorter : longest, is_wide ? longest : shorter, filter);
}

static void add_tiles(Pictures *pictures, Image image, int32_t side)
{
    for (int32_t row = 0; row < image.height / side; row++) {
        for (int32_t column = 0; column < image.width / side; column++) {
            Picture tile = {.image = image_crop(image, row * side, column * side, side, side)};
            snprintf(tile.before, sizeof tile.before, "%s" AROUND_IMAGE "<row_%d_col_%d>", row && !column ? "\n" : "",
                     row + 1, column + 1);
            array_push(&pictures->list, tile);
        }
    }
}

/* The tiles, and then the whole image at a tile's size. */
static void cut_into_tiles(Pictures *pictures, Image image, const VisionConfig *vision)
{
    int32_t side = vision->tile_side;
    image = fit_longer_side(image, vision->longest_side, 2, vision->filter);
    if (vision->is_tiled) {
        image = fit_longer_side(image, ROUND_UP(MAX(image.height, image.width), side), side, vision->filter);
        if (image.height > side || image.width > side)
            add_tiles(pictures, image, side);
    }
    Picture whole = {.image = image_resize(image, side, side, vision->filter)};
    snprintf(whole.before, sizeof whole.before, "%s" AROUND_IMAGE "<global-img>", pictures->list.count ? "\n\n" : "");
    array_push(&pictures->list, whole);
    pictures->after = AROUND_IMAGE;
}

/* Qwen */

static Image fit_to_tokens(Image image, const VisionConfig *vision)
{
    double side = vision_token_side(vision), pixels = (double)image.height * image.width;
    double rows = rint(image.height / side), columns = rint(image.width / side);
    if (rows * columns * side * side > vision->pixels_max) {
        double shrink = sqrt(pixels / vision->pixels_max);
        rows = fmax(floor(image.height / shrink / side), 1);
        columns = fmax(floor(image.width / shrink / side), 1);
    } else if (rows * columns * side * side < vision->pixels_min) {
        double grow = sqrt(vision->pixels_min / pixels);
        rows = ceil(image.height * grow / side);
        columns = ceil(image.width * grow / side);
    }
    return image_resize(image, (int32_t)(rows * side), (int32_t)(columns * side), vision->filter);
}

static bool take_whole(Pictures *pictures, Image image, const VisionConfig *vision, Error *error)
{
    bool is_thin = MAX(image.height, image.width) > ASPECT_RATIO_MAX * MIN(image.height, image.width);
    array_push(&pictures->list, (Picture){.image = is_thin ? image : fit_to_tokens(image, vision)});
    pictures->after = "";
    if (is_thin)
        return error_set(error, ERROR_BAD_REQUEST,
                         "It is %d by %d pixels, and one side may be at most %d times the other.", image.width,
                         image.height, ASPECT_RATIO_MAX);
    int32_t tokens = picture_token_count(pictures->list.items, vision);
    return tokens <= vision->tokens_max ||
           error_set(error, ERROR_BAD_REQUEST, "It takes %d tokens, and this server has room for %d.", tokens,
                     vision->tokens_max);
}

bool pictures_make(Pictures *pictures, Image image, const EncoderConfig *config, Error *error)
{
    if (config->tower_kind == TOWER_QWEN)
        return take_whole(pictures, image, &config->vision, error);
    cut_into_tiles(pictures, image, &config->vision);
    return true;
}
