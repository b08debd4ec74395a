/* OP_ATTENTION. A task is a run of one sequence's queries that share a KV head, taken row by row. */
#include <omp.h>

#include "common/arithmetic.h"
#include "kernels/cpu/cpu_ops.h"
#include "kernels/cpu/kv_scales.h"
#include "kernels/guess_path.h"

size_t cpu_attention_workspace_bytes(const CpuContext *context)
{
    return context->thread_count * sizeof(AttendScratch);
}

/* `head` counts the key heads, then the value heads. */
static char *head_in_page_zero(const AttentionOp *op, const Batch *batch, size_t head)
{
    return (char *)op->kv->data + head * batch->limits.page_tokens * op->spec.head_width * dtype_bytes(op->kv->dtype);
}

static int32_t table_row(const AttentionOp *op, const Batch *batch, const Sequence *sequence)
{
    return sequence->slot + (op->spec.has_window_pages ? batch->limits.slots : 0);
}

static int32_t own_kv_index(const AttentionOp *op, const Batch *batch, int32_t row)
{
    if (!op->spec.has_window_pages)
        return batch->row_kv_index[row];
    const Sequence *sequence = &batch->sequences[MIN(row, batch->counts->short_sequences)];
    while (row >= sequence->first_row + sequence->row_count)
        sequence++;
    return batch_kv_index(batch, table_row(op, batch, sequence), batch->row_position[row]);
}

static void rotate_and_write_row(const Routines *routines, const AttentionOp *op, const Batch *batch, int32_t row)
{
    const AttentionSpec *spec = &op->spec;
    size_t width = spec->head_width;
    float *heads = float_row(op->qkv, row);
    for (int32_t i = 0; i < spec->query_heads + spec->kv_heads; i++) {
        bool is_query = i < spec->query_heads;
        const Tensor *norm = is_query ? op->query_norm : op->key_norm;
        float *head = heads + i * width;
        if (norm)
            routines->rms_norm(head, head, norm->data, norm->dtype, op->norm_epsilon, spec->head_width);
        if (op->rope_angles)
            routines->rotate(head, float_row(op->rope_angles, row), is_query ? spec->scale : 1, spec->head_width);
        else if (is_query)
            for (size_t column = 0; column < width; column++)
                head[column] *= spec->scale;
    }
    int32_t index = own_kv_index(op, batch, row), page_tokens = batch->limits.page_tokens;
    size_t offset =
        index / page_tokens * tensor_row_bytes(op->kv) + index % page_tokens * width * dtype_bytes(op->kv->dtype);
    for (int32_t i = 0; i < 2 * spec->kv_heads; i++)
        write_kv(head_in_page_zero(op, batch, i) + offset, op->kv->dtype, heads + (spec->query_heads + i) * width,
                 width, op->kv_scales, i < spec->kv_heads ? KV_SCALE_KEY : KV_SCALE_VALUE);
    apply_kv_scale(heads, spec->query_heads * width, op->kv_scales, KV_SCALE_KEY);
}

static void run_task(const CpuContext *context, const AttentionOp *op, const Batch *batch, const Sequence *sequence,
                     int32_t kv_head, int32_t first_query, int32_t query_count)
{
    const AttentionSpec *spec = &op->spec;
    int32_t group = spec->query_heads / spec->kv_heads;
    Query queries[ATTEND_QUERIES];
    for (int32_t i = 0; i < query_count; i++) {
        int32_t row = sequence->first_row + (first_query + i) / group;
        int32_t head = kv_head * group + (first_query + i) % group;
        size_t column = (size_t)head * spec->head_width;
        queries[i] = (Query){.query = float_row(op->qkv, row) + column,
                             .out = float_row(op->out, row) + column,
                             .sink = op->sinks ? float_row(op->sinks, 0) + head : NULL,
                             .path = batch_row_path(batch, row)};
        cpu_set_sight(&queries[i], spec, op->block_mask, batch, sequence, row);
    }
    KvHead head = {
        .keys = head_in_page_zero(op, batch, kv_head),
        .values = head_in_page_zero(op, batch, spec->kv_heads + kv_head),
        .page_bytes = tensor_row_bytes(op->kv),
        .pages = batch->page_table + (size_t)table_row(op, batch, sequence) * batch->limits.pages_per_slot,
        .page_shift = __builtin_ctz(batch->limits.page_tokens),
        .width = spec->head_width,
        .dtype = op->kv->dtype,
        .soft_cap = spec->soft_cap,
    };
    cpu_attend_paths(context->routines, head, queries, query_count,
                     (AttendScratch *)context->workspace + omp_get_thread_num());
    for (int32_t i = 0; i < query_count; i++)
        apply_kv_scale(queries[i].out, spec->head_width, op->kv_scales, KV_SCALE_VALUE);
}

void cpu_attention(const CpuContext *context, const AttentionOp *op, const Batch *batch)
{
    int32_t rows = batch->counts->rows, kv_heads = op->spec.kv_heads, group = op->spec.query_heads / kv_heads;
#pragma omp parallel for num_threads(threads_for(context, rows, op->qkv->columns))
    for (int32_t row = 0; row < rows; row++)
        rotate_and_write_row(context->routines, op, batch, row);

    /* Each task widens the KV that it reads, so tasks are as large as still leaves one for every thread. */
    int32_t share = DIVIDE_UP(rows * op->spec.query_heads, context->thread_count);
    int32_t task_queries = MIN(share, ATTEND_QUERIES);
#pragma omp parallel num_threads(context->thread_count)
    for (int32_t i = batch->counts->sequences - 1; i >= 0; i--) {
        /* The longest tasks go first: long sequences come last in a batch, and their last queries see the most. */
        const Sequence *sequence = &batch->sequences[i];
        int32_t queries = sequence->row_count * group;
#pragma omp for schedule(dynamic) nowait
        for (int32_t task = DIVIDE_UP(queries, task_queries) * kv_heads - 1; task >= 0; task--) {
            int32_t first = task / kv_heads * task_queries;
            run_task(context, op, batch, sequence, task % kv_heads, first, MIN(task_queries, queries - first));
        }
    }
}
