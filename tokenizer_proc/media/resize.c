/* Two passes, across and then down, each of which rounds to bytes. Weights have 22 bits after the point. */
#include "tokenizer_proc/media/resize.h"

#include <math.h>

#include "common/arithmetic.h"
#include "common/memory.h"

enum {
    WEIGHT_BITS = 22,
    HALF = 1 << (WEIGHT_BITS - 1),
};

/* The source pixels that make one pixel of the result. */
typedef struct {
    int32_t first;
    int32_t count;
    int32_t *weights;
} Taps;

static double sinc(double x)
{
    return x == 0 ? 1 : sin(x * M_PI) / (x * M_PI);
}

static double filter_reach(ResizeFilter filter)
{
    return filter == FILTER_LANCZOS ? 3 : filter == FILTER_BICUBIC ? 2 : 1;
}

static double filter_weight(ResizeFilter filter, double distance)
{
    if (distance >= filter_reach(filter))
        return 0;
    if (filter == FILTER_LANCZOS)
        return sinc(distance) * sinc(distance / 3);
    if (filter == FILTER_BILINEAR)
        return 1 - distance;
    return distance < 1 ? (1.5 * distance - 2.5) * distance * distance + 1
                        : (((distance - 5) * distance + 8) * distance - 4) * -0.5;
}

/* Release it with free(), which takes the weights too. Shrinking widens the filter to cover every source pixel. */
static Taps *plan_taps(int32_t from, int32_t to, ResizeFilter filter)
{
    double scale = (double)from / to, stretch = fmax(scale, 1), reach = filter_reach(filter) * stretch;
    size_t most = 2 * (size_t)ceil(reach) + 1;
    Taps *plan = memory_allocate(to, sizeof *plan + most * sizeof(int32_t));
    double *exact = NEW_ARRAY(double, most);
    for (int32_t i = 0; i < to; i++) {
        double centre = (i + 0.5) * scale, total = 0;
        int32_t first = MAX((int32_t)(centre - reach + 0.5), 0), end = MIN((int32_t)(centre + reach + 0.5), from);
        plan[i] = (Taps){first, end - first, (int32_t *)(plan + to) + i * most};
        for (int32_t k = 0; k < end - first; k++)
            total += exact[k] = filter_weight(filter, fabs((first + k - centre + 0.5) * (1 / stretch)));
        for (int32_t k = 0; k < end - first; k++)
            plan[i].weights[k] = (int32_t)lround(exact[k] / total * (1 << WEIGHT_BITS));
    }
    free(exact);
    return plan;
}

static uint8_t to_byte(int32_t sum)
{
    return (uint8_t)MIN(MAX(sum + HALF, 0) >> WEIGHT_BITS, UINT8_MAX);
}

static Image resize_across(Image image, int32_t width, ResizeFilter filter)
{
    Taps *plan = plan_taps(image.width, width, filter);
    Image resized = image_create(image.height, width);
    uint8_t *out = resized.pixels;
    for (int32_t y = 0; y < image.height; y++) {
        for (const Taps *taps = plan; taps < plan + width; taps++) {
            const uint8_t *in = image_pixel(image, y, taps->first);
            int32_t red = 0, green = 0, blue = 0;
            for (int32_t k = 0; k < taps->count; k++, in += COLOUR_CHANNELS) {
                red += in[0] * taps->weights[k];
                green += in[1] * taps->weights[k];
                blue += in[2] * taps->weights[k];
            }
            *out++ = to_byte(red);
            *out++ = to_byte(green);
            *out++ = to_byte(blue);
        }
    }
    free(plan);
    free(image.pixels);
    return resized;
}

static Image resize_down(Image image, int32_t height, ResizeFilter filter)
{
    size_t line_bytes = image_line_bytes(image);
    Taps *plan = plan_taps(image.height, height, filter);
    int32_t *sums = NEW_ARRAY(int32_t, line_bytes);
    Image resized = image_create(height, image.width);
    for (int32_t y = 0; y < height; y++) {
        memset(sums, 0, line_bytes * sizeof *sums);
        for (int32_t k = 0; k < plan[y].count; k++) {
            const uint8_t *in = image_pixel(image, plan[y].first + k, 0);
            int32_t weight = plan[y].weights[k];
            for (size_t i = 0; i < line_bytes; i++)
                sums[i] += in[i] * weight;
        }
        uint8_t *out = image_pixel(resized, y, 0);
        for (size_t i = 0; i < line_bytes; i++)
            out[i] = to_byte(sums[i]);
    }
    free(sums);
    free(plan);
    free(image.pixels);
    return resized;
}

Image image_resize(Image image, int32_t height, int32_t width, ResizeFilter filter)
{
    if (width != image.width)
        image = resize_across(image, width, filter);
    return height == image.height ? image : resize_down(image, height, filter);
}
