/* Passes over one row of logits. */
#pragma once

#include <float.h>

#include "kernels/cpu/routines.h"
#include "kernels/cpu/simd/vector.h"
#include "kernels/sampling.h"

enum {
    MASS_RUN = 1024, /* logits summed as floats before the sum moves to a double */
    DRAW_RUN = 32,
};

/* sampling_noise is at most -log(2^-33), and this leaves room for rounding. */
#define NOISE_MAX 23.0f

INLINE Vector load_logits(const float *logits, int32_t index, int32_t count)
{
    if (__builtin_expect(count - index >= LANES, 1))
        return load(logits + index);
    return choose(lane_numbers() < count - index, load_floats(logits, index, count), splat(-INFINITY));
}

static bool temper(float *logits, int32_t count, float temperature)
{
    Vector largest = splat(-INFINITY);
    for (int32_t i = 0; i < count; i += LANES)
        largest = larger(load_logits(logits, i, count), largest);
    float maximum = largest_lane(largest), shift = fmaxf(-FLT_MAX, fminf(maximum, FLT_MAX));
    for (int32_t i = 0; i < count; i += LANES) {
        Vector logit = load_logits(logits, i, count);
        Vector tempered = choose(logit > shift, splat(0), (logit - shift) / temperature);
        store_within(logits, i, count, larger(tempered, splat(-INFINITY)));
    }
    return maximum > -INFINITY;
}

static Tail measure_above(const float *logits, int32_t count, float floor)
{
    Tail tail = {0};
    Integers counts = {0};
    for (int32_t first = 0; first < count; first += MASS_RUN) {
        Vector mass = {0};
        for (int32_t i = first; i < MIN(first + MASS_RUN, count); i += LANES) {
            Vector logit = load_logits(logits, i, count);
            if (!any_above(logit, splat(floor)))
                continue;
            counts -= logit > floor;
            mass += choose(logit > floor, exponential(logit), splat(0));
        }
        tail.mass += sum_lanes(mass);
    }
    for (int i = 0; i < LANES; i++)
        tail.count += counts[i];
    return tail;
}

static int32_t next_above(const float *logits, int32_t from, int32_t count, float floor)
{
    while (from + LANES <= count && !any_above(load(logits + from), splat(floor)))
        from += LANES;
    while (from < count && logits[from] <= floor)
        from++;
    return from;
}

/* The noise is below -log(uniform), which the exponent of `uniform` bounds with no logarithm. */
INLINE void bound_noisy_logits(float *bounds, const float *logits, int32_t first, int32_t count, uint64_t stream)
{
#pragma omp simd
    for (int32_t i = 0; i < count; i++) {
        union {
            float value;
            int32_t bits;
        } uniform = {(float)(int32_t)(sampling_bits(stream, first + i) >> 1) + 0.25f}; /* times 2^31 */
        bounds[i] = logits[first + i] + (float)(127 + 31 - (uniform.bits >> 23)) * (float)M_LN2 + 0.01f;
    }
}

/* Only tokens that could beat the best so far get their exact noise. */
static int32_t draw_above(const float *logits, int32_t count, float floor, uint64_t stream)
{
    int32_t best_token = -1;
    float best = -INFINITY;
    for (int32_t first = 0; first < count; first += DRAW_RUN) {
        first = next_above(logits, first, count, MAX(floor, best - NOISE_MAX));
        int32_t run = MIN(DRAW_RUN, count - first);
        float bounds[DRAW_RUN];
        bound_noisy_logits(bounds, logits, first, run, stream);
        for (int32_t i = 0; (i = next_above(bounds, i, run, best)) < run; i++) {
            float logit = logits[first + i];
            float noisy = logit > floor ? logit + sampling_noise(stream, first + i) : -INFINITY;
            if (noisy > best) {
                best = noisy;
                best_token = first + i;
            }
        }
    }
    return best_token;
}
