/* The words in which a model declares its weights: by their names in the checkpoint, and with this rank's share of
 * each. A name is within the builder's scope unless it says otherwise. */
#pragma once

#include "tp_worker/models/builder.h"

/* This rank's share of one dimension of a weight. */
typedef struct {
    int32_t whole;
    Span span;
    int32_t padded; /* at least span.count, and the same on every rank */
} Share;

/* The stored weight NAME.weight, of which a rank computes a share of the outputs. */
typedef struct {
    const char *name;
    Share outputs;
} Projection;

typedef struct {
    const char *label;
    const Tensor *weight;
    const Tensor *bias;
} Linear;

typedef struct {
    const Tensor *weight;
    float epsilon;
} Norm;

typedef struct {
    const Tensor *table;
    Share tokens;
    float scale;     /* of embeddings; 0 for none */
    float logit_cap; /* soft; 0 for none */
} Vocabulary;

Share share_all(int32_t width);
/* Even shares, padded to the multiple that linear ops need: one of `parts`, or this rank's. */
Share share_part(int32_t width, int32_t part, int32_t parts);
Share share_width(const Builder *b, int32_t width);
/* Whole heads. With fewer heads than ranks, neighbouring ranks hold the same one. */
Share share_heads(const Builder *b, int32_t heads, int32_t head_width);

/* A weight of zeros, and a rectangle of NAME.weight that goes into it. */
const Tensor *declare_tensor(Builder *b, DType dtype, int32_t rows, int32_t columns);
void declare_slice(Builder *b, const char *name, Share rows, Share columns, const Tensor *target, int32_t target_row);
/* A slice of the tensor NAME, which stacks the experts. The caller says which expert, and may stride the rows. */
WeightSlice *declare_stacked_slice(Builder *b, const char *name, Share rows, Share columns, const Tensor *target,
                                   int32_t target_row);
/* Some of NAME.bias, which go into `target`. */
void declare_bias(Builder *b, const char *name, Share values, const Tensor *target, int32_t offset);
/* A share of the stored vector NAME, as f32. */
const Tensor *declare_wide_vector(Builder *b, const char *name, Share values);
/* The checkpoint may hold tensors in this scope, which are left unread. */
void declare_unused(Builder *b);
/* These two take whole names. Where a weight is not stored under its own, the first `part` of that may be `stored`. */
void declare_unused_prefix(Builder *b, const char *prefix);
void declare_alias(Builder *b, const char *part, const char *stored);

Norm declare_norm(Builder *b, const char *name, int32_t width, float epsilon);
/* One that multiplies by 1 + its stored weight. */
Norm declare_offset_norm(Builder *b, const char *name, int32_t width, float epsilon);
/* Column-parallel: several projections of one input, stacked. */
Linear declare_stacked(Builder *b, const char *label, const Projection *projections, size_t count, int32_t inputs,
                       bool has_bias);
/* Row-parallel: each rank multiplies a share of the inputs, and yields a partial sum. */
Linear declare_partial(Builder *b, const char *name, int32_t outputs, Share inputs, bool has_bias);
Vocabulary declare_vocabulary(Builder *b, const char *name, const char *tied_name, int32_t size, int32_t width);

const Tensor *add_constant(Builder *b, const float *values, int32_t count);
