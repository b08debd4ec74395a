/* The ops on the residual stream. */
#include <string.h>

#include "kernels/cpu/cpu_ops.h"

static void norm_row(const CpuContext *context, const ResidualUpdate *update, int32_t row)
{
    const Tensor *weight = update->norm_weight;
    context->routines->rms_norm(float_row(update->out.values, row), float_row(update->residual, row), weight->data,
                                weight->dtype, update->out.epsilon, weight->columns);
}

void cpu_add_norm(const CpuContext *context, const AddNormOp *op, int32_t rows)
{
    const Tensor *residual = op->update.residual;
#pragma omp parallel for num_threads(threads_for(context, rows, residual->columns))
    for (int32_t row = 0; row < rows; row++) {
        if (op->starts_residual)
            memcpy(float_row(residual, row), float_row(op->addend, row), tensor_row_bytes(residual));
        else
            context->routines->add(float_row(residual, row), float_row(op->addend, row), DTYPE_F32, residual->columns);
        if (op->update.norm_weight)
            norm_row(context, &op->update, row);
    }
}

void cpu_norm_residual(const CpuContext *context, const ResidualUpdate *update, int32_t rows)
{
#pragma omp parallel for num_threads(threads_for(context, rows, update->residual->columns))
    for (int32_t row = 0; row < rows; row++)
        norm_row(context, update, row);
}

void cpu_select_rows(const CpuContext *context, const SelectRowsOp *op, const LogitPass *pass)
{
    const Tensor *weight = op->norm_weight;
#pragma omp parallel for num_threads(threads_for(context, pass->row_count, weight->columns))
    for (int32_t i = 0; i < pass->row_count; i++)
        context->routines->rms_norm(float_row(op->out, i), float_row(op->residual, pass->rows[i].row), weight->data,
                                    weight->dtype, op->epsilon, weight->columns);
}
