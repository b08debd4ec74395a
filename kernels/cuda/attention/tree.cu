#include "kernels/cuda/attention/tree.cuh"

#include "kernels/cuda/latent/layer.cuh"
#include "kernels/guess_path.h"

namespace
{

constexpr int THREADS = 128;
constexpr int PIECE = 8;
constexpr int ROW_BLOCKS_MAX = 64; /* a long prompt has many rows, and none of them is in a tree */

const Tensor *queries_of(const Op &op)
{
    return op.kind == OP_ATTENTION ? op.attention.qkv : op.latent_attention.queries;
}

__global__ void save_queries(uint32_t *saved, const uint32_t *queries, size_t row_words, Batch batch)
{
    wait_for_previous();
    for (int row = blockIdx.x; row < batch.counts->rows; row += gridDim.x)
        if (batch.row_path[row])
            for (size_t word = threadIdx.x; word < row_words; word += THREADS)
                saved[row * row_words + word] = queries[row * row_words + word];
}

/* Where one head's keys and values lie. Those of a page are consecutive. */
template <typename T>
struct Entries {
    const T *keys; /* in page 0 */
    const T *values;
    size_t page_stride;
    int key_width; /* also the stride of both */
    int value_width;
};

template <typename T>
__device__ float dot(const float *left, const T *right, int count)
{
    float sum = 0;
    for (int column = 0; column < count; column += PIECE) {
        const auto piece = load_floats<PIECE>(right + column);
        for (int i = 0; i < PIECE; i++)
            sum += left[column + i] * piece.at[i];
    }
    return sum;
}

/* The block scores a token on each thread, then adds up a column on each. `query` is scaled for powers of 2. It and
 * `out` are in shared memory, and the block is synchronized before the one is read and after the other is written. */
template <typename T>
__device__ void attend_path(const Batch &batch, int row, const float *query, const Entries<T> &entries, float *out)
{
    __shared__ float weights[THREADS];
    __shared__ size_t offsets[THREADS];
    const int slot = find_last(batch.sequences, batch.counts->sequences, &Sequence::first_row, row).slot;
    const int last = batch.row_position[row];
    for (int column = threadIdx.x; column < entries.value_width; column += THREADS)
        out[column] = 0;

    float largest = -INFINITY, total = 0;
    for (int first = 0; first <= last; first += THREADS) {
        const int count = min(THREADS, last + 1 - first), own = min(first + int(threadIdx.x), last);
        const int kv_index = batch_kv_index(&batch, slot, path_stored_position(batch.row_path[row], last, own));
        const size_t offset = kv_index / PAGE_TOKENS * entries.page_stride + kv_index % PAGE_TOKENS * entries.key_width;
        __syncthreads();
        const float score = dot(query, entries.keys + offset, entries.key_width), earlier = largest;
        offsets[threadIdx.x] = offset;
        weights[threadIdx.x] = score;
        __syncthreads();
        for (int token = 0; token < count; token++)
            largest = fmaxf(largest, weights[token]);
        __syncthreads();
        weights[threadIdx.x] = exp2f(score - largest);
        __syncthreads();

        const float correction = exp2f(earlier - largest);
        total *= correction;
        for (int token = 0; token < count; token++)
            total += weights[token];
        for (int column = threadIdx.x; column < entries.value_width; column += THREADS) {
            float latest = 0;
#pragma unroll 16
            for (int token = 0; token < count; token++)
                latest += weights[token] * float(entries.values[offsets[token] + column]);
            out[column] = out[column] * correction + latest;
        }
    }
    for (int column = threadIdx.x; column < entries.value_width; column += THREADS)
        out[column] /= total;
    __syncthreads();
}

template <typename T>
__device__ void attend_head(const Layer<T> &layer, const Batch &batch, int row, int head, float *shared)
{
    float *query = shared, *out = shared + layer.width;
    const T *given = layer.input(row, head);
    float squares = 0;
    for (int i = 0; layer.query_norm && i < layer.width; i++)
        squares += float(given[i]) * float(given[i]);
    const float inverse_rms = rsqrtf(squares / layer.width + layer.norm_epsilon);
    auto normed = [&](int i) {
        return layer.query_norm ? float(given[i]) * inverse_rms * float(layer.query_norm[i]) : float(given[i]);
    };
    const int half = layer.width / 2, kv_head = head / (layer.query_heads / layer.kv_heads);
    for (int i = threadIdx.x; i < half; i += THREADS) {
        const float cosine = layer.angles(row)[i], sine = layer.angles(row)[half + i];
        query[i] = (normed(i) * cosine - normed(half + i) * sine) * layer.scale;
        query[half + i] = (normed(half + i) * cosine + normed(i) * sine) * layer.scale;
    }
    attend_path<T>(batch, row, query,
                   {layer.cached(0, kv_head), layer.cached(0, layer.kv_heads + kv_head),
                    layer.first_pool_row(1, 0) * layer.width, layer.width, layer.width},
                   out);
    for (int i = threadIdx.x; i < layer.width; i += THREADS)
        layer.output(row, head)[i] = T(out[i]);
}

template <typename T>
__device__ void attend_head(const LatentLayer<T> &layer, const Batch &batch, int row, int head, float *shared)
{
    const int width = layer.widths.width, entry_width = width + layer.rotated_width;
    float *query = shared, *out = shared + entry_width;
    const T *given = layer.query(row, head);
    for (int column = threadIdx.x; column < width; column += THREADS) {
        float sum = 0;
        for (int i = 0; i < layer.widths.key_width; i++)
            sum += float(given[i]) * float(layer.key_weights(head, i)[column]);
        query[column] = sum * layer.scale;
    }
    for (int i = threadIdx.x; i < layer.rotated_width; i += THREADS) {
        const auto pair = layer.rotated(given + layer.widths.key_width, row, i / 2);
        query[width + i] = (i % 2 ? pair.at[1] : pair.at[0]) * layer.scale;
    }
    attend_path<T>(batch, row, query, {layer.kv, layer.kv, size_t(PAGE_TOKENS) * entry_width, entry_width, width}, out);
    for (int i = threadIdx.x; i < layer.widths.value_width; i += THREADS)
        layer.output(row, head)[i] = T(dot(out, layer.value_weights(head, i), width));
}

/* A column of blocks for each head. */
template <typename AnyLayer>
__global__ void __launch_bounds__(THREADS, 1) attend(AnyLayer layer, Batch batch)
{
    extern __shared__ float shared[];
    wait_for_previous();
    for (int row = blockIdx.x; row < batch.counts->rows; row += gridDim.x) {
        if (!batch.row_path[row])
            continue;
        attend_head(layer, batch, row, blockIdx.y, shared);
        __syncthreads();
    }
}

} // namespace

bool tree_attention_supports(const Context &context, const Op &op, Error *error)
{
    const bool is_grouped = op.kind == OP_ATTENTION;
    const AttentionSpec &spec = is_grouped ? op.attention.spec : op.latent_attention.spec;
    const char *obstacle = context.deterministic                              ? "--enable-deterministic-inference"
                           : dtype_is_fp8(spec.kv_dtype)                      ? "an 8-bit KV cache"
                           : is_grouped && !attention_is_plain(&op.attention) ? "windows, soft caps or sinks"
                           : !is_grouped && op.latent_attention.chosen_tokens ? "sparse attention"
                                                                              : nullptr;
    return !obstacle ||
           error_set(error, ERROR_UNSUPPORTED, "With %s, the CUDA backend needs --speculative-eagle-topk 1.", obstacle);
}

size_t tree_attention_workspace_bytes(const Op &op)
{
    return tensor_bytes(queries_of(op));
}

bool save_tree_queries(const Context &context, const Op &op, const Launch &step, void *workspace, Error *error)
{
    const Tensor *queries = queries_of(op);
    return launch(context, save_queries, {dim3(MIN(step.shape.rows, ROW_BLOCKS_MAX)), THREADS}, error,
                  static_cast<uint32_t *>(workspace), data_of<const uint32_t>(queries),
                  tensor_row_bytes(queries) / sizeof(uint32_t), *step.batch);
}

bool run_tree_attention(const Context &context, const Op &op, const Launch &step, void *workspace, Error *error)
{
    const AttentionSpec &spec = op.kind == OP_ATTENTION ? op.attention.spec : op.latent_attention.spec;
    const Grid grid = {dim3(MIN(step.shape.rows, ROW_BLOCKS_MAX), spec.query_heads), THREADS,
                       2 * latent_entry_width(&spec) * sizeof(float)};
    return with_type(spec.kv_dtype, [&](auto zero) {
        using T = decltype(zero);
        if (op.kind == OP_ATTENTION) {
            Layer<T> layer(op.attention);
            layer.qkv = static_cast<T *>(workspace);
            return launch(context, attend<Layer<T>>, grid, error, layer, *step.batch);
        }
        LatentLayer<T> layer(op.latent_attention);
        layer.queries = static_cast<T *>(workspace);
        return launch(context, attend<LatentLayer<T>>, grid, error, layer, *step.batch);
    });
}
