/* OP_PLAN_ADAPTERS and OP_LOW_RANK. Each row is worked on alone, so its bits do not depend on the batch. The plan's
 * first column holds each row's adapter. */
#include <omp.h>

#include "kernels/cpu/cpu_ops.h"

static int32_t *row_adapter(const Tensor *plan, int32_t row)
{
    return (int32_t *)plan->data + (size_t)row * plan->columns;
}

static void plan_own_rows(const PlanAdaptersOp *op, const Batch *batch, int32_t rows)
{
    const int32_t *slot_adapters = op->slot_adapters->data;
    for (int32_t row = 0; row < rows; row++)
        *row_adapter(op->plan, row) = NO_ADAPTER;
    for (const Sequence *sequence = batch->sequences; sequence < batch->sequences + batch->counts->sequences;
         sequence++)
        for (int32_t row = 0; row < sequence->row_count; row++)
            *row_adapter(op->plan, sequence->first_row + row) = slot_adapters[sequence->slot];
    for (int32_t row = 0; op->marks && row < rows; row++)
        *float_row(op->marks, row) = (float)(1 + *row_adapter(op->plan, row));
}

void cpu_plan_adapters(const PlanAdaptersOp *op, const Launch *launch)
{
    if (op->slot_adapters) {
        plan_own_rows(op, launch->batch, launch->shape.rows);
        return;
    }
    for (int32_t row = 0; row < launch->shape.rows; row++)
        *row_adapter(op->plan, row) = (int32_t)*float_row(op->marks, row) - 1;
}

static size_t scratch_values(const LowRankOp *op)
{
    return (size_t)op->sums->columns + LOW_RANK_MULTIPLE;
}

size_t cpu_low_rank_workspace_bytes(const CpuContext *context, const LowRankOp *op)
{
    return context->thread_count * scratch_values(op) * sizeof(float);
}

static void add_part(const Routines *routines, const LowRankOp *op, const LowRankPart *part, int32_t row, float *change)
{
    const Tensor *slots = part->slots;
    const LowRankHeader *header =
        (const LowRankHeader *)((const char *)slots->data + *row_adapter(op->plan, row) * tensor_row_bytes(slots));
    if (header->rank == 0)
        return;
    Matrix down = {header + 1, slots->dtype, header->rank, op->in->columns};
    Matrix up = {(const char *)down.values + (size_t)down.rows * down.columns * dtype_bytes(slots->dtype), slots->dtype,
                 header->rank, LOW_RANK_PADDED(part->outputs)};
    float *narrow = float_row(op->narrow, row);
    routines->dot_rows(narrow, float_row(op->in, row), &down);
    for (int32_t i = 0; i < header->rank; i++)
        narrow[i] *= header->scale;
    routines->combine_rows(change, narrow, &up);
    routines->add(float_row(op->sums, row) + part->first_output, change, DTYPE_F32, part->outputs);
}

void cpu_low_rank(const CpuContext *context, const LowRankOp *op, int32_t rows)
{
#pragma omp parallel for num_threads(rows > 1 ? context->thread_count : 1) schedule(dynamic)
    for (int32_t row = 0; row < rows; row++) {
        float *change = (float *)context->workspace + omp_get_thread_num() * scratch_values(op);
        for (int32_t i = 0; i < op->part_count && *row_adapter(op->plan, row) != NO_ADAPTER; i++)
            add_part(context->routines, op, &op->parts[i], row, change);
        if (op->epilogue == LINEAR_STORE)
            continue;
        const float *sums = float_row(op->sums, row);
        int32_t width = op->out->columns;
        context->routines->swiglu(float_row(op->out, row), sums, sums + width, width);
    }
}
