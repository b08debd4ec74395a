/* The one kind of array that ops read and write: two-dimensional, row-major and dense, in a backend's memory. */
#pragma once

#include <stddef.h>
#include <stdint.h>

#include "common/dtype.h"
#include "common/weight_format.h"

typedef struct {
    void *data; /* aligned to TENSOR_ALIGNMENT; NULL until memory has been planned */
    DType dtype;
    int32_t rows; /* of an activation: the most that a launch may use */
    int32_t columns;
    WeightFormat format; /* of a linear op's or experts' weight, if quantized; `dtype` is then still the model's */
} Tensor;

enum {
    TENSOR_ALIGNMENT = 256,
};

static inline size_t tensor_row_bytes(const Tensor *tensor)
{
    if (tensor->format.code)
        return (size_t)coded_row(tensor->format, tensor->columns).bytes;
    return (size_t)tensor->columns * dtype_bytes(tensor->dtype);
}

static inline size_t tensor_row_offset(const Tensor *tensor, int32_t row)
{
    size_t orders_before = tensor->format.ordered_rows ? row / tensor->format.ordered_rows : 0;
    return (size_t)row * tensor_row_bytes(tensor) + orders_before * tensor->columns * sizeof(int32_t);
}

static inline size_t tensor_bytes(const Tensor *tensor)
{
    return tensor_row_offset(tensor, tensor->rows);
}

/* Where the order of the columns lies, for the matrix that holds `row`. See WeightFormat. */
static inline size_t tensor_order_offset(const Tensor *tensor, int32_t row)
{
    return tensor_row_offset(tensor, ROUND_UP(row + 1, tensor->format.ordered_rows)) -
           tensor->columns * sizeof(int32_t);
}
