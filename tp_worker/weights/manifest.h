/* What one rank needs from a checkpoint, as its model declared it. Loading, slicing and dummy weights all follow it. */
#pragma once

#include "common/arena.h"
#include "common/memory.h"
#include "common/quantization_config.h"
#include "kernels/tensor.h"

typedef struct {
    int32_t first;
    int32_t count;
} Span;

/* A rectangle of one stored tensor, and where it goes. A stored vector counts as a single column. What no slice fills
 * is padding, and stays zero. */
typedef struct {
    const char *name;
    const char *tied_name; /* stands in when `name` is absent, and is otherwise skipped; or NULL */
    bool is_vector;
    bool is_convolution;    /* its columns are stored as several dimensions */
    bool is_ranks_own;      /* other ranks may have no slice in its place */
    bool is_optional_scale; /* one positive number; without it, the target keeps its constant */
    int32_t stored_rows;
    int32_t stored_columns;
    Span rows;
    Span columns;
    bool adds_one; /* to each value */

    /* One of the experts that a stored tensor stacks. Unless quantized, that is [experts][columns][rows]. */
    int32_t stacked_experts; /* 0 for any other tensor */
    int32_t expert;
    int32_t row_step; /* from one of `rows` to the next */

    const Tensor *target;
    int32_t target_row;
    int32_t target_columns;
} WeightSlice;

typedef struct {
    Tensor *tensor;
    const float *constant; /* a vector that follows from the configuration; NULL when slices fill it */
    int32_t matrix_rows;   /* of each matrix that it stacks, if it may be quantized; otherwise 0 */
    bool is_head;
} Weight;

/* A weight that is not stored under its name may be stored with `stored` in place of that name's first `part`. */
typedef struct {
    const char *part;
    const char *stored;
} NameAlias;

/* The stored name, which the caller frees; or NULL if the alias does not apply. */
char *name_alias_apply(NameAlias alias, const char *name);

/* Empty when zeroed. */
typedef struct {
    Arena arena; /* names and constants */
    ARRAY(Weight) weights;
    ARRAY(WeightSlice) slices;
    ARRAY(const char *) unused_prefixes; /* of the names of stored tensors that are expected, and not wanted */
    ARRAY(NameAlias) aliases;
    QuantizationConfig quantization;
} Manifest;

void manifest_release(Manifest *manifest);

/* The size of the block that manifest_bind lays the weights out in. */
size_t manifest_bytes(const Manifest *manifest);
void manifest_bind(const Manifest *manifest, void *block);

/* Covers names, stored shapes and constants, and so is the same on every rank. */
uint64_t manifest_digest(const Manifest *manifest);
