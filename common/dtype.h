/* The number formats of weights, KV and activations, and conversion between them on the host. */
#pragma once

#include <stddef.h>

typedef enum {
    DTYPE_F32,
    DTYPE_F16,
    DTYPE_BF16,
} DType;

static inline size_t dtype_bytes(DType dtype)
{
    return dtype == DTYPE_F32 ? 4 : 2;
}

/* PyTorch's names: "float32", "float16", "bfloat16". */
const char *dtype_name(DType dtype);

/* Rounds to the nearest value, ties to even. Neither side needs to be aligned; they must not overlap. */
void dtype_convert(void *to, DType to_dtype, const void *from, DType from_dtype, size_t count);
