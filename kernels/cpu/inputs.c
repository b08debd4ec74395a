/* The ops that turn a StepInput into the first activations. */
#include <math.h>
#include <string.h>

#include "kernels/cpu/cpu_ops.h"

static int32_t *slot_pages(const Batch *batch, int32_t slot)
{
    return batch->page_table + (size_t)slot * batch->limits.pages_per_slot;
}

static Sequence begin_sequence(const Batch *batch, const SequenceInput *input, const int32_t *tokens)
{
    int32_t slot = input->slot, page_tokens = batch->limits.page_tokens;
    int32_t position = input->first_position == FROM_SLOT ? batch->slot_length[slot] : input->first_position;
    for (int32_t row = input->first_row; row < input->first_row + input->row_count; row++, position++) {
        int32_t token = tokens[row] == FROM_SLOT ? batch->slot_token[slot] : tokens[row];
        int32_t kv_index = slot_pages(batch, slot)[position / page_tokens] * page_tokens + position % page_tokens;
        batch->row_token[row] = token;
        batch->row_position[row] = position;
        batch->row_kv_index[row] = kv_index;
        batch->kv_tokens[kv_index] = token;
    }
    batch->slot_length[slot] = position;
    return (Sequence){slot, input->first_row, input->row_count, position};
}

void cpu_begin_step(const Batch *batch, int32_t padded_rows)
{
    BatchCounts counts = batch->input->counts;
    const SequenceInput *sequences = (const SequenceInput *)(batch->input + 1);
    const PrefixGroup *groups = (const PrefixGroup *)(sequences + counts.sequences);
    const int32_t *tokens = (const int32_t *)(groups + counts.prefix_groups);
    const PageWrite *writes = (const PageWrite *)(tokens + counts.rows);

    *batch->counts = counts;
    for (int32_t i = 0; i < counts.prefix_groups; i++)
        batch->prefix_groups[i] = groups[i];
    for (int32_t i = 0; i < batch->input->page_writes; i++)
        slot_pages(batch, writes[i].slot)[writes[i].index] = writes[i].page;
    for (int32_t i = 0; i < counts.sequences; i++)
        batch->sequences[i] = begin_sequence(batch, &sequences[i], tokens);
    for (int32_t row = counts.rows; row < padded_rows; row++)
        batch->row_token[row] = batch->row_position[row] = batch->row_kv_index[row] = 0;
}

void cpu_rope_angles(const CpuContext *context, const RopeAnglesOp *op, const Launch *launch)
{
    const float *frequencies = op->frequencies->data;
    int32_t rows = launch->shape.rows, half = op->frequencies->columns;
#pragma omp parallel for num_threads(threads_for(context, rows, op->out->columns))
    for (int32_t row = 0; row < rows; row++) {
        float *out = float_row(op->out, row);
        for (int32_t i = 0; i < half; i++) {
            float angle = (float)launch->batch->row_position[row] * frequencies[i];
            out[i] = cosf(angle) * op->scale;
            out[half + i] = sinf(angle) * op->scale;
        }
    }
}

void cpu_embed(const CpuContext *context, const EmbedOp *op, const Launch *launch)
{
    const Tensor *table = op->table;
#pragma omp parallel for num_threads(threads_for(context, launch->shape.rows, table->columns))
    for (int32_t row = 0; row < launch->shape.rows; row++) {
        int32_t entry = launch->batch->row_token[row] - op->first_token;
        float *out = memset(float_row(op->out, row), 0, tensor_row_bytes(op->out));
        if (entry < 0 || entry >= table->rows)
            continue;
        const char *stored = (const char *)table->data + entry * tensor_row_bytes(table);
        if (table->format.code)
            context->routines->widen_row(out, stored, table->format, table->columns);
        else
            context->routines->add(out, stored, table->dtype, table->columns);
    }
}
