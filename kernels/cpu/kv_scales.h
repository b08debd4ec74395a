/* The scales of an 8-bit KV cache. What is written is divided by them. A key's is made up for in the queries, and a
 * value's in the outputs, so attention itself reads the cache as it is. */
#pragma once

#include "kernels/cpu/cpu_ops.h"

static inline void apply_kv_scale(float *values, size_t count, const Tensor *kv_scales, KvScale which)
{
    for (size_t i = 0; kv_scales && i < count; i++)
        values[i] *= float_row(kv_scales, 0)[which];
}

/* It overwrites `values`. */
static inline void write_kv(void *to, DType dtype, float *values, size_t count, const Tensor *kv_scales, KvScale which)
{
    for (size_t i = 0; kv_scales && i < count; i++)
        values[i] /= float_row(kv_scales, 0)[which];
    dtype_convert(to, dtype, values, DTYPE_F32, count);
}
