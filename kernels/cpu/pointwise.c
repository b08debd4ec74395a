/* OP_POINTWISE. */
#include "common/arithmetic.h"
#include "kernels/cpu/cpu_ops.h"

enum {
    TASK_COLUMNS = 4096, /* so that threads can share one row of logits */
};

void cpu_pointwise(const CpuContext *context, const PointwiseOp *op, int32_t rows)
{
    int32_t width = op->out->columns, pieces = DIVIDE_UP(width, TASK_COLUMNS);
#pragma omp parallel for num_threads(threads_for(context, rows *pieces, MIN(width, TASK_COLUMNS)))
    for (int32_t task = 0; task < rows * pieces; task++) {
        int32_t row = task / pieces, first = task % pieces * TASK_COLUMNS;
        const float *in = float_row(op->in, row) + first;
        context->routines->pointwise(float_row(op->out, row) + first, in, in + (op->in->columns - width), op->function,
                                     MIN(TASK_COLUMNS, width - first));
    }
}
