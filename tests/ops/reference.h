/* The arithmetic of the ops, written naively in double precision. */
#pragma once

#include "kernels/ops.h"

/* The largest relative error of rounding to a dtype: half a unit in its last place. */
double rounding_of(DType dtype);
/* The largest error of storing `value`, where a narrow type's subnormals give it a floor. */
double storing_error(double value, DType dtype);

void reference_widen(double *out, const float *in, int32_t count);
void reference_norm(double *values, const float *weight, double epsilon, int32_t count);
void reference_rotate(double *head, const float *angles, int32_t width);
double reference_silu(double x);

typedef struct {
    double sum;
    double spread; /* the root of the terms' summed squares: independent relative errors in them add up to this scale */
} Dot;

Dot reference_dot(const double *in, const float *weights, int32_t count);

/* `keys[t]` and `values[t]` are token t's heads. Each output is a Dot of probabilities and values. Returns the largest
 * spread of a score. */
double reference_attend(Dot *out, const double *query, const float *const *keys, const float *const *values,
                        int32_t tokens, const AttentionSpec *spec);
double reference_attend_beside_sink(Dot *out, const double *query, const float *const *keys, const float *const *values,
                                    int32_t tokens, const AttentionSpec *spec, double sink);
