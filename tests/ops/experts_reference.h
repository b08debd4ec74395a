/* A mixture of experts for one row, written naively in double precision. */
#pragma once

#include "kernels/ops.h"

/* Gives each expert its weight, or 0 if it is not chosen. Returns the smallest gap between two ranks that decided
 * anything, so that a test can leave out rows that rounding might route otherwise. */
double reference_route(double *weights, const Routing *routing, const float *logits, const float *correction_bias);

typedef struct {
    const float *gate_up;
    const float *down;
    int32_t hidden_width;
    int32_t width;
} ReferenceExpert;

/* Adds the weighted output to `sums`. `variances` gains what it would vary by, if the input, the inner layer and the
 * output each had independent relative errors with a deviation of 1. */
void reference_expert(double *sums, double *variances, const ReferenceExpert *expert, const double *in, double weight);
