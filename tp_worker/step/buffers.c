#include "tp_worker/step/buffers.h"

#include "common/arithmetic.h"
#include "tp_worker/dealer.h"
#include "tp_worker/step/readout.h"

static size_t input_capacity(const BatchLimits *limits)
{
    return step_input_capacity(limits) + head_input_capacity(limits);
}

static void lay_out_sequences(Batch *batch, const char *input, Dealer *dealer)
{
    batch->input = (const StepInput *)input;
    batch->counts = deal(dealer, 1, sizeof(BatchCounts));
    batch->sequences = deal(dealer, batch->limits.slots, sizeof(Sequence));
    batch->prefix_groups = deal(dealer, PREFIX_GROUPS_MAX, sizeof(PrefixGroup));
}

static size_t lay_out_device(StepBuffers *buffers, void *block)
{
    Dealer dealer = {block, 0};
    Batch *batch = &buffers->batch;
    const BatchLimits *limits = &batch->limits;
    size_t rows = MAX(limits->rows, 2 * buffers->second_half_row);
    buffers->input = deal(&dealer, input_capacity(limits), 1);
    buffers->output = deal(&dealer, head_output_capacity(limits), 1);
    buffers->masks = deal(&dealer, limits->logit_rows, buffers->mask_words * sizeof(uint32_t));
    batch->page_table = deal(&dealer, (size_t)limits->slots * (limits->window_tokens ? 2 : 1),
                             limits->pages_per_slot * sizeof(int32_t));
    batch->slot_length = deal(&dealer, limits->slots, sizeof(int32_t));
    batch->slot_token = deal(&dealer, limits->slots, sizeof(int32_t));
    batch->row_token = deal(&dealer, rows, sizeof(int32_t));
    batch->row_position = deal(&dealer, rows, sizeof(int32_t));
    batch->row_kv_index = deal(&dealer, rows, sizeof(int32_t));
    batch->row_path = buffers->has_trees ? deal(&dealer, rows, sizeof(uint64_t)) : NULL;
    lay_out_sequences(batch, buffers->input, &dealer);
    if (buffers->second_half_row) {
        buffers->second_batch = *batch;
        buffers->second_input = deal(&dealer, step_input_capacity(limits), 1);
        lay_out_sequences(&buffers->second_batch, buffers->second_input, &dealer);
    }
    return dealer.used_bytes;
}

static size_t lay_out_host(StepBuffers *buffers, const Tensor *hidden_states, void *block)
{
    Dealer dealer = {block, 0};
    const BatchLimits *limits = &buffers->batch.limits;
    for (Staging *staging = buffers->staging; staging < buffers->staging + STEPS_IN_FLIGHT_MAX; staging++) {
        staging->input = deal(&dealer, input_capacity(limits), 1);
        staging->second_input = buffers->second_half_row ? deal(&dealer, step_input_capacity(limits), 1) : NULL;
        staging->output = deal(&dealer, head_output_capacity(limits), 1);
        staging->hidden_states = hidden_states ? deal(&dealer, tensor_bytes(hidden_states), 1) : NULL;
    }
    buffers->staged_masks = deal(&dealer, limits->logit_rows, buffers->mask_words * sizeof(uint32_t));
    return dealer.used_bytes;
}

StepBuffers step_buffers_plan(const BatchLimits *limits, int32_t vocabulary_size, int32_t second_half_row,
                              bool has_trees)
{
    StepBuffers buffers = {.batch.limits = *limits,
                           .second_half_row = second_half_row,
                           .has_trees = has_trees,
                           .mask_words = DIVIDE_UP(vocabulary_size, 32)};
    buffers.device_bytes = lay_out_device(&buffers, NULL);
    return buffers;
}

bool step_buffers_allocate(StepBuffers *buffers, Backend *backend, const Tensor *hidden_states, Error *error)
{
    void *device = backend->allocate(backend, buffers->device_bytes, error);
    void *host = device ? backend->allocate_staging(backend, lay_out_host(buffers, hidden_states, NULL), error) : NULL;
    if (!host)
        return false;
    lay_out_device(buffers, device);
    lay_out_host(buffers, hidden_states, host);
    if (buffers->second_half_row) {
        buffers->second_batch.row_token += buffers->second_half_row;
        buffers->second_batch.row_position += buffers->second_half_row;
        buffers->second_batch.row_kv_index += buffers->second_half_row;
        if (buffers->has_trees)
            buffers->second_batch.row_path += buffers->second_half_row;
    }
    return true;
}
