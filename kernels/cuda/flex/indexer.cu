/* OP_INDEX_TOKENS: cache the keys, score every token for a batch of rows, and pick each row's best. A row with no more
 * tokens than it may choose is not scored. */
#include <algorithm>

#include "kernels/cuda/flex/flex.cuh"
#include "kernels/cuda/flex/products.cuh"
#include "kernels/cuda/flex/ranking.cuh"
#include "kernels/cuda/latent/octets.cuh"
#include "kernels/cuda/wgmma.cuh"

namespace
{

constexpr int BATCH_ROWS = 256; /* whose scores are held at once */
constexpr int PREPARE_THREADS = 1024;
constexpr int SCORE_THREADS = PAGE_TOKENS / WARP_ROWS * WARP;
constexpr int SCORE_BLOCKS_PER_SM = 3;
constexpr int BLOCK_ROWS_MAX = 4;                /* that share one reading of a sequence's keys */
constexpr int TILE_HEADS = 64, TILE_WIDTH = 128; /* DeepSeek's, for which tensor cores score */

template <typename T>
struct Indexer {
    T *queries;
    const T *keys;
    const float *head_weights, *key_norm, *key_bias, *rope_angles;
    T *pool;
    int heads, width, rotated_width;
    float norm_epsilon;

    explicit Indexer(const IndexTokensOp &op)
        : queries(data_of<T>(op.queries)), keys(data_of<T>(op.keys)), head_weights(data_of<float>(op.head_weights)),
          key_norm(data_of<float>(op.key_norm)), key_bias(data_of<float>(op.key_bias)),
          rope_angles(data_of<float>(op.rope_angles)), pool(data_of<T>(op.pool)), heads(op.head_weights->columns),
          width(op.keys->columns), rotated_width(op.rope_angles->columns), norm_epsilon(op.norm_epsilon)
    {
    }

    __device__ T *query(int row, int head) const
    {
        return queries + (size_t(row) * heads + head) * width;
    }

    __device__ T *cached(size_t kv_index) const
    {
        return pool + kv_index * width;
    }

    /* One warp writes the rotated start of a head, whose values `value` gives. */
    template <typename Value>
    __device__ void rotate(T *to, int row, Value value) const
    {
        const float *angles = rope_angles + size_t(row) * rotated_width;
        for (int half = rotated_width / 2, i = threadIdx.x % WARP; i < half; i += WARP) {
            const float low = value(i), high = value(half + i);
            to[i] = T(low * angles[i] - high * angles[half + i]);
            to[half + i] = T(high * angles[i] + low * angles[half + i]);
        }
    }
};

/* A block for each row. Its warps share the query heads, and the first takes the key too. */
template <typename T>
__global__ void __launch_bounds__(PREPARE_THREADS) prepare(Indexer<T> indexer, Batch batch)
{
    const int row = blockIdx.x, lane = threadIdx.x % WARP, width = indexer.width;
    wait_for_previous();
    if (row >= batch.counts->rows)
        return;
    for (int head = threadIdx.x / WARP; head < indexer.heads; head += PREPARE_THREADS / WARP) {
        T *query = indexer.query(row, head);
        indexer.rotate(query, row, [&](int i) { return float(query[i]); });
    }
    if (threadIdx.x >= WARP)
        return;
    const T *key = indexer.keys + size_t(row) * width;
    float sum = 0, squares = 0;
    for (int i = lane; i < width; i += WARP)
        sum += float(key[i]);
    const float mean = warp_sum(sum) / width;
    for (int i = lane; i < width; i += WARP)
        squares += (float(key[i]) - mean) * (float(key[i]) - mean);
    const float scale = rsqrtf(warp_sum(squares) / width + indexer.norm_epsilon);
    auto normed = [&](int i) { return (float(key[i]) - mean) * scale * indexer.key_norm[i] + indexer.key_bias[i]; };
    T *to = indexer.cached(batch.row_kv_index[row]);
    indexer.rotate(to, row, normed);
    for (int i = indexer.rotated_width + lane; i < width; i += WARP)
        to[i] = T(normed(i));
}

/* A thread for each token. */
template <typename T>
__global__ void __launch_bounds__(SCORE_THREADS) score_plainly(Indexer<T> indexer, Ranking ranking, Batch batch)
{
    wait_for_previous();
    const Row row(batch, ranking.first_row + blockIdx.x);
    if (row.length <= ranking.chosen_count)
        return;
    for (int token = blockIdx.y * SCORE_THREADS + threadIdx.x; token < row.length; token += gridDim.y * SCORE_THREADS) {
        const T *key = indexer.cached(row.kv_index(token));
        float score = 0;
        for (int head = 0; head < indexer.heads; head++) {
            float product = 0;
            for (int i = 0; i < indexer.width; i++)
                product += float(indexer.query(row.number, head)[i]) * float(key[i]);
            score += indexer.head_weights[size_t(row.number) * indexer.heads + head] * fmaxf(product, 0);
        }
        ranking.set(row.number, token, score);
    }
}

/* A row's heads, as the right operand. */
struct alignas(1024) RowQueries {
    SharedTile<TILE_HEADS, TILE_WIDTH> heads;
};

/* Scores a page at a time for consecutive rows of one sequence. Each warp has 16 tokens as its rows, which go from
 * memory straight to its registers, and the heads as its columns. */
template <typename T>
struct Scorer {
    using Keys = uint32_t[TILE_WIDTH / 16][4];
    using Weights = Vector<float, TILE_HEADS / 4>[4]; /* for each of the four lanes that share a token */

    const Indexer<T> &indexer;
    const Ranking &ranking;
    RowQueries *queries;
    Weights *weights;
    const Row &row;
    int rows;
    int length = row.length + rows - 1;

    /* The columns are put in the order in which load_octets leaves the keys'. */
    __device__ void load_queries(int number) const
    {
        for (int i = threadIdx.x; i < TILE_HEADS * TILE_WIDTH / 8; i += SCORE_THREADS) {
            const int head = i / (TILE_WIDTH / 8), piece = i % (TILE_WIDTH / 8);
            Vector<uint32_t, 4> pairs = {};
            if (head < indexer.heads)
                pairs = reinterpret_cast<const decltype(pairs) *>(indexer.query(row.number + number, head))[piece];
#pragma unroll
            for (int j = 0; j < 4; j++)
                reinterpret_cast<uint32_t *>(&queries[number].heads.piece(head, piece / 4 * 4 + j))[piece % 4] =
                    pairs.at[j];
        }
        if (const int head = threadIdx.x; head < TILE_HEADS)
            weights[number][head % 8 / 2].at[head / 8 * 2 + head % 2] =
                head < indexer.heads ? indexer.head_weights[size_t(row.number + number) * indexer.heads + head] : 0;
    }

    __device__ int own_token(int page, int half) const
    {
        return page * PAGE_TOKENS + threadIdx.x / WARP * WARP_ROWS + row_of_half(half);
    }

    __device__ int pool_page(int page) const
    {
        return page * PAGE_TOKENS < length ? row.pages[page] : -1;
    }

    __device__ void load_keys(Keys &keys, int pool_page) const
    {
#pragma unroll
        for (int half = 0; half < 2 && pool_page >= 0; half++)
            load_octets(keys, half, indexer.cached(size_t(pool_page) * PAGE_TOKENS + own_token(0, half)));
    }

    __device__ static void multiply(Fragments<TILE_HEADS> &products, const Keys &keys, RowQueries &right)
    {
#if COMPILING_FOR_HOPPER
        wgmma_begin();
#pragma unroll
        for (int step = 0; step < TILE_WIDTH / 16; step++)
            wgmma<T>(flat(products), keys[step], wgmma_operand(right.heads.bands[step / 4]) + step % 4 * 2, step > 0);
        wgmma_commit();
        wgmma_wait<0>();
        wgmma_pin(flat(products));
#else
        memset(products, 0, sizeof products);
#pragma unroll
        for (int step = 0; step < TILE_WIDTH / 16; step += 2)
#pragma unroll
            for (int i = 0; i < TILE_HEADS / 8; i++) {
                uint32_t columns[4];
                load_matrices(columns, right.heads.piece(i * 8 + threadIdx.x % 8, 2 * step + threadIdx.x % WARP / 8));
                mma_16x8x16<T>(products[i], keys[step], columns[0], columns[1]);
                mma_16x8x16<T>(products[i], keys[step + 1], columns[2], columns[3]);
            }
#endif
    }

    __device__ void score(const Keys &keys, int page, int number) const
    {
        Fragments<TILE_HEADS> products;
        multiply(products, keys, queries[number]);
        const auto own_weights = weights[number][threadIdx.x % 4];
        float sums[4] = {};
#pragma unroll
        for (int i = 0; i < TILE_HEADS / 2; i++)
            sums[i % 4] += own_weights.at[i / 4 * 2 + i % 2] * fmaxf(products[i / 4][i % 4], 0);
        const float scores[] = {warp_sum<4>(sums[0] + sums[1]), warp_sum<4>(sums[2] + sums[3])};
        const int half = threadIdx.x % 4, token = own_token(page, half);
        if (half < 2 && token < row.length + number)
            ranking.set(row.number + number, token, half ? scores[1] : scores[0]);
    }

    __device__ void run() const
    {
        if (length <= ranking.chosen_count || int(blockIdx.y) * PAGE_TOKENS >= length)
            return;
        Keys keys, next_keys;
        load_keys(next_keys, pool_page(blockIdx.y));
        int next_page = pool_page(blockIdx.y + gridDim.y);
        __syncthreads();
        for (int number = 0; number < rows; number++)
            load_queries(number);
#if COMPILING_FOR_HOPPER
        fence_async_proxy();
#endif
        __syncthreads();
        for (int page = blockIdx.y; page * PAGE_TOKENS < length; page += gridDim.y) {
            memcpy(keys, next_keys, sizeof keys);
            load_keys(next_keys, next_page);
            next_page = pool_page(page + 2 * gridDim.y);
#pragma unroll 1
            for (int number = 0; number < rows; number++)
                score(keys, page, number);
        }
    }
};

template <typename T>
__global__ void __launch_bounds__(SCORE_THREADS, SCORE_BLOCKS_PER_SM)
    score_tiles(Indexer<T> indexer, Ranking ranking, Batch batch)
{
    extern __shared__ __align__(1024) char memory[];
    auto *queries = reinterpret_cast<RowQueries *>(memory);
    auto *weights = reinterpret_cast<typename Scorer<T>::Weights *>(queries + ranking.block_rows);
    wait_for_previous();
    const int first = ranking.first_row + blockIdx.x * ranking.block_rows, end = first + ranking.block_rows;
    for (int number = first; number < end;) {
        const Row row(batch, number);
        number = min(row.end, end);
        Scorer<T>{indexer, ranking, queries, weights, row, number - row.number}.run();
    }
}

size_t row_tokens(const Context &context)
{
    return size_t(context.limits.pages_per_slot) * PAGE_TOKENS;
}

template <typename T>
bool run(const Context &context, const IndexTokensOp &op, const Launch &step, void *scratch, Error *error)
{
    const Indexer<T> indexer(op);
    auto *score = score_plainly<T>;
    int block_rows = 1;
    size_t shared_bytes = 0;
    if constexpr (!std::is_same_v<T, float>) {
        if (indexer.heads <= TILE_HEADS && indexer.width == TILE_WIDTH) {
            score = score_tiles<T>;
            block_rows = step.shape.has_long ? BLOCK_ROWS_MAX : 1;
            shared_bytes = block_rows * (sizeof(RowQueries) + sizeof(typename Scorer<T>::Weights));
        }
    }
    if (!launch(context, prepare<T>, {dim3(step.shape.rows), PREPARE_THREADS}, error, indexer, *step.batch))
        return false;
    for (int first = 0; first < step.shape.rows; first += BATCH_ROWS) {
        const Ranking ranking = {static_cast<uint32_t *>(scratch), row_tokens(context), first, op.out->columns,
                                 block_rows};
        const int rows = std::min(step.shape.rows - first, BATCH_ROWS);
        const int groups = DIVIDE_UP(rows, block_rows);
        const int page_blocks =
            std::clamp(SCORE_BLOCKS_PER_SM * context.sm_count / groups, 1, context.limits.pages_per_slot);
        if (!launch(context, score, {dim3(groups, page_blocks), SCORE_THREADS, shared_bytes}, error, indexer, ranking,
                    *step.batch) ||
            !run_choose(context, ranking, rows, *step.batch, data_of<int>(op.out), error))
            return false;
    }
    return true;
}

} // namespace

size_t index_scratch_bytes(const Context &context)
{
    return std::min(context.limits.rows, BATCH_ROWS) * row_tokens(context) * sizeof(uint32_t);
}

bool run_index_tokens(const Context &context, const IndexTokensOp &op, const Launch &step, void *scratch, Error *error)
{
    return with_type(op.pool->dtype, [&](auto zero) { return run<decltype(zero)>(context, op, step, scratch, error); });
}
