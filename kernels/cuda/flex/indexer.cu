/* OP_INDEX_TOKENS: cache the keys, score every token for a batch of rows, and pick each row's best. A row with no more
 * tokens than it may choose is not scored. */
#include <algorithm>

#include "kernels/cuda/attention/layer.cuh"
#include "kernels/cuda/flex/flex.cuh"
#include "kernels/cuda/flex/products.cuh"

namespace
{

constexpr int BATCH_ROWS = 256; /* whose scores are held at once */
constexpr int SCORE_THREADS = PAGE_TOKENS / WARP_ROWS * WARP;
constexpr int SCORE_BLOCKS_PER_SM = 6;
constexpr int TILE_HEADS = 64, TILE_WIDTH = 128; /* DeepSeek's, for which tensor cores score */
constexpr int CHOOSE_THREADS = 1024;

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

/* A batch of rows, and their tokens' ranks: scores as integers, in the floats' order. */
struct Ranking {
    uint32_t *ranks;
    size_t row_tokens;
    int first_row;
    int chosen_count;

    __device__ uint32_t *own_ranks() const
    {
        return ranks + blockIdx.x * row_tokens;
    }

    __device__ void set(int token, float score) const
    {
        const uint32_t bits = __float_as_uint(score);
        own_ranks()[token] = bits >> 31 ? ~bits : bits | 1U << 31;
    }
};

/* The block's row of a batch. A row that is padding has no tokens. */
struct Row {
    int number;
    int length = 0;
    const int *pages = nullptr;

    __device__ Row(const Batch &batch, const Ranking &ranking) : number(ranking.first_row + blockIdx.x)
    {
        if (number >= batch.counts->rows)
            return;
        const Sequence &sequence = find_last(batch.sequences, batch.counts->sequences, &Sequence::first_row, number);
        length = batch.row_position[number] + 1;
        pages = batch.page_table + size_t(sequence.slot) * batch.limits.pages_per_slot;
    }

    __device__ int kv_index(int token) const
    {
        return pages[token / PAGE_TOKENS] * PAGE_TOKENS + token % PAGE_TOKENS;
    }
};

/* A block for each row. Its warps share the query heads, and the first takes the key too. */
template <typename T>
__global__ void __launch_bounds__(SCORE_THREADS) prepare(Indexer<T> indexer, Batch batch)
{
    const int row = blockIdx.x, lane = threadIdx.x % WARP, width = indexer.width;
    wait_for_previous();
    if (row >= batch.counts->rows)
        return;
    for (int head = threadIdx.x / WARP; head < indexer.heads; head += SCORE_THREADS / WARP) {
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
    const Row row(batch, ranking);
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
        ranking.set(token, score);
    }
}

/* A page at a time. Each warp has 16 tokens as its rows, and the heads as its columns. */
template <typename T>
__global__ void __launch_bounds__(SCORE_THREADS) score_tiles(Indexer<T> indexer, Ranking ranking, Batch batch)
{
    __shared__ __align__(128) SharedTile<TILE_HEADS, TILE_WIDTH> queries;
    __shared__ __align__(128) SharedTile<PAGE_TOKENS, TILE_WIDTH> keys;
    wait_for_previous();
    const Row row(batch, ranking);
    if (row.length <= ranking.chosen_count || int(blockIdx.y) * PAGE_TOKENS >= row.length)
        return;
    const uint64_t policy = read_again_policy();
    queries.template request<SCORE_THREADS>(
        [&](int head) { return indexer.query(row.number, min(head, indexer.heads - 1)); }, indexer.heads, policy);
    float weights[TILE_HEADS / 4];
#pragma unroll
    for (int i = 0; i < TILE_HEADS / 4; i++) {
        const int head = column_of_value(i);
        weights[i] = head < indexer.heads ? indexer.head_weights[size_t(row.number) * indexer.heads + head] : 0;
    }

    const int warp_token = threadIdx.x / WARP * WARP_ROWS;
    for (int first = blockIdx.y * PAGE_TOKENS; first < row.length; first += gridDim.y * PAGE_TOKENS) {
        const T *page = indexer.cached(row.kv_index(first));
        keys.template request<SCORE_THREADS>([&](int token) { return page + token * TILE_WIDTH; }, row.length - first,
                                             policy);
        commit_requests();
        wait_for_requests<0>();
        __syncthreads();
        Fragments<TILE_HEADS> products = {};
        add_dots<T>(products, keys, warp_token, queries);
#pragma unroll
        for (int half = 0; half < 2; half++) {
            float score = 0;
#pragma unroll
            for (int i = 0; i < TILE_HEADS / 4; i++)
                score += weights[i] * fmaxf(products[i / 2][half * 2 + i % 2], 0);
            score = warp_sum<4>(score);
            if (const int token = first + warp_token + row_of_half(half); token < row.length && threadIdx.x % 4 == 0)
                ranking.set(token, score);
        }
        __syncthreads();
    }
}

/* The lowest rank among the best, and how many tokens of that rank are among them. */
struct Cut {
    uint32_t rank;
    int ties;
};

/* The whole block finds it, a byte at a time from the top. */
__device__ Cut find_cut(const uint32_t *ranks, int count, int wanted)
{
    constexpr int BYTE_VALUES = 256;
    __shared__ int counts[BYTE_VALUES];
    __shared__ Cut found;
    Cut cut = {0, wanted};
    for (int shift = 24; shift >= 0; shift -= 8) {
        if (threadIdx.x < BYTE_VALUES)
            counts[threadIdx.x] = 0;
        __syncthreads();
        for (int i = threadIdx.x; i < count; i += CHOOSE_THREADS)
            if (const uint32_t byte = (ranks[i] ^ cut.rank) >> shift; byte < BYTE_VALUES)
                atomicAdd(&counts[byte], 1);
        __syncthreads();
        if (threadIdx.x < BYTE_VALUES) {
            int above = 0;
            for (int byte = threadIdx.x + 1; byte < BYTE_VALUES; byte++)
                above += counts[byte];
            if (above < cut.ties && above + counts[threadIdx.x] >= cut.ties)
                found = {cut.rank | threadIdx.x << shift, cut.ties - above};
        }
        __syncthreads();
        cut = found;
    }
    return cut;
}

/* Each warp takes a run of the tokens, counts what it will keep, and then writes it after the earlier warps'. */
__global__ void __launch_bounds__(CHOOSE_THREADS) choose(int *out, Ranking ranking, Batch batch)
{
    constexpr int WARPS = CHOOSE_THREADS / WARP;
    __shared__ int warp_above[WARPS], warp_ties[WARPS];
    wait_for_previous();
    const Row row(batch, ranking);
    int *chosen = out + size_t(row.number) * ranking.chosen_count;
    if (row.length <= ranking.chosen_count) {
        for (int token = threadIdx.x; token < row.length; token += CHOOSE_THREADS)
            chosen[token] = row.kv_index(token);
        return;
    }
    const uint32_t *ranks = ranking.own_ranks();
    const Cut cut = find_cut(ranks, row.length, ranking.chosen_count);
    const int warp = threadIdx.x / WARP, lane = threadIdx.x % WARP, run = ROUND_UP(DIVIDE_UP(row.length, WARPS), WARP);
    int above = 0, ties = 0;
    auto go_through_run = [&](bool writes) {
        for (int token = warp * run + lane; token < (warp + 1) * run; token += WARP) {
            const bool is_above = token < row.length && ranks[token] > cut.rank;
            const bool is_tie = token < row.length && ranks[token] == cut.rank;
            const unsigned aboves = __ballot_sync(ALL_LANES, is_above), tied = __ballot_sync(ALL_LANES, is_tie);
            const unsigned earlier_lanes = (1U << lane) - 1;
            const int earlier_ties = ties + __popc(tied & earlier_lanes);
            if (writes && (is_above || (is_tie && earlier_ties < cut.ties)))
                chosen[above + __popc(aboves & earlier_lanes) + min(earlier_ties, cut.ties)] = row.kv_index(token);
            above += __popc(aboves);
            ties += __popc(tied);
        }
    };
    go_through_run(false);
    if (lane == 0) {
        warp_above[warp] = above;
        warp_ties[warp] = ties;
    }
    __syncthreads();
    above = ties = 0;
    for (int earlier = 0; earlier < warp; earlier++) {
        above += warp_above[earlier];
        ties += warp_ties[earlier];
    }
    go_through_run(true);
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
    if constexpr (!std::is_same_v<T, float>)
        if (indexer.heads <= TILE_HEADS && indexer.width == TILE_WIDTH)
            score = score_tiles<T>;
    if (!launch(context, prepare<T>, {dim3(step.shape.rows), SCORE_THREADS}, error, indexer, *step.batch))
        return false;
    for (int first = 0; first < step.shape.rows; first += BATCH_ROWS) {
        const Ranking ranking = {static_cast<uint32_t *>(scratch), row_tokens(context), first, op.out->columns};
        const int rows = std::min(step.shape.rows - first, BATCH_ROWS);
        const int row_blocks =
            std::min(DIVIDE_UP(SCORE_BLOCKS_PER_SM * context.sm_count, rows), context.limits.pages_per_slot);
        if (!launch(context, score, {dim3(rows, row_blocks), SCORE_THREADS}, error, indexer, ranking, *step.batch) ||
            !launch(context, choose, {dim3(rows), CHOOSE_THREADS}, error, data_of<int>(op.out), ranking, *step.batch))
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
