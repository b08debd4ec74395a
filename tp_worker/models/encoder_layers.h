/* The words that encoders add to declare.h and layers.h. They keep a model whole on each rank. */
#pragma once

#include "tp_worker/models/layers.h"

/* The names of a layer's weights. */
typedef struct {
    const char *attention_norm;
    const char *query;
    const char *key;
    const char *value;
    const char *output;
    const char *mlp_norm;
    const char *up;
    const char *down;
    bool key_lacks_bias;
} LayerNames;

/* Gives the model's steps RowNotes. */
void declare_row_notes(Builder *b);
/* A table of `rows` rows, stored as NAME.weight. */
const Tensor *declare_table(Builder *b, const char *name, int32_t rows, int32_t width);
/* Both of its widths are padded. */
Linear declare_dense(Builder *b, const char *name, int32_t outputs, int32_t inputs, bool has_bias);
/* The same for a weight with more dimensions, all but the first of which are its inputs. */
Linear declare_convolution(Builder *b, const char *name, int32_t outputs, int32_t inputs, bool has_bias);

/* Until leave_tower, `tower` records the model's tower, whose input has `rows` rows. */
void enter_tower(Builder *tower, const Builder *b, int32_t rows, int32_t input_width);
void leave_tower(Builder *tower);

const Tensor *dense(Builder *b, const Tensor *in, Linear linear);
const Tensor *activate(Builder *b, const Tensor *values, Nonlinearity function);
/* Each row of the result is `count` rows of `from`. */
const Tensor *take_rows(Builder *b, const Tensor *from, Indices indices, int32_t count, bool interleaves);
void add_rows(Builder *b, Stream stream, const Tensor *table, Indices indices);
const Tensor *norm_rows(Builder *b, const StackConfig *stack, const char *name, Stream stream, bool replaces_stream);
/* Begins the head. */
const Tensor *pool_rows(Builder *b, Stream stream, Pooling pooling, DType dtype);

/* With no name for the queries, it makes only keys and values. */
const Tensor *project_qkv(Builder *b, const StackConfig *stack, const LayerNames *names, const Tensor *in);
/* Fills in the op's shape and output. */
const Tensor *attend_range(Builder *b, const StackConfig *stack, RangeAttentionOp attention);
/* These add their result to the stream. */
void add_attention(Builder *b, const StackConfig *stack, const char *output, Stream stream, RangeAttentionOp attention);
void add_mlp(Builder *b, const StackConfig *stack, const LayerNames *names, Stream stream, const Tensor *in);
/* A whole layer whose norms come first. */
void add_tower_layer(Builder *b, const StackConfig *stack, const LayerNames *names, Stream stream);
