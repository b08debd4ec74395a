/* OP_STORE_KV and OP_RANGE_ATTENTION. A task is one head of a run of rows whose keys begin at the same place. */
#include <omp.h>
#include <string.h>

#include "common/arithmetic.h"
#include "kernels/cpu/cpu_ops.h"

size_t cpu_range_attention_workspace_bytes(const CpuContext *context, const RangeAttentionOp *op)
{
    return cpu_attention_workspace_bytes(context) + op->in->rows * sizeof(int32_t);
}

/* `head` counts the key heads, then the value heads. */
static char *pooled_head(const Tensor *kv, const Batch *batch, size_t head, int32_t head_width)
{
    return (char *)kv->data + head * batch->limits.page_tokens * head_width * dtype_bytes(kv->dtype);
}

void cpu_store_kv(const CpuContext *context, const StoreKvOp *op, const Batch *batch, int32_t rows)
{
    size_t width = op->head_width;
    int32_t page_tokens = batch->limits.page_tokens;
#pragma omp parallel for num_threads(threads_for(context, rows, op->in->columns))
    for (int32_t row = 0; row < rows; row++) {
        int32_t place = *index_row(op->places, row);
        if (place == INDEX_NONE)
            continue;
        const float *heads = float_row(op->in, row + 1) - 2 * width * op->heads;
        size_t offset =
            place / page_tokens * tensor_row_bytes(op->kv) + place % page_tokens * width * dtype_bytes(op->kv->dtype);
        for (int32_t i = 0; i < 2 * op->heads; i++)
            dtype_convert(pooled_head(op->kv, batch, i, op->head_width) + offset, op->kv->dtype, heads + i * width,
                          DTYPE_F32, width);
    }
}

static void prepare_row(const Routines *routines, const RangeAttentionOp *op, int32_t row)
{
    float *values = float_row(op->in, row);
    for (int32_t i = 0; op->rope_angles && i < 2 * op->heads; i++)
        routines->rotate(values + (size_t)i * op->head_width, float_row(op->rope_angles, row), 1, op->head_width);
    for (int32_t i = 0; i < op->heads * op->head_width; i++)
        values[i] *= op->scale;
}

static int32_t run_end(const RangeAttentionOp *op, int32_t first_row, int32_t rows)
{
    int32_t end = first_row + 1;
    while (end < MIN(rows, first_row + ATTEND_QUERIES) &&
           range_of_row(op->ranges, end).first == range_of_row(op->ranges, first_row).first &&
           (!op->kv || *index_row(op->slots, end) == *index_row(op->slots, first_row)))
        end++;
    return end;
}

/* Rows are read as pages of one token. They count from the range's first, so a row's bits do not depend on where in
 * the batch it lies. */
static KvHead own_head(const RangeAttentionOp *op, int32_t first_row, size_t head, const int32_t *row_numbers)
{
    const float *keys = float_row(op->in, first_row) + (op->heads + head) * op->head_width;
    return (KvHead){.keys = (const char *)keys,
                    .values = (const char *)(keys + (size_t)op->heads * op->head_width),
                    .page_bytes = tensor_row_bytes(op->in),
                    .pages = row_numbers,
                    .width = op->head_width,
                    .dtype = DTYPE_F32};
}

static KvHead paged_head(const RangeAttentionOp *op, const Batch *batch, int32_t slot, size_t head)
{
    return (KvHead){.keys = pooled_head(op->kv, batch, head, op->head_width),
                    .values = pooled_head(op->kv, batch, op->heads + head, op->head_width),
                    .page_bytes = tensor_row_bytes(op->kv),
                    .pages = batch->page_table + (size_t)slot * batch->limits.pages_per_slot,
                    .page_shift = __builtin_ctz(batch->limits.page_tokens),
                    .width = op->head_width,
                    .dtype = op->kv->dtype};
}

static int32_t *row_numbers_of(const CpuContext *context)
{
    return (int32_t *)((char *)context->workspace + cpu_attention_workspace_bytes(context));
}

static void run_task(const CpuContext *context, const RangeAttentionOp *op, const Batch *batch, Range rows, size_t head)
{
    int32_t origin = op->kv ? 0 : range_of_row(op->ranges, rows.first).first, count = 0;
    Query queries[ATTEND_QUERIES];
    for (int32_t row = rows.first; row < rows.end; row++) {
        Range keys = range_of_row(op->ranges, row);
        float *out = float_row(op->out, row) + head * op->head_width;
        if (keys.first < keys.end)
            queries[count++] = (Query){.query = float_row(op->in, row) + head * op->head_width,
                                       .out = out,
                                       .first_token = keys.first - origin,
                                       .last_token = keys.end - 1 - origin};
        else
            memset(out, 0, op->head_width * sizeof *out);
    }
    KvHead keys = op->kv ? paged_head(op, batch, *index_row(op->slots, rows.first), head)
                         : own_head(op, origin, head, row_numbers_of(context));
    if (count > 0)
        context->routines->attend(&keys, queries, count, (AttendScratch *)context->workspace + omp_get_thread_num());
}

void cpu_range_attention(const CpuContext *context, const RangeAttentionOp *op, const Batch *batch, int32_t rows)
{
#pragma omp parallel for num_threads(threads_for(context, rows, op->in->columns))
    for (int32_t row = 0; row < rows; row++) {
        row_numbers_of(context)[row] = row;
        prepare_row(context->routines, op, row);
    }
#pragma omp parallel num_threads(context->thread_count)
    for (Range run = {0, 0}; run.end < rows;) {
        run = (Range){run.end, run_end(op, run.end, rows)};
#pragma omp for schedule(dynamic) nowait
        for (int32_t head = 0; head < op->heads; head++)
            run_task(context, op, batch, run, head);
    }
}
