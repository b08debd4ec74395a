/* OP_BLOCK_MASK, and how attention reads it. */
#include "common/arithmetic.h"
#include "kernels/cpu/cpu_ops.h"

static void count_segments(const BlockMaskOp *op, const Batch *batch, const MaskRequest *request,
                           const Sequence *sequence)
{
    int32_t *segments = op->segments->data;
    for (int32_t position = sequence->kv_length - sequence->row_count; position < sequence->kv_length; position++) {
        int32_t before = mask_kv_index(request, MAX(position - 1, 0));
        segments[mask_kv_index(request, position)] =
            position > 0 ? segments[before] + (batch->kv_tokens[before] == op->marker_token) : 0;
    }
}

static void fill_row(const BlockMaskOp *op, const MaskRequest *request, const Sequence *sequence, int32_t offset)
{
    int32_t first_position = sequence->kv_length - sequence->row_count, query = first_position + offset;
    int32_t offered_tokens = first_position == 0 ? sequence->kv_length : query + 1;
    uint64_t *words = (uint64_t *)float_row(op->out, sequence->first_row + offset);
    for (int32_t first = 0; first < sequence->kv_length; first += MASK_WORD_TOKENS) {
        uint64_t word = 0;
        for (int32_t bit = 0; bit < MIN(MASK_WORD_TOKENS, offered_tokens - first); bit++)
            word |= (uint64_t)mask_sees(op->rule, request, query, first + bit) << bit;
        words[first / MASK_WORD_TOKENS] = word;
    }
}

void cpu_block_mask(const CpuContext *context, const BlockMaskOp *op, const Batch *batch)
{
    for (const Sequence *sequence = batch->sequences; sequence < batch->sequences + batch->counts->sequences;
         sequence++) {
        MaskRequest request = {batch->page_table + (size_t)sequence->slot * batch->limits.pages_per_slot,
                               op->segments->data, __builtin_ctz(batch->limits.page_tokens)};
        count_segments(op, batch, &request, sequence);
#pragma omp parallel for num_threads(threads_for(context, sequence->row_count, sequence->kv_length))
        for (int32_t offset = 0; offset < sequence->row_count; offset++)
            fill_row(op, &request, sequence, offset);
    }
}

static uint64_t sift_by_words(const void *words, int32_t first_token)
{
    _Static_assert((int)MASK_WORD_TOKENS == ATTEND_BLOCK_TOKENS, "A block has one word of the mask.");
    return ((const uint64_t *)words)[first_token / MASK_WORD_TOKENS];
}

void cpu_set_sight(Query *query, const AttentionSpec *spec, const Tensor *block_mask, const Batch *batch,
                   const Sequence *sequence, int32_t row)
{
    int32_t position = batch->row_position[row];
    query->first_token = spec->window_tokens ? MAX(position + 1 - spec->window_tokens, 0) : 0;
    query->last_token = mask_looks_ahead(spec->mask) ? sequence->kv_length - 1 : position;
    query->sieve = block_mask ? sift_by_words : NULL;
    query->sieve_context = block_mask ? float_row(block_mask, row) : NULL;
}
