/* The ops of encoder_ops.h that make each row by itself. */
#include <math.h>
#include <string.h>

#include "kernels/cpu/cpu_ops.h"

static void take_row(const Routines *routines, const TakeRowsOp *op, int32_t index, float *out, size_t step)
{
    const Tensor *from = op->from;
    bool is_there = index >= 0 && index < from->rows;
    if (op->mode == TAKE_STORE || (op->mode == TAKE_OVERLAY && is_there))
        for (int32_t i = 0; i < from->columns; i++)
            out[i * step] = 0;
    if (!is_there)
        return;
    const char *values = (const char *)from->data + index * tensor_row_bytes(from);
    if (step == 1) {
        routines->add(out, values, from->dtype, from->columns);
        return;
    }
    CHECK(from->dtype == DTYPE_F32);
    for (int32_t i = 0; i < from->columns; i++)
        out[i * step] += ((const float *)values)[i];
}

void cpu_take_rows(const CpuContext *context, const TakeRowsOp *op, int32_t rows)
{
    size_t width = op->from->columns, count = op->out->columns / width;
#pragma omp parallel for num_threads(threads_for(context, rows, op->out->columns))
    for (int32_t row = 0; row < rows; row++)
        for (size_t i = 0; i < count; i++)
            take_row(context->routines, op, op->indices.table ? index_row(op->indices, row)[i] : row,
                     float_row(op->out, row) + i * (op->interleaves ? 1 : width), op->interleaves ? count : 1);
}

/* Several sums, so that none waits for the one before. Widths are multiples of 8. */
static float mean_of(const float *values, int32_t count)
{
    float sums[8] = {0}, total = 0;
    for (int32_t i = 0; i < count; i += 8)
        for (int lane = 0; lane < 8; lane++)
            sums[lane] += values[i + lane];
    for (int lane = 0; lane < 8; lane++)
        total += sums[lane];
    return total / (float)count;
}

void cpu_layer_norm(const CpuContext *context, const LayerNormOp *op, int32_t rows)
{
    int32_t width = op->residual->columns;
#pragma omp parallel for num_threads(threads_for(context, rows, width))
    for (int32_t row = 0; row < rows; row++) {
        float *in = float_row(op->residual, row), *out = float_row(op->out, row), mean = mean_of(in, width);
#pragma omp simd
        for (int32_t i = 0; i < width; i++)
            out[i] = in[i] - mean;
        context->routines->rms_norm(out, out, op->weight->data, DTYPE_F32, op->epsilon, width);
        context->routines->add(out, op->bias->data, DTYPE_F32, width);
        if (op->replaces_residual)
            memcpy(in, out, width * sizeof *out);
    }
}

void cpu_activate(const CpuContext *context, const ActivateOp *op, int32_t rows)
{
#pragma omp parallel for num_threads(threads_for(context, rows, op->values->columns))
    for (int32_t row = 0; row < rows; row++)
        context->routines->activate(float_row(op->values, row), op->values->columns, op->function);
}

void cpu_axis_angles(const CpuContext *context, const AxisAnglesOp *op, int32_t rows)
{
    const float *frequencies = op->frequencies->data;
    int32_t half = op->frequencies->columns;
#pragma omp parallel for num_threads(threads_for(context, rows, op->out->columns))
    for (int32_t row = 0; row < rows; row++) {
        float *out = float_row(op->out, row);
        for (int32_t axis = 0, i = 0; axis < POSITION_AXES; axis++) {
            for (int32_t end = i + op->sections[axis]; i < end; i++) {
                float angle = (float)index_row(op->positions, row)[axis] * frequencies[i];
                out[i] = cosf(angle) * op->scale;
                out[half + i] = sinf(angle) * op->scale;
            }
        }
    }
}

static void pool_range(const PoolOp *op, Range range, float *out)
{
    int32_t width = op->out->columns, count = range.end - range.first;
    memcpy(out, float_row(op->residual, range.first), width * sizeof *out);
    if (op->pooling == POOLING_FIRST)
        return;
    for (int32_t row = range.first + 1; row < range.end; row++) {
        const float *in = float_row(op->residual, row);
        for (int32_t i = 0; i < width; i++)
            out[i] = op->pooling == POOLING_MAX ? fmaxf(out[i], in[i]) : out[i] + in[i];
    }
    float divisor = op->pooling == POOLING_MEAN        ? (float)count
                    : op->pooling == POOLING_MEAN_ROOT ? sqrtf((float)count)
                                                       : 1;
    for (int32_t i = 0; i < width; i++)
        out[i] /= divisor;
}

void cpu_pool(const CpuContext *context, const PoolOp *op, const LogitPass *pass)
{
#pragma omp parallel for num_threads(threads_for(context, pass->row_count, op->out->columns))
    for (int32_t i = 0; i < pass->row_count; i++) {
        int32_t row = pass->rows[i].row;
        Range range = op->pooling == POOLING_LAST ? (Range){row, row + 1} : range_of_row(op->ranges, row);
        if (range.first < range.end)
            pool_range(op, range, float_row(op->out, i));
        else
            memset(float_row(op->out, i), 0, tensor_row_bytes(op->out));
    }
}
