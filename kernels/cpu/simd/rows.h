/* Routines over one row. */
#pragma once

#include "kernels/cpu/simd/vector.h"

static void add(float *to, const void *from, DType dtype, int32_t count)
{
    for (int32_t i = 0; i < count; i += LANES)
        store_within(to, i, count, load_floats(to, i, count) + load_within(from, i, count, dtype));
}

static void rms_norm(float *out, const float *in, const void *weight, DType dtype, float epsilon, int32_t count)
{
    Vector squares = {0};
    for (int32_t i = 0; i < count; i += LANES) {
        Vector x = load_floats(in, i, count);
        squares = multiply_add(x, x, squares);
    }
    float scale = 1 / sqrtf(sum_lanes(squares) / count + epsilon);
    for (int32_t i = 0; i < count; i += LANES)
        store_within(out, i, count, load_floats(in, i, count) * scale * load_within(weight, i, count, dtype));
}

static void swiglu(float *out, const float *gate, const float *up, int32_t count)
{
    for (int32_t i = 0; i < count; i += LANES) {
        Vector x = load_floats(gate, i, count);
        store_within(out, i, count, x * sigmoid(x) * load_floats(up, i, count));
    }
}

static void rotate(float *head, const float *angles, float scale, int32_t width)
{
    int32_t half = width / 2;
    for (int32_t i = 0; i < half; i += LANES) {
        Vector x = load_floats(head, i, half), y = load_floats(head + half, i, half);
        Vector cosine = load_floats(angles, i, half), sine = load_floats(angles + half, i, half);
        store_within(head, i, half, (x * cosine - y * sine) * scale);
        store_within(head + half, i, half, (y * cosine + x * sine) * scale);
    }
}
