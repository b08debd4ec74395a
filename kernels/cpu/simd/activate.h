/* Nonlinearities that are applied by themselves. */
#pragma once

#include "common/encoder_config.h"
#include "kernels/cpu/simd/pointwise.h"

/* The normal distribution's, within 1e-7: formula 7.1.26 of Abramowitz and Stegun. */
INLINE Vector normal_probability(Vector x)
{
    static const float terms[] = {-1.453152027f, 1.421413741f, -0.284496736f, 0.254829592f};
    Vector t = 1 / multiply_add(larger(x, -x), splat(0.3275911f * (float)M_SQRT1_2), splat(1));
    Vector series = splat(1.061405429f);
    UNROLL
    for (int i = 0; i < 4; i++)
        series = multiply_add(series, t, splat(terms[i]));
    Vector tail = 0.5f * series * t * exponential(-0.5f * x * x);
    return choose(x < 0, tail, 1 - tail);
}

static void activate(float *values, int32_t count, Nonlinearity function)
{
    for (int32_t i = 0; i < count; i += LANES) {
        Vector x = load_floats(values, i, count);
        Vector y = function == NONLINEARITY_GELU        ? x * normal_probability(x)
                   : function == NONLINEARITY_GELU_TANH ? tanh_gelu(x)
                                                        : hyperbolic_tangent(x);
        store_within(values, i, count, y);
    }
}
