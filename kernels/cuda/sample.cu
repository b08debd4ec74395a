/* Drawing and scoring tokens, by the rules of kernels/sampling.h, without sorting.
 *
 * A plain draw is one kernel, which spreads each row over many blocks. Penalties, truncation and scores each add a
 * kernel with a block for each row, and only in a pass where some row asks for them. Where the output layer has
 * found each row's best token itself, there is only that to commit. */
#include "kernels/cuda/sample.cuh"

#include "kernels/guess_path.h"

constexpr int SLICE_THREADS = 256;
constexpr int SLICE_VALUES = 16; /* for each thread */
constexpr int SLICE_COLUMNS = SLICE_THREADS * SLICE_VALUES;
constexpr int ROW_THREADS = 1024;

/* Of some of a row's tokens. */
struct Summary {
    Ranked best;
    float highest;
    float mass; /* the sum of exp(logit - highest) */
};

struct SampleArguments {
    LogitPass pass;
    Batch batch;
    float *logits;
    size_t row_stride;
    int vocabulary_size;
    int slice_count;
    Ranked *best;          /* [logit_rows]; zero between passes */
    Summary *slices;       /* [logit_rows][slice_count] */
    Summary *rows;         /* [logit_rows] */
    unsigned *slices_done; /* [logit_rows]; zero between passes */
};

/* One row's logits, as they are after the temperature. */
struct Row {
    LogitRow request;
    float *logits;
    float temperature;
    uint64_t stream;

    __device__ Row(const SampleArguments &a, int index)
        : request(a.pass.rows[index]), logits(a.logits + index * a.row_stride),
          temperature(request.temperature > 0 ? request.temperature : 1),
          stream(is_random() ? sampling_stream(request.seed, a.batch.row_position[request.row]) : 0)
    {
    }

    __device__ bool is_random() const
    {
        return request.token == TOKEN_DRAW && request.temperature > 0;
    }

    __device__ bool is_truncated() const
    {
        return is_random() && (request.top_k > 0 || request.top_p < 1 || request.min_p > 0);
    }

    __device__ float scaled(float stored) const
    {
        return isnan(stored) ? -INFINITY : fminf(stored / temperature, FLT_MAX);
    }

    __device__ float logit(int token) const
    {
        return scaled(logits[token]);
    }

    __device__ Ranked contender(float logit, int token) const
    {
        return logit == -INFINITY ? 0 : rank(is_random() ? logit + sampling_noise(stream, token) : logit, token);
    }
};

static __device__ Summary warp_merge(Summary own)
{
    float highest = warp_max(own.highest);
    return {warp_best(own.best), highest, warp_sum(own.mass * __expf(own.highest - highest))};
}

/* -FLT_MAX rather than -infinity, so that merging two of these subtracts no infinities. */
static __device__ Summary empty_summary()
{
    return {0, -FLT_MAX, 0};
}

/* Every thread gets the result. */
static __device__ Summary block_merge(Summary own)
{
    __shared__ Summary warps[WARP];
    int lane = threadIdx.x % WARP;
    own = warp_merge(own);
    __syncthreads();
    if (lane == 0)
        warps[threadIdx.x / WARP] = own;
    __syncthreads();
    return warp_merge(lane < blockDim.x / WARP ? warps[lane] : empty_summary());
}

static __device__ void commit(const SampleArguments &a, int index, const LogitRow &request, Ranked best)
{
    if (request.token != TOKEN_DRAW) {
        a.pass.results[index] = {request.token, 0};
        return;
    }
    a.pass.results[index] = {best ? token_of(best) : TOKEN_FAILED, 0};
    if (request.echo)
        *request.echo = a.pass.results[index];
    a.batch.slot_token[request.slot] = best ? token_of(best) : 0;
}

template <bool HAS_TREES>
static __device__ void penalize(const SampleArguments &a, const Row &row, uint32_t *seen)
{
    const LogitRow &request = row.request;
    const BatchLimits &limits = a.batch.limits;
    const int32_t *pages = a.batch.page_table + size_t(request.slot) * limits.pages_per_slot;
    auto token_at = [&](int position) {
        if constexpr (HAS_TREES)
            position = path_stored_position(a.batch.row_path[request.row], a.batch.row_position[request.row], position);
        return a.batch
            .kv_tokens[pages[position / limits.page_tokens] * limits.page_tokens + position % limits.page_tokens];
    };
    const int first = request.prompt_tokens + threadIdx.x, last = a.batch.row_position[request.row];

    for (int word = threadIdx.x; word < DIVIDE_UP(a.vocabulary_size, 32); word += ROW_THREADS)
        seen[word] = 0;
    __syncthreads();
    for (int position = first; position <= last; position += ROW_THREADS) {
        int token = token_at(position);
        if (atomicOr(&seen[token / 32], 1u << token % 32) >> token % 32 & 1)
            continue;
        float logit = row.logits[token];
        logit = logit > 0 ? logit / request.repetition_penalty : logit * request.repetition_penalty;
        row.logits[token] = logit - request.presence_penalty;
    }
    __syncthreads();
    /* Equal addends, so their order cannot change the result. */
    if (request.frequency_penalty != 0)
        for (int position = first; position <= last; position += ROW_THREADS)
            atomicAdd(&row.logits[token_at(position)], -request.frequency_penalty);
    __syncthreads();
}

template <bool HAS_TREES>
static __global__ void __launch_bounds__(ROW_THREADS) adjust_kernel(SampleArguments a)
{
    extern __shared__ uint32_t seen[];
    let_next_start();
    wait_for_previous();
    const Row row(a, blockIdx.x);
    const LogitRow &request = row.request;

    if (request.frequency_penalty != 0 || request.presence_penalty != 0 || request.repetition_penalty != 1)
        penalize<HAS_TREES>(a, row, seen);
    for (int i = threadIdx.x; i < request.bias_count; i += ROW_THREADS) {
        TokenValue bias = a.pass.biases[request.first_bias + i];
        atomicAdd(&row.logits[bias.token], bias.value);
    }
    if (request.mask < 0)
        return;
    __syncthreads();
    const uint32_t *mask = a.pass.masks + size_t(request.mask) * DIVIDE_UP(a.vocabulary_size, 32);
#pragma unroll 8
    for (int token = threadIdx.x; token < a.vocabulary_size; token += ROW_THREADS)
        if (!(__ldg(&mask[token / 32]) >> token % 32 & 1))
            row.logits[token] = -INFINITY;
}

static __global__ void __launch_bounds__(SLICE_THREADS) commit_best_kernel(SampleArguments a)
{
    let_next_start();
    wait_for_previous();
    if (const int index = blockIdx.x * SLICE_THREADS + threadIdx.x; index < a.pass.row_count) {
        commit(a, index, a.pass.rows[index], a.best[index]);
        a.best[index] = 0;
    }
}

/* Draws from the whole row. The last block of a row to finish merges the slices. */
static __global__ void __launch_bounds__(SLICE_THREADS) draw_kernel(SampleArguments a)
{
    let_next_start();
    wait_for_previous();
    const int index = blockIdx.y, first_token = blockIdx.x * SLICE_COLUMNS + threadIdx.x;

    float logits[SLICE_VALUES];
#pragma unroll
    for (int i = 0; i < SLICE_VALUES; i++) {
        int token = first_token + i * SLICE_THREADS;
        logits[i] = token < a.vocabulary_size ? a.logits[index * a.row_stride + token] : -INFINITY;
    }
    const Row row(a, index);
    Summary own = empty_summary();
#pragma unroll
    for (int i = 0; i < SLICE_VALUES; i++) {
        logits[i] = row.scaled(logits[i]);
        own.highest = fmaxf(own.highest, logits[i]);
        own.best = max(own.best, row.contender(logits[i], first_token + i * SLICE_THREADS));
    }
#pragma unroll
    for (int i = 0; i < SLICE_VALUES; i++)
        own.mass += __expf(logits[i] - own.highest);
    own = block_merge(own);

    Summary *slices = a.slices + size_t(index) * a.slice_count;
    bool is_last = false;
    if (threadIdx.x == 0) {
        slices[blockIdx.x] = own;
        __threadfence();
        is_last = atomicInc(&a.slices_done[index], a.slice_count - 1) == a.slice_count - 1;
        __threadfence();
    }
    if (!__syncthreads_or(is_last))
        return;
    own = block_merge(threadIdx.x < a.slice_count ? slices[threadIdx.x] : empty_summary());
    if (threadIdx.x == 0) {
        a.rows[index] = own;
        commit(a, index, row.request, own.best);
    }
}

/* The best of all tokens is also the best of the kept ones, if it is kept. If it is not, every kept token is likelier
 * than it, so the best of those is tried next. Each round halves the mass in play, on average. */
static __global__ void __launch_bounds__(ROW_THREADS) truncate_kernel(SampleArguments a)
{
    __shared__ int likelier_count;
    let_next_start();
    wait_for_previous();
    const Row row(a, blockIdx.x);
    const Summary whole = a.rows[blockIdx.x];
    if (!row.is_truncated() || !whole.best)
        return;

    const LogitRow &request = row.request;
    const float lowest_kept = whole.highest + logf(request.min_p);
    Ranked candidate = whole.best;
    for (float logit; (logit = row.logit(token_of(candidate))) < whole.highest;) {
        if (threadIdx.x == 0)
            likelier_count = 0;
        __syncthreads();
        Summary likelier = {0, whole.highest, 0};
        int count = 0;
#pragma unroll 8
        for (int token = threadIdx.x; token < a.vocabulary_size; token += ROW_THREADS) {
            float other = row.logit(token);
            if (other <= logit)
                continue;
            count++;
            likelier.mass += __expf(other - whole.highest);
            if (other >= lowest_kept)
                likelier.best = max(likelier.best, row.contender(other, token));
        }
        atomicAdd(&likelier_count, count);
        likelier = block_merge(likelier);
        bool is_kept = logit >= lowest_kept && (request.top_k == 0 || likelier_count < request.top_k) &&
                       (request.top_p >= 1 || likelier.mass < request.top_p * whole.mass);
        if (__syncthreads_and(is_kept))
            break;
        candidate = likelier.best;
    }
    if (threadIdx.x == 0)
        commit(a, blockIdx.x, request, candidate);
}

/* The best token below `ceiling` among first, first + stride, ... */
static __device__ Ranked best_below(const SampleArguments &a, const Row &row, int first, int stride, Ranked ceiling)
{
    Ranked best = 0;
#pragma unroll 8
    for (int token = first; token < a.vocabulary_size; token += stride) {
        Ranked ranked = rank(row.logit(token), token);
        best = ranked < ceiling ? max(best, ranked) : best;
    }
    return best;
}

/* For the likeliest tokens, each thread finds the best of its own column. One warp then takes the best of those again
 * and again, and each time looks through only the column that it took from. */
static __global__ void __launch_bounds__(ROW_THREADS) score_kernel(SampleArguments a)
{
    __shared__ Ranked column_best[ROW_THREADS];
    let_next_start();
    wait_for_previous();
    const Row row(a, blockIdx.x);
    const LogitRow &request = row.request;
    if (!request.scored)
        return;

    const Summary whole = a.rows[blockIdx.x];
    auto score = [&](int token) {
        return TokenValue{token, whole.mass > 0 ? row.logit(token) - whole.highest - logf(whole.mass) : -INFINITY};
    };
    TokenValue *scores = a.pass.scores + request.first_score;
    LogitResult &result = a.pass.results[blockIdx.x];
    if (threadIdx.x == 0)
        result.logprob = result.token == TOKEN_FAILED ? -INFINITY : score(result.token).value;
    for (int i = threadIdx.x; i < request.chosen_count; i += ROW_THREADS)
        scores[request.top_count + i] = score(a.pass.chosen_tokens[request.first_chosen + i]);
    if (request.top_count == 0)
        return;

    column_best[threadIdx.x] = best_below(a, row, threadIdx.x, ROW_THREADS, ~Ranked(0));
    __syncthreads();
    for (int place = 0; place < request.top_count && threadIdx.x < WARP; place++) {
        Ranked best = 0;
        for (int column = threadIdx.x; column < ROW_THREADS; column += WARP)
            best = max(best, column_best[column]);
        best = warp_best(best);
        int column = token_of(best) % ROW_THREADS;
        Ranked next = warp_best(best_below(a, row, column + threadIdx.x * ROW_THREADS, WARP * ROW_THREADS, best));
        if (threadIdx.x == 0) {
            scores[place] = score(token_of(best));
            column_best[column] = next;
        }
        __syncwarp();
    }
}

static int count_slices(const SampleOp &op)
{
    return DIVIDE_UP(op.vocabulary_size, SLICE_COLUMNS);
}

size_t sample_workspace_bytes(const Context &context, const SampleOp &op)
{
    return context.limits.logit_rows * (sizeof(Ranked) + (count_slices(op) + 1) * sizeof(Summary) + sizeof(unsigned));
}

Ranked *sample_best_tokens(void *workspace)
{
    return static_cast<Ranked *>(workspace);
}

static SampleArguments describe(const Context &context, const SampleOp &op, const Launch &step, void *workspace)
{
    const int slice_count = count_slices(op);
    CHECK(slice_count <= SLICE_THREADS);
    Ranked *best = sample_best_tokens(workspace);
    auto *slices = reinterpret_cast<Summary *>(best + context.limits.logit_rows);
    Summary *rows = slices + size_t(context.limits.logit_rows) * slice_count;
    auto *slices_done = reinterpret_cast<unsigned *>(rows + context.limits.logit_rows);
    return {*step.logits,
            *step.batch,
            data_of<float>(op.logits),
            size_t(op.logits->columns),
            op.vocabulary_size,
            slice_count,
            best,
            slices,
            rows,
            slices_done};
}

bool commit_best_tokens(const Context &context, const SampleOp &op, const Launch &step, void *workspace, Error *error)
{
    return launch(context, commit_best_kernel, {dim3(DIVIDE_UP(step.logits->row_count, SLICE_THREADS)), SLICE_THREADS},
                  error, describe(context, op, step, workspace));
}

bool run_sample(const Context &context, const SampleOp &op, const Launch &step, void *workspace, Error *error)
{
    const LogitPass &pass = *step.logits;
    const SampleArguments arguments = describe(context, op, step, workspace);
    const Grid by_row = {dim3(pass.row_count), ROW_THREADS};
    const Grid with_seen = {by_row.blocks, by_row.threads, DIVIDE_UP(op.vocabulary_size, 32) * sizeof(uint32_t)};
    const auto adjust = step.batch->row_path ? adjust_kernel<true> : adjust_kernel<false>;
    return (!pass.adjusts || launch(context, adjust, with_seen, error, arguments)) &&
           launch(context, draw_kernel, {dim3(arguments.slice_count, pass.row_count), SLICE_THREADS}, error,
                  arguments) &&
           (!pass.truncates || launch(context, truncate_kernel, by_row, error, arguments)) &&
           (!pass.scores_rows || launch(context, score_kernel, by_row, error, arguments));
}
