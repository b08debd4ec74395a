/* OP_BLOCK_MASK. */
#include "kernels/cuda/attention/layer.cuh"
#include "kernels/cuda/flex/flex.cuh"

namespace
{

constexpr int THREADS = 256;

__device__ MaskRequest request_of(const Batch &batch, const Sequence &sequence, const int *segments)
{
    return {batch.page_table + size_t(sequence.slot) * batch.limits.pages_per_slot, segments, __ffs(PAGE_TOKENS) - 1};
}

/* A warp for each sequence. Each lane looks at the token before its own. */
__global__ void count_segments(int *segments, int marker_token, Batch batch)
{
    wait_for_previous();
    if (int(blockIdx.x) >= batch.counts->sequences)
        return;
    const Sequence sequence = batch.sequences[blockIdx.x];
    const MaskRequest request = request_of(batch, sequence, segments);
    const int start = sequence.kv_length - sequence.row_count, lane = threadIdx.x;
    int segment = start > 0 ? mask_segment(&request, start - 1) : 0;
    for (int first = start; first < sequence.kv_length; first += WARP) {
        const int position = first + lane;
        const bool is_real = position < sequence.kv_length;
        const unsigned begins =
            __ballot_sync(ALL_LANES, is_real && position > 0 &&
                                         batch.kv_tokens[mask_kv_index(&request, position - 1)] == marker_token);
        if (is_real)
            segments[mask_kv_index(&request, position)] = segment + __popc(begins << (WARP - 1 - lane));
        segment += __popc(begins);
    }
}

/* A block for each row, and a lane for each key. A warp's ballot is half of a word. */
__global__ void fill_rows(uint32_t *halves, size_t row_halves, MaskRule rule, const int *segments, Batch batch)
{
    const int row = blockIdx.x;
    wait_for_previous();
    if (row >= batch.counts->rows)
        return;
    const Sequence &sequence = find_last(batch.sequences, batch.counts->sequences, &Sequence::first_row, row);
    const MaskRequest request = request_of(batch, sequence, segments);
    const int query = batch.row_position[row];
    const int offered_tokens = sequence.kv_length == sequence.row_count ? sequence.kv_length : query + 1;
    for (int key = threadIdx.x; key < ROUND_UP(sequence.kv_length, MASK_WORD_TOKENS); key += THREADS) {
        const unsigned bits = __ballot_sync(ALL_LANES, key < offered_tokens && mask_sees(rule, &request, query, key));
        if (key % WARP == 0)
            halves[row * row_halves + key / WARP] = bits;
    }
}

} // namespace

bool run_block_mask(const Context &context, const BlockMaskOp &op, const Launch &step, Error *error)
{
    int *segments = data_of<int>(op.segments);
    const int rows = step.shape.rows;
    return launch(context, count_segments, {dim3(MIN(rows, context.limits.slots)), WARP}, error, segments,
                  op.marker_token, *step.batch) &&
           launch(context, fill_rows, {dim3(rows), THREADS}, error, data_of<uint32_t>(op.out),
                  tensor_row_bytes(op.out) / sizeof(uint32_t), op.rule, segments, *step.batch);
}
