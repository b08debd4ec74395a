/* OP_LATENT_ATTENTION, always with absorbed weights: a query is carried into the latent's space, attends to the cached
 * entries as one wide head, and is carried out again. One form for decode and prefill keeps a row's bits the same in
 * both. A task is a run of one sequence's queries, taken row by row. */
#include <omp.h>

#include "common/arithmetic.h"
#include "kernels/cpu/cpu_ops.h"
#include "kernels/cpu/kv_scales.h"
#include "kernels/guess_path.h"

typedef struct {
    AttendScratch attend;
    float absorbed[ATTEND_QUERIES][ATTEND_WIDTH_MAX]; /* queries, and then their results */
} Scratch;

size_t cpu_latent_attention_workspace_bytes(const CpuContext *context)
{
    return context->thread_count * sizeof(Scratch);
}

static void rotate_neighbours(float *out, const float *in, const float *angles, int32_t width)
{
    for (size_t pair = 0; pair < (size_t)width / 2; pair++) {
        float x = in[2 * pair], y = in[2 * pair + 1], cosine = angles[pair], sine = angles[width / 2 + pair];
        out[2 * pair] = x * cosine - y * sine;
        out[2 * pair + 1] = y * cosine + x * sine;
    }
}

static void write_entry(const Routines *routines, const LatentAttentionOp *op, const Batch *batch, int32_t row)
{
    int32_t latent_width = op->spec.latent.width, width = latent_entry_width(&op->spec);
    const float *in = float_row(op->latents, row) + op->latents->columns - width;
    float entry[ATTEND_WIDTH_MAX];
    routines->rms_norm(entry, in, op->latent_norm->data, op->latent_norm->dtype, op->norm_epsilon, latent_width);
    rotate_neighbours(entry + latent_width, in + latent_width, float_row(op->rope_angles, row), op->spec.head_width);
    size_t offset = (size_t)batch->row_kv_index[row] * width * dtype_bytes(op->kv->dtype);
    write_kv((char *)op->kv->data + offset, op->kv->dtype, entry, width, op->kv_scales, KV_SCALE_KEY);
}

static Matrix expansion_rows(const LatentAttentionOp *op, int32_t head, int32_t first, int32_t count)
{
    size_t row = (size_t)head * (op->spec.latent.key_width + op->spec.latent.value_width) + first;
    const Tensor *weight = op->expansion;
    return (Matrix){(const char *)weight->data + row * tensor_row_bytes(weight), weight->dtype, count, weight->columns};
}

static void absorb(const Routines *routines, const LatentAttentionOp *op, int32_t row, int32_t head, float *absorbed)
{
    const AttentionSpec *spec = &op->spec;
    const float *query = float_row(op->queries, row) + (size_t)head * latent_query_width(spec);
    Matrix keys = expansion_rows(op, head, 0, spec->latent.key_width);
    routines->combine_rows(absorbed, query, &keys);
    rotate_neighbours(absorbed + spec->latent.width, query + spec->latent.key_width, float_row(op->rope_angles, row),
                      spec->head_width);
    for (int32_t i = 0; i < latent_entry_width(spec); i++)
        absorbed[i] *= spec->scale;
    apply_kv_scale(absorbed, latent_entry_width(spec), op->kv_scales, KV_SCALE_KEY);
}

/* Each row's chosen tokens are read as a sequence of their own, whose pages hold one entry each. */
static void attend_to_chosen(const Routines *routines, const LatentAttentionOp *op, KvHead entries, int32_t row,
                             Query *queries, int32_t count, AttendScratch *scratch)
{
    entries.page_bytes >>= entries.page_shift;
    entries.page_shift = 0;
    entries.pages = (const int32_t *)float_row(op->chosen_tokens, row);
    for (int32_t i = 0; i < count; i++)
        queries[i].last_token = MIN(queries[i].last_token, op->chosen_tokens->columns - 1);
    routines->attend(&entries, queries, count, scratch);
}

static void run_task(const CpuContext *context, const LatentAttentionOp *op, const Batch *batch,
                     const Sequence *sequence, int32_t first_query, int32_t query_count)
{
    const AttentionSpec *spec = &op->spec;
    Scratch *scratch = (Scratch *)context->workspace + omp_get_thread_num();
    Query queries[ATTEND_QUERIES];
    for (int32_t i = 0; i < query_count; i++) {
        int32_t row = sequence->first_row + (first_query + i) / spec->query_heads;
        absorb(context->routines, op, row, (first_query + i) % spec->query_heads, scratch->absorbed[i]);
        queries[i] = (Query){scratch->absorbed[i], scratch->absorbed[i], .path = batch_row_path(batch, row)};
        cpu_set_sight(&queries[i], spec, op->block_mask, batch, sequence, row);
    }
    KvHead entries = {
        .keys = op->kv->data,
        .values = op->kv->data,
        .page_bytes = tensor_row_bytes(op->kv),
        .pages = batch->page_table + (size_t)sequence->slot * batch->limits.pages_per_slot,
        .page_shift = __builtin_ctz(batch->limits.page_tokens),
        .width = latent_entry_width(spec),
        .dtype = op->kv->dtype,
    };
    if (!op->chosen_tokens)
        cpu_attend_paths(context->routines, entries, queries, query_count, &scratch->attend);
    for (int32_t first = 0, count; op->chosen_tokens && first < query_count; first += count) {
        count = MIN(spec->query_heads - (first_query + first) % spec->query_heads, query_count - first);
        attend_to_chosen(context->routines, op, entries,
                         sequence->first_row + (first_query + first) / spec->query_heads, queries + first, count,
                         &scratch->attend);
    }
    for (int32_t i = 0; i < query_count; i++) {
        int32_t row = sequence->first_row + (first_query + i) / spec->query_heads;
        int32_t head = (first_query + i) % spec->query_heads;
        apply_kv_scale(scratch->absorbed[i], spec->latent.width, op->kv_scales, KV_SCALE_KEY);
        Matrix values = expansion_rows(op, head, spec->latent.key_width, spec->latent.value_width);
        context->routines->dot_rows(float_row(op->out, row) + (size_t)head * values.rows, scratch->absorbed[i],
                                    &values);
    }
}

void cpu_latent_attention(const CpuContext *context, const LatentAttentionOp *op, const Batch *batch)
{
    int32_t rows = batch->counts->rows, heads = op->spec.query_heads;
#pragma omp parallel for num_threads(threads_for(context, rows, latent_entry_width(&op->spec)))
    for (int32_t row = 0; row < rows; row++)
        write_entry(context->routines, op, batch, row);

    int32_t task_queries = MIN(DIVIDE_UP(rows * heads, context->thread_count), ATTEND_QUERIES);
#pragma omp parallel num_threads(context->thread_count)
    for (int32_t i = batch->counts->sequences - 1; i >= 0; i--) {
        const Sequence *sequence = &batch->sequences[i];
        int32_t queries = sequence->row_count * heads;
#pragma omp for schedule(dynamic) nowait
        for (int32_t task = DIVIDE_UP(queries, task_queries) - 1; task >= 0; task--)
            run_task(context, op, batch, sequence, task * task_queries,
                     MIN(task_queries, queries - task * task_queries));
    }
}
