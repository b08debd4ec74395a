/* The number formats of weights, KV and activations, and conversion between them on the host. */
#pragma once

#include <stdbool.h>
#include <stddef.h>

typedef enum {
    DTYPE_F32,
    DTYPE_F16,
    DTYPE_BF16,
    DTYPE_E4M3, /* only KV has this type or the next */
    DTYPE_E5M2,
} DType;

static inline bool dtype_is_fp8(DType dtype)
{
    return dtype == DTYPE_E4M3 || dtype == DTYPE_E5M2;
}

static inline size_t dtype_bytes(DType dtype)
{
    return dtype == DTYPE_F32 ? 4 : dtype_is_fp8(dtype) ? 1 : 2;
}

/* PyTorch's names: "float32", "float16", "bfloat16", "float8_e4m3fn", "float8_e5m2". */
const char *dtype_name(DType dtype);

/* Rounds to the nearest value, ties to even; the 8-bit types stop at their largest finite one. Neither side needs to be
 * aligned; they must not overlap. */
void dtype_convert(void *to, DType to_dtype, const void *from, DType from_dtype, size_t count);
