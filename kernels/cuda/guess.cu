/* OP_GUESS and OP_COPY_ROWS. The stages that may write Batch arrays do not let the next kernel start early. */
#include "kernels/cuda/guess.cuh"

#include "kernels/cuda/instructions.cuh"
#include "kernels/guess_stages.h"

namespace
{

constexpr int BOOK_THREADS = 32;
constexpr int COPY_THREADS = 256;
constexpr int SCAN_THREADS = 1024;

using Rank = unsigned long long;

__global__ void keep_books(const GuessWork work)
{
    wait_for_previous();
    const int item = blockIdx.x * BOOK_THREADS + threadIdx.x;
    if (item < work.item_count)
        guess_keep_books(&work, item);
}

/* Every thread gets the result. */
__device__ Rank block_best(Rank own)
{
    __shared__ Rank best;
    __syncthreads();
    if (threadIdx.x == 0)
        best = 0;
    __syncthreads();
    for (int distance = WARP / 2; distance > 0; distance /= 2)
        own = max(own, __shfl_xor_sync(ALL_LANES, own, distance));
    if (threadIdx.x % WARP == 0)
        atomicMax(&best, own);
    __syncthreads();
    return best;
}

/* A block for each guesser. */
__global__ void __launch_bounds__(SCAN_THREADS) look_up(const GuessWork work)
{
    wait_for_previous();
    const int slot = work.table.guessers[blockIdx.x].slot;
    Rank best = 0;
    for (int end = threadIdx.x; end < work.target.slot_length[slot]; end += SCAN_THREADS)
        best = max(best, Rank(guess_match_rank(&work, slot, end)));
    best = block_best(best);
    if (threadIdx.x == 0)
        guess_copy_match(&work, blockIdx.x, best);
}

/* Ascends with the value, and then descends with the column. It is never 0. */
__device__ Rank rank_of(float value, int column)
{
    const uint32_t bits = __float_as_uint(value);
    return Rank(bits >> 31 ? ~bits : bits | 1u << 31) << 32 | ~uint32_t(column);
}

__device__ float value_of(Rank rank)
{
    const uint32_t bits = rank >> 32;
    return __uint_as_float(bits >> 31 ? bits ^ 1u << 31 : ~bits);
}

/* A block for each row. Each thread offers the best of its own columns, and finds its next best once that is taken. */
__global__ void __launch_bounds__(SCAN_THREADS) choose(const GuessWork work, float *all_logits, size_t stride, int size)
{
    let_next_start();
    wait_for_previous();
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
    Rank own = ~Rank(0), taken = own;
    float log_total = 0;
    for (int i = 0; i < count; i++) {
        if (own == taken) {
            own = 0;
            for_own_columns([&](int column, float value) {
                if (const Rank rank = rank_of(value, column); rank < taken)
                    own = max(own, rank);
            });
        }
        taken = block_best(own);
        const int column = taken ? int(~uint32_t(taken)) : 0;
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

/* A thread for each word of an entry, and a row of blocks for each guesser. */
__global__ void move_kv(const GuessWork work, uint32_t *pool, size_t page_words, int entry_words)
{
    let_next_start();
    wait_for_previous();
    const int word = blockIdx.x * COPY_THREADS + threadIdx.x;
    if (word < page_words / work.target.limits.page_tokens)
        guess_move_word(&work, blockIdx.y, pool, page_words, entry_words, word);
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

} // namespace

bool run_guess(const Context &context, const GuessOp &op, const Launch &step, Error *error)
{
    const int items = step.shape.rows;
    const GuessWork work = guess_work(&op, step.batch, items, step.logits);
    if (op.stage == GUESS_LOOK_UP)
        return launch(context, look_up, {dim3(items), SCAN_THREADS}, error, work);
    if (op.stage == GUESS_CHOOSE)
        return launch(context, choose, {dim3(items), SCAN_THREADS}, error, work, data_of<float>(op.tensor),
                      size_t(op.tensor->columns), op.columns);
    if (op.stage != GUESS_MOVE_KV)
        return launch(context, keep_books, {dim3(DIVIDE_UP(items, BOOK_THREADS)), BOOK_THREADS}, error, work);

    const size_t page_words = tensor_row_bytes(op.tensor) / sizeof(uint32_t);
    const int entry_words = int(op.columns * dtype_bytes(op.tensor->dtype) / sizeof(uint32_t));
    const int words = int(page_words / context.limits.page_tokens);
    return launch(context, move_kv, {dim3(DIVIDE_UP(words, COPY_THREADS), items), COPY_THREADS}, error, work,
                  data_of<uint32_t>(op.tensor), page_words, entry_words);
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
