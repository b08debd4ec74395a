/* The functions that OP_POINTWISE and the experts apply to each value. A gated one takes two: x and its `up`. */
#pragma once

typedef enum {
    POINTWISE_SCALE,          /* x * constant */
    POINTWISE_SOFT_CAP,       /* constant * tanh(x / constant) */
    POINTWISE_GEGLU,          /* gelu(x) * up, with GELU's tanh form */
    POINTWISE_CLAMPED_SWIGLU, /* g * sigmoid(1.702 g) * (u + 1), where g = min(x, constant), u = up within ±constant */
} PointwiseKind;

typedef struct {
    PointwiseKind kind;
    float constant;
} Pointwise;

/* Both gates are x * sigmoid of something. */
#define GELU_LINEAR_TERM 1.5957691216f /* 2 sqrt(2 / pi) */
#define GELU_CUBIC_TERM (0.044715f * GELU_LINEAR_TERM)
#define CLAMPED_SWIGLU_SLOPE 1.702f
