/* Products of one vector and a small matrix, which is read as it lies. */
#pragma once

#include "kernels/cpu/routines.h"
#include "kernels/cpu/simd/vector.h"

enum {
    CHAINS = 4, /* independent sums, which hide the latency of a multiply-add */
};

INLINE void combine_rows_of(float *out, const float *factors, const Matrix *matrix, DType dtype)
{
    for (int32_t first = 0; first < matrix->columns; first += CHAINS * LANES) {
        Vector sums[CHAINS] = {0};
        for (int32_t row = 0; row < matrix->rows; row++) {
            const void *values = element(matrix->values, (size_t)row * matrix->columns, dtype);
            UNROLL
            for (int i = 0; i < CHAINS; i++)
                sums[i] = multiply_add(splat(factors[row]),
                                       load_within(values, first + i * LANES, matrix->columns, dtype), sums[i]);
        }
        for (int i = 0; i < CHAINS && first + i * LANES < matrix->columns; i++)
            store_within(out, first + i * LANES, matrix->columns, sums[i]);
    }
}

static void combine_rows(float *out, const float *factors, const Matrix *matrix)
{
    WITH_DTYPE(matrix->dtype, combine_rows_of, out, factors, matrix);
}

INLINE void dot_rows_of(float *out, const float *in, const Matrix *matrix, DType dtype)
{
    for (int32_t first = 0; first < matrix->rows; first += CHAINS) {
        Vector sums[CHAINS] = {0};
        for (int32_t column = 0; column < matrix->columns; column += LANES) {
            Vector x = load_floats(in, column, matrix->columns);
            UNROLL
            for (int i = 0; i < CHAINS; i++) {
                const void *values = element(matrix->values, (size_t)(first + i) * matrix->columns, dtype);
                sums[i] = multiply_add(x, load_within(values, column, matrix->columns, dtype), sums[i]);
            }
        }
        Quad dots = sum_four(sums[0], sums[1], sums[2], sums[3]);
        memcpy(out + first, &dots, sizeof dots);
    }
}

static void dot_rows(float *out, const float *in, const Matrix *matrix)
{
    WITH_DTYPE(matrix->dtype, dot_rows_of, out, in, matrix);
}
