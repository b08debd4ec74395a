/* The ops that open a step: from the host's description of it to the first activations. */
#include "kernels/cuda/instructions.cuh"
#include "kernels/cuda/ops.cuh"

constexpr int THREADS = 256;
constexpr int BEGIN_THREADS = 1024;

static __global__ void copy_kernel(uint32_t *to, const uint32_t *from, int count)
{
    wait_for_previous();
    int i = blockIdx.x * THREADS + threadIdx.x;
    if (i < count)
        to[i] = from[i];
}

/* Handing a stream to the copy engine and back costs more than a small copy does, so a kernel makes those. */
bool copy_words(const Context &context, void *to, const void *from, size_t bytes, Error *error)
{
    constexpr size_t KERNEL_BYTES_MAX = 64 << 10;
    if (bytes > KERNEL_BYTES_MAX)
        return cuda_check(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDefault, context.stream), "queue a copy", error);
    int count = int(bytes / sizeof(uint32_t));
    return count == 0 || launch(context, copy_kernel, {dim3(DIVIDE_UP(count, THREADS)), THREADS}, error,
                                static_cast<uint32_t *>(to), static_cast<const uint32_t *>(from), count);
}

static __device__ int find_sequence(const SequenceInput *sequences, const BatchCounts &counts, int row)
{
    if (row < counts.short_sequences)
        return row;
    int low = counts.short_sequences, high = counts.sequences - 1;
    while (low < high) {
        int middle = (low + high + 1) / 2;
        if (sequences[middle].first_row <= row)
            low = middle;
        else
            high = middle - 1;
    }
    return low;
}

static __global__ void __launch_bounds__(BEGIN_THREADS) begin_step_kernel(Batch batch, int padded_rows)
{
    wait_for_previous();
    const StepInput input = *batch.input;
    const BatchCounts &counts = input.counts;
    const auto *sequences = reinterpret_cast<const SequenceInput *>(batch.input + 1);
    const auto *groups = reinterpret_cast<const PrefixGroup *>(sequences + counts.sequences);
    const auto *tokens = reinterpret_cast<const int32_t *>(groups + counts.prefix_groups);
    const auto *writes = reinterpret_cast<const PageWrite *>(tokens + counts.rows);
    const int page_tokens = batch.limits.page_tokens;
    const size_t pages_per_slot = batch.limits.pages_per_slot;

    if (threadIdx.x == 0)
        *batch.counts = counts;
    if (threadIdx.x < counts.prefix_groups)
        batch.prefix_groups[threadIdx.x] = groups[threadIdx.x];
    for (int i = threadIdx.x; i < input.page_writes; i += BEGIN_THREADS)
        batch.page_table[writes[i].slot * pages_per_slot + writes[i].index] = writes[i].page;
    for (int i = threadIdx.x; i < counts.sequences; i += BEGIN_THREADS) {
        SequenceInput given = sequences[i];
        int start = given.first_position == FROM_SLOT ? batch.slot_length[given.slot] : given.first_position;
        batch.slot_length[given.slot] = start + given.row_count;
        batch.sequences[i] = {given.slot, given.first_row, given.row_count, start + given.row_count};
    }
    __syncthreads();

    for (int row = threadIdx.x; row < padded_rows; row += BEGIN_THREADS) {
        int token = 0, position = 0, kv_index = 0;
        if (row < counts.rows) {
            Sequence sequence = batch.sequences[find_sequence(sequences, counts, row)];
            token = tokens[row] == FROM_SLOT ? batch.slot_token[sequence.slot] : tokens[row];
            position = sequence.kv_length - sequence.row_count + row - sequence.first_row;
            int page = batch.page_table[sequence.slot * pages_per_slot + position / page_tokens];
            kv_index = page * page_tokens + position % page_tokens;
            batch.kv_tokens[kv_index] = token;
        }
        batch.row_token[row] = token;
        batch.row_position[row] = position;
        batch.row_kv_index[row] = kv_index;
    }
}

bool run_begin_step(const Context &context, const Launch &step, Error *error)
{
    return launch(context, begin_step_kernel, {1, BEGIN_THREADS}, error, *step.batch, step.shape.rows);
}

static __global__ void rope_angles_kernel(float *out, const float *frequencies, const int32_t *row_position, int rows,
                                          int pairs, float scale)
{
    wait_for_previous();
    let_next_start();
    int i = blockIdx.x * THREADS + threadIdx.x, row = i / pairs, pair = i % pairs;
    if (row >= rows)
        return;
    float sine, cosine;
    sincosf(float(row_position[row]) * frequencies[pair], &sine, &cosine);
    out[2 * row * pairs + pair] = cosine * scale;
    out[(2 * row + 1) * pairs + pair] = sine * scale;
}

bool run_rope_angles(const Context &context, const RopeAnglesOp &op, const Launch &step, Error *error)
{
    int rows = step.shape.rows, pairs = op.frequencies->columns;
    return launch(context, rope_angles_kernel, {dim3(DIVIDE_UP(rows * pairs, THREADS)), THREADS}, error,
                  data_of<float>(op.out), data_of<float>(op.frequencies), step.batch->row_position, rows, pairs,
                  op.scale);
}

static __global__ void embed_kernel(uint4 *out, const uint4 *table, const int32_t *row_token, int first_token,
                                    int token_count, size_t row_pieces)
{
    wait_for_previous();
    let_next_start();
    int token = row_token[blockIdx.x] - first_token;
    bool is_here = token >= 0 && token < token_count;
    for (int i = threadIdx.x; i < row_pieces; i += THREADS)
        out[blockIdx.x * row_pieces + i] = is_here ? table[token * row_pieces + i] : uint4{};
}

bool run_embed(const Context &context, const EmbedOp &op, const Launch &step, Error *error)
{
    return launch(context, embed_kernel, {dim3(step.shape.rows), THREADS}, error, data_of<uint4>(op.out),
                  data_of<uint4>(op.table), step.batch->row_token, op.first_token, op.table->rows,
                  tensor_row_bytes(op.table) / sizeof(uint4));
}
