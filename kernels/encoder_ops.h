/* The ops that text, image and audio encoders add to ops.h, whose rules they follow. What differs from row to row (its
 * position, the rows that it sees) comes in tables of indices that the host fills, so no op knows of any one model. */
#pragma once

#include <stdbool.h>

#include "common/encoder_config.h"
#include "kernels/tensor.h"

/* `stride` integers for each row, in a backend's memory. */
typedef struct {
    const int32_t *data; /* NULL until memory has been planned */
    int32_t stride;
} IndexTable;

/* Some neighbouring columns of one. */
typedef struct {
    const IndexTable *table;
    int32_t column;
} Indices;

/* The rows, or the positions, from `first` up to `end`. */
typedef struct {
    int32_t first;
    int32_t end;
} Range;

enum {
    INDEX_NONE = -1,
};

typedef enum {
    TAKE_STORE,   /* an index that names no row gives zeros */
    TAKE_ADD,     /* to what `out` holds */
    TAKE_OVERLAY, /* where an index names no row, `out` keeps what it holds */
} TakeMode;

/* Each row of `out` is made of as many rows of `from` as it has room for. That looks up positions, lays out the inputs
 * of a convolution, merges patches, and puts images among tokens. The two may differ in dtype. */
typedef struct {
    const Tensor *from;
    Indices indices;  /* one for each of those rows; with no table, row i is taken for row i */
    bool interleaves; /* element by element, and not one row after another */
    TakeMode mode;
    const Tensor *out;
} TakeRowsOp;

/* out = (residual - mean) / sqrt(variance + epsilon) * weight + bias */
typedef struct {
    const Tensor *residual; /* f32, like the next two */
    const Tensor *weight;
    const Tensor *bias;
    float epsilon;
    bool replaces_residual; /* it takes the result too */
    const Tensor *out;
} LayerNormOp;

typedef struct {
    const Tensor *values; /* updated in place */
    Nonlinearity function;
} ActivateOp;

/* As RopeAnglesOp, with positions along several axes. Each axis takes the next `sections[axis]` frequencies. */
typedef struct {
    const Tensor *frequencies;
    int32_t sections[POSITION_AXES];
    Indices positions; /* one for each axis */
    float scale;
    const Tensor *out;
} AxisAnglesOp;

/* Writes the keys and then the values with which each row ends to a pool that is laid out as AttentionOp's. */
typedef struct {
    const Tensor *in;
    int32_t heads;
    int32_t head_width;
    Indices places; /* page * page_tokens + offset, or INDEX_NONE */
    const Tensor *kv;
} StoreKvOp;

/* Each row attends to one range of keys, which may be empty and then gives zeros. Every head has its own keys.
 *
 * Without `kv`, a row of `in` is its queries, keys and values, and the range is of rows. With it, a row begins with its
 * queries, and the range is of the positions of a slot. It may overwrite `in`. */
typedef struct {
    int32_t heads;
    int32_t head_width;
    float scale;
    const Tensor *in;
    const Tensor *rope_angles; /* only without `kv` */
    Indices ranges;
    const Tensor *kv;
    Indices slots;
    const Tensor *out;
} RangeAttentionOp;

/* In the head: out[i] sums up the rows in the range of LogitPass.rows[i].row, or is zeros if there are none.
 * POOLING_LAST takes that row itself, and needs no ranges. */
typedef struct {
    const Tensor *residual; /* f32 */
    Pooling pooling;
    Indices ranges;
    const Tensor *out;
} PoolOp;
