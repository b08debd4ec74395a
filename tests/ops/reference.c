#include "tests/ops/reference.h"

#include <math.h>

#include "common/memory.h"

double rounding_of(DType dtype)
{
    if (dtype_is_fp8(dtype))
        return dtype == DTYPE_E4M3 ? 0x1p-4 : 0x1p-3;
    return dtype == DTYPE_BF16 ? 0x1p-8 : dtype == DTYPE_F16 ? 0x1p-11 : 0x1p-24;
}

double storing_error(double value, DType dtype)
{
    return fabs(value) * rounding_of(dtype) + (dtype == DTYPE_F16    ? 0x1p-25
                                               : dtype == DTYPE_E4M3 ? 0x1p-10
                                               : dtype == DTYPE_E5M2 ? 0x1p-17
                                                                     : 0);
}

void reference_widen(double *out, const float *in, int32_t count)
{
    for (int32_t i = 0; i < count; i++)
        out[i] = in[i];
}

void reference_norm(double *values, const float *weight, double epsilon, int32_t count)
{
    double squares = 0;
    for (int32_t i = 0; i < count; i++)
        squares += values[i] * values[i];
    double scale = 1 / sqrt(squares / count + epsilon);
    for (int32_t i = 0; i < count; i++)
        values[i] *= scale * weight[i];
}

void reference_rotate(double *head, const float *angles, int32_t width)
{
    int32_t half = width / 2;
    for (int32_t i = 0; i < half; i++) {
        double x = head[i], y = head[half + i];
        head[i] = x * angles[i] - y * angles[half + i];
        head[half + i] = y * angles[i] + x * angles[half + i];
    }
}

double reference_silu(double x)
{
    return x / (1 + exp(-x));
}

Dot reference_dot(const double *in, const float *weights, int32_t count)
{
    double sum = 0, squares = 0;
    for (int32_t i = 0; i < count; i++) {
        double term = in[i] * weights[i];
        sum += term;
        squares += term * term;
    }
    return (Dot){sum, sqrt(squares)};
}

double reference_attend(Dot *out, const double *query, const float *const *keys, const float *const *values,
                        int32_t tokens, const AttentionSpec *spec)
{
    return reference_attend_beside_sink(out, query, keys, values, tokens, spec, -INFINITY);
}

double reference_attend_beside_sink(Dot *out, const double *query, const float *const *keys, const float *const *values,
                                    int32_t tokens, const AttentionSpec *spec, double sink)
{
    int32_t width = spec->head_width;
    double *weights = NEW_ARRAY(double, tokens), largest = sink, spread = 0;
    for (int32_t t = 0; t < tokens; t++) {
        Dot score = reference_dot(query, keys[t], width);
        weights[t] = score.sum * spec->scale;
        if (spec->soft_cap > 0)
            weights[t] = spec->soft_cap * tanh(weights[t] / spec->soft_cap);
        largest = fmax(largest, weights[t]);
        spread = fmax(spread, score.spread * spec->scale);
    }
    double total = exp(sink - largest);
    for (int32_t t = 0; t < tokens; t++)
        total += weights[t] = exp(weights[t] - largest);
    for (int32_t i = 0; i < width; i++)
        out[i] = (Dot){0};
    for (int32_t t = 0; t < tokens; t++) {
        for (int32_t i = 0; i < width; i++) {
            double term = weights[t] * values[t][i];
            out[i].sum += term;
            out[i].spread += term * term;
        }
    }
    for (int32_t i = 0; i < width; i++)
        out[i] = (Dot){out[i].sum / total, sqrt(out[i].spread) / total};
    free(weights);
    return spread;
}
