/* OP_INDEX_TOKENS. A task is one row: it scores every token so far, and keeps the best. */
#include <math.h>
#include <omp.h>
#include <string.h>

#include "common/arithmetic.h"
#include "common/latent_config.h"
#include "kernels/cpu/cpu_ops.h"
#include "kernels/guess_path.h"

static size_t slot_tokens(const BatchLimits *limits)
{
    return (size_t)limits->pages_per_slot * limits->page_tokens;
}

size_t cpu_index_workspace_bytes(const CpuContext *context, const BatchLimits *limits)
{
    return context->thread_count * slot_tokens(limits) * sizeof(uint32_t);
}

static void *cached_key(const IndexTokensOp *op, int32_t kv_index)
{
    return (char *)op->pool->data + (size_t)kv_index * op->keys->columns * dtype_bytes(op->pool->dtype);
}

static void write_key(const Routines *routines, const IndexTokensOp *op, const Batch *batch, int32_t row)
{
    int32_t width = op->keys->columns;
    const float *in = float_row(op->keys, row);
    float key[INDEXER_WIDTH_MAX], mean = 0;
    for (int32_t i = 0; i < width; i++)
        mean += in[i] / (float)width;
    for (int32_t i = 0; i < width; i++)
        key[i] = in[i] - mean;
    routines->rms_norm(key, key, op->key_norm->data, op->key_norm->dtype, op->norm_epsilon, width);
    routines->add(key, op->key_bias->data, op->key_bias->dtype, width);
    routines->rotate(key, float_row(op->rope_angles, row), 1, op->rope_angles->columns);
    dtype_convert(cached_key(op, batch->row_kv_index[row]), op->pool->dtype, key, DTYPE_F32, width);
}

static uint32_t rank_token(const Routines *routines, const IndexTokensOp *op, int32_t row, int32_t kv_index)
{
    Matrix queries = {float_row(op->queries, row), DTYPE_F32, op->head_weights->columns, op->keys->columns};
    float key[INDEXER_WIDTH_MAX], products[INDEXER_HEADS_MAX], score = 0;
    dtype_convert(key, DTYPE_F32, cached_key(op, kv_index), op->pool->dtype, queries.columns);
    routines->dot_rows(products, key, &queries);
    for (int32_t head = 0; head < queries.rows; head++)
        score += float_row(op->head_weights, row)[head] * MAX(products[head], 0);
    /* As integers, in the floats' order. */
    uint32_t bits;
    memcpy(&bits, &score, sizeof bits);
    return bits >> 31 ? ~bits : bits | 1U << 31;
}

static int32_t count_above(const uint32_t *ranks, int32_t count, uint32_t floor)
{
    int32_t above = 0;
#pragma omp simd reduction(+ : above)
    for (int32_t i = 0; i < count; i++)
        above += ranks[i] > floor;
    return above;
}

/* The lowest rank among the best `wanted`, found bit by bit. */
static uint32_t find_cut(const uint32_t *ranks, int32_t count, int32_t wanted)
{
    uint32_t cut = 0;
    for (uint32_t bit = 1U << 31; bit; bit >>= 1)
        if (count_above(ranks, count, (cut | bit) - 1) >= wanted)
            cut |= bit;
    return cut;
}

static int32_t seen_kv_index(const Batch *batch, int32_t slot, int32_t row, int32_t token)
{
    return batch_kv_index(batch, slot,
                          path_stored_position(batch_row_path(batch, row), batch->row_position[row], token));
}

static void choose_tokens(const CpuContext *context, const IndexTokensOp *op, const Batch *batch, int32_t slot,
                          int32_t row)
{
    int32_t length = batch->row_position[row] + 1, wanted = MIN(op->out->columns, length);
    int32_t width = op->keys->columns;
    uint32_t *ranks = (uint32_t *)context->workspace + omp_get_thread_num() * slot_tokens(&batch->limits);
    for (int32_t column = 0; column < op->queries->columns; column += width)
        context->routines->rotate(float_row(op->queries, row) + column, float_row(op->rope_angles, row), 1,
                                  op->rope_angles->columns);
    for (int32_t token = 0; token < length; token++)
        ranks[token] =
            wanted == length ? 0 : rank_token(context->routines, op, row, seen_kv_index(batch, slot, row, token));

    uint32_t cut = find_cut(ranks, length, wanted);
    int32_t *chosen = (int32_t *)float_row(op->out, row), ties = wanted - count_above(ranks, length, cut);
    for (int32_t token = 0; token < length; token++)
        if (ranks[token] > cut || (ranks[token] == cut && ties-- > 0))
            *chosen++ = seen_kv_index(batch, slot, row, token);
}

void cpu_index_tokens(const CpuContext *context, const IndexTokensOp *op, const Batch *batch)
{
    int32_t rows = batch->counts->rows;
#pragma omp parallel for num_threads(threads_for(context, rows, op->keys->columns))
    for (int32_t row = 0; row < rows; row++)
        write_key(context->routines, op, batch, row);

#pragma omp parallel num_threads(context->thread_count)
    for (int32_t i = batch->counts->sequences - 1; i >= 0; i--) {
        const Sequence *sequence = &batch->sequences[i];
#pragma omp for schedule(dynamic) nowait
        for (int32_t offset = sequence->row_count - 1; offset >= 0; offset--)
            choose_tokens(context, op, batch, sequence->slot, sequence->first_row + offset);
    }
}
