/* OP_GUESS and OP_COPY_ROWS. The stages that may write Batch arrays do not let the next kernel start early. */
#include "kernels/cuda/guess.cuh"

#include "kernels/cuda/ranked.cuh"
#include "kernels/guess_stages.h"

namespace
{

constexpr int BOOK_THREADS = WARP; /* one crew */
constexpr int COPY_THREADS = 256;
constexpr int SCAN_THREADS = 1024;
constexpr int LAUNCH_POOLS = 64;

__global__ void keep_books(const GuessWork work)
{
    wait_for_previous();
    const int item = work.stage == GUESS_GROW ? blockIdx.x : blockIdx.x * BOOK_THREADS + threadIdx.x;
    if (item < work.item_count && !guess_skips(&work, item))
        guess_keep_books(&work, item);
}

/* Every thread gets the result. */
__device__ Ranked block_best(Ranked own)
{
    __shared__ Ranked warps[SCAN_THREADS / WARP];
    own = warp_best(own);
    __syncthreads();
    if (threadIdx.x % WARP == 0)
        warps[threadIdx.x / WARP] = own;
    __syncthreads();
    return warp_best(warps[threadIdx.x % WARP]);
}

/* A block for each guesser. */
__global__ void __launch_bounds__(SCAN_THREADS) look_up(const GuessWork work)
{
    wait_for_previous();
    if (guess_skips(&work, blockIdx.x))
        return;
    const int slot = work.guessers[blockIdx.x].slot;
    Ranked best = 0;
    for (int end = threadIdx.x; end < work.target.slot_length[slot]; end += SCAN_THREADS)
        best = max(best, Ranked(guess_match_rank(&work, slot, end)));
    best = block_best(best);
    if (threadIdx.x == 0)
        guess_copy_match(&work, blockIdx.x, best);
}

/* A block for each row. Each thread offers the best of its own columns, and keeps its next best at hand. It
 * looks again only once both are taken. */
__global__ void __launch_bounds__(SCAN_THREADS) choose(const GuessWork work, float *all_logits, size_t stride, int size)
{
    let_next_start();
    wait_for_previous();
    if (guess_skips(&work, blockIdx.x))
        return;
    float *values = all_logits + blockIdx.x * stride;
    auto for_own_columns = [&](auto visit) {
        constexpr int AT_ONCE = 16;
        for (int first = threadIdx.x; first < size; first += AT_ONCE * SCAN_THREADS) {
            float loaded[AT_ONCE];
#pragma unroll
            for (int i = 0; i < AT_ONCE; i++)
                loaded[i] = values[min(first + i * SCAN_THREADS, size - 1)];
#pragma unroll
            for (int i = 0; i < AT_ONCE; i++)
                if (first + i * SCAN_THREADS < size)
                    visit(first + i * SCAN_THREADS, isnan(loaded[i]) ? -INFINITY : loaded[i]);
        }
    };
    if (const GuessDraw draw = guess_draw(&work, blockIdx.x); draw.is_random)
        for (int column = threadIdx.x; column < size; column += SCAN_THREADS)
            values[column] =
                values[column] / draw.temperature + sampling_noise(draw.stream, guess_token_of(&work.table, column));
    __syncthreads();

    const int count = work.table.branches;
    constexpr Ranked UNKNOWN = ~Ranked(0);
    Ranked own = UNKNOWN, next = UNKNOWN, taken = UNKNOWN;
    float log_total = 0;
    for (int i = 0; i < count; i++) {
        if (own == taken) {
            own = next;
            next = UNKNOWN;
        }
        if (own == UNKNOWN) {
            own = next = 0;
            for_own_columns([&](int column, float value) {
                if (const Ranked ranked = rank(value, column); ranked < taken) {
                    next = max(next, min(own, ranked));
                    own = max(own, ranked);
                }
            });
        }
        taken = block_best(own);
        const int column = taken ? token_of(taken) : 0;
        const float value = taken ? value_of(taken) : -INFINITY;
        if (i == 0) {
            float mass = 0;
            if (count > 1)
                for_own_columns([&](int, float other) { mass += __expf(other - value); });
            log_total = count > 1 ? value + logf(block_sum(mass)) : value;
        }
        if (threadIdx.x == 0)
            work.table.choices[blockIdx.x * count + i] = {guess_token_of(&work.table, column),
                                                          isfinite(log_total) ? value - log_total : -INFINITY};
    }
}

using Pools = Vector<uint32_t *, LAUNCH_POOLS>;

/* A thread for each word of an entry. The grid's rows are guessers, and its layers are pools. */
__global__ void move_kv(const GuessWork work, const __grid_constant__ Pools pools, size_t page_words, int entry_words)
{
    let_next_start();
    wait_for_previous();
    const int word = blockIdx.x * COPY_THREADS + threadIdx.x;
    if (word < page_words / work.target.limits.page_tokens && !guess_skips(&work, blockIdx.y))
        guess_move_word(&work, blockIdx.y, pools.at[blockIdx.z], page_words, entry_words, word);
}

template <typename From, typename To>
__global__ void copy_rows(const From *in, int width, To *out, size_t out_width, const GuessTable table, RowOrder order)
{
    let_next_start();
    wait_for_previous();
    const int from = copy_rows_from(&table, order, blockIdx.x), to = copy_rows_to(&table, order, blockIdx.x);
    const int column = blockIdx.y * COPY_THREADS + threadIdx.x;
    if (to >= 0 && column < width)
        out[to * out_width + column] = To(float(in[size_t(from) * width + column]));
}

bool move_all_kv(const Context &context, const GuessOp &op, const GuessWork &work, Error *error)
{
    const size_t page_words = tensor_row_bytes(op.pools[0]) / sizeof(uint32_t);
    const int entry_words = int(op.columns * dtype_bytes(op.pools[0]->dtype) / sizeof(uint32_t));
    const int word_blocks = DIVIDE_UP(int(page_words / context.limits.page_tokens), COPY_THREADS);
    for (int first = 0, count; first < op.pool_count; first += count) {
        Pools pools = {};
        count = MIN(op.pool_count - first, LAUNCH_POOLS);
        for (int i = 0; i < count; i++)
            pools.at[i] = data_of<uint32_t>(op.pools[first + i]);
        if (!launch(context, move_kv, {dim3(word_blocks, work.item_count, count), COPY_THREADS}, error, work, pools,
                    page_words, entry_words))
            return false;
    }
    return true;
}

} // namespace

bool run_guess(const Context &context, const GuessOp &op, const Launch &step, Error *error)
{
    const int items = step.shape.rows;
    const GuessWork work = guess_work(&op, step.batch, items);
    if (op.stage == GUESS_LOOK_UP)
        return launch(context, look_up, {dim3(items), SCAN_THREADS}, error, work);
    if (op.stage == GUESS_CHOOSE)
        return launch(context, choose, {dim3(items), SCAN_THREADS}, error, work, data_of<float>(op.tensor),
                      size_t(op.tensor->columns), op.columns);
    if (op.stage == GUESS_GROW)
        return launch(context, keep_books, {dim3(items), BOOK_THREADS}, error, work);
    if (op.stage == GUESS_MOVE_KV)
        return move_all_kv(context, op, work, error);
    return launch(context, keep_books, {dim3(DIVIDE_UP(items, BOOK_THREADS)), BOOK_THREADS}, error, work);
}

bool run_copy_rows(const Context &context, const CopyRowsOp &op, int rows, Error *error)
{
    const Grid grid = {dim3(rows, DIVIDE_UP(op.in->columns, COPY_THREADS)), COPY_THREADS};
    return with_type(op.in->dtype, [&](auto from) {
        return with_type(op.out->dtype, [&](auto to) {
            using From = decltype(from);
            using To = decltype(to);
            return launch(context, copy_rows<From, To>, grid, error, data_of<const From>(op.in), op.in->columns,
                          data_of<To>(op.out) + op.first_column, size_t(op.out->columns),
                          op.table ? *op.table : GuessTable{}, op.order);
        });
    });
}
