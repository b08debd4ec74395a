/* The functions of kernels/pointwise.h. */
#pragma once

#include "kernels/cpu/simd/vector.h"
#include "kernels/pointwise.h"

INLINE Vector at_most(Vector x, float limit)
{
    return choose(x > limit, splat(limit), x);
}

INLINE Vector tanh_gelu(Vector x)
{
    return x * sigmoid(x * (GELU_LINEAR_TERM + GELU_CUBIC_TERM * x * x));
}

INLINE Vector apply_pointwise(Pointwise function, Vector x, Vector up)
{
    float constant = function.constant;
    switch (function.kind) {
    case POINTWISE_SCALE:
        return x * constant;
    case POINTWISE_SOFT_CAP:
        return hyperbolic_tangent(x / constant) * constant;
    case POINTWISE_GEGLU:
        return tanh_gelu(x) * up;
    case POINTWISE_CLAMPED_SWIGLU:
        break;
    }
    Vector gate = at_most(x, constant);
    return gate * sigmoid(gate * CLAMPED_SWIGLU_SLOPE) * (1 - at_most(-at_most(up, constant), constant));
}

static void pointwise(float *out, const float *in, const float *up, Pointwise function, int32_t count)
{
    for (int32_t i = 0; i < count; i += LANES)
        store_within(out, i, count, apply_pointwise(function, load_floats(in, i, count), load_floats(up, i, count)));
}
