/* The one kind of array that ops read and write: two-dimensional, row-major and dense, in a backend's memory. */
#pragma once

#include <stddef.h>
#include <stdint.h>

#include "common/dtype.h"

typedef struct {
    void *data; /* aligned to TENSOR_ALIGNMENT; NULL until memory has been planned */
    DType dtype;
    int32_t rows; /* of an activation: the most that a launch may use */
    int32_t columns;
} Tensor;

enum {
    TENSOR_ALIGNMENT = 256,
};

static inline size_t tensor_row_bytes(const Tensor *tensor)
{
    return (size_t)tensor->columns * dtype_bytes(tensor->dtype);
}

static inline size_t tensor_bytes(const Tensor *tensor)
{
    return (size_t)tensor->rows * tensor_row_bytes(tensor);
}
