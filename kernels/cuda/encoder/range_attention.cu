/* OP_STORE_KV and OP_RANGE_ATTENTION, without tensor cores. A warp takes one head of one row. Each lane scores one key
 * of the next 32, and then each lane sums some columns of their values. */
#include "kernels/cuda/encoder/encoder.cuh"
#include "kernels/cuda/instructions.cuh"

constexpr int THREADS = 256;
constexpr int WARPS = THREADS / WARP;
constexpr int LANE_COLUMNS = RANGE_HEAD_WIDTH_MAX / WARP;
constexpr int PIECE = 8;

struct Heads {
    int count;
    int width;
    int in_columns;
    int page_tokens;
};

/* `head` counts the key heads, then the value heads. */
static __device__ size_t pool_offset(const Heads &heads, int page, int offset, int head)
{
    return ((size_t(page) * 2 * heads.count + head) * heads.page_tokens + offset) * heads.width;
}

template <typename T>
static __global__ void store_kv_kernel(T *kv, const T *in, IndexRows places, Heads heads)
{
    wait_for_previous();
    const int place = *places[blockIdx.x], columns = 2 * heads.count * heads.width;
    if (place == INDEX_NONE)
        return;
    in += size_t(blockIdx.x + 1) * heads.in_columns - columns;
    for (int i = threadIdx.x; i < columns; i += THREADS)
        kv[pool_offset(heads, place / heads.page_tokens, place % heads.page_tokens, i / heads.width) +
           i % heads.width] = in[i];
}

bool run_store_kv(const Context &context, const StoreKvOp &op, int rows, Error *error)
{
    CHECK(op.kv->dtype == op.in->dtype);
    const Heads heads = {op.heads, op.head_width, op.in->columns, context.limits.page_tokens};
    return with_type(op.in->dtype, [&](auto type) {
        using T = decltype(type);
        return launch(context, store_kv_kernel<T>, {dim3(rows), THREADS}, error, data_of<T>(op.kv), data_of<T>(op.in),
                      index_rows(op.places), heads);
    });
}

/* Rotates a row's queries and keys in place. */
template <typename T>
static __global__ void rotate_kernel(T *in, const float *angles, Heads heads)
{
    wait_for_previous();
    const int half = heads.width / 2;
    in += size_t(blockIdx.x) * heads.in_columns;
    angles += size_t(blockIdx.x) * heads.width;
    for (int i = threadIdx.x; i < 2 * heads.count * half; i += THREADS) {
        T *pair = in + i / half * heads.width + i % half;
        const float x = float(pair[0]), y = float(pair[half]), cosine = angles[i % half],
                    sine = angles[half + i % half];
        pair[0] = T(x * cosine - y * sine);
        pair[half] = T(y * cosine + x * sine);
    }
}

template <typename T>
struct Attending {
    Heads heads;
    float scale;
    const T *in;
    IndexRows ranges;
    const T *kv;
    IndexRows slots;
    const int32_t *page_table;
    size_t pages_per_slot;
    T *out;

    /* `head` counts the key heads, then the value heads. */
    __device__ const T *find(int row, int token, int head) const
    {
        if (!kv)
            return in + size_t(token) * heads.in_columns + (heads.count + head) * heads.width;
        const int page = page_table[*slots[row] * pages_per_slot + token / heads.page_tokens];
        return kv + pool_offset(heads, page, token % heads.page_tokens, head);
    }
};

template <typename T>
static __device__ float dot(const float *query, const T *key, int width)
{
    float sum = 0;
    for (int column = 0; column < width; column += PIECE) {
        const auto piece = load_floats<PIECE>(key + column);
        for (int i = 0; i < PIECE; i++)
            sum += query[column + i] * piece.at[i];
    }
    return sum;
}

template <typename T>
static __global__ void __launch_bounds__(THREADS) attend_kernel(Attending<T> a, int rows)
{
    __shared__ float queries[WARPS][RANGE_HEAD_WIDTH_MAX];
    wait_for_previous();
    const int warp = threadIdx.x / WARP, lane = threadIdx.x % WARP, width = a.heads.width;
    const int row = blockIdx.x * WARPS + warp, head = blockIdx.y;
    if (row >= rows)
        return;
    for (int i = lane; i < width; i += WARP)
        queries[warp][i] = float(a.in[size_t(row) * a.heads.in_columns + head * width + i]) * a.scale;
    __syncwarp();

    const int end = a.ranges[row][1];
    float sums[LANE_COLUMNS] = {}, maximum = -INFINITY, total = 0;
    for (int first = a.ranges[row][0]; first < end; first += WARP) {
        const int count = min(WARP, end - first);
        const float score = lane < count ? dot(queries[warp], a.find(row, first + lane, head), width) : -INFINITY;
        const float raised = fmaxf(maximum, warp_max(score)), keep = expf(maximum - raised);
        const float weight = expf(score - raised);
        maximum = raised;
        total = total * keep + warp_sum(weight);
#pragma unroll
        for (int c = 0; c < LANE_COLUMNS; c++)
            sums[c] *= keep;
        for (int k = 0; k < count; k++) {
            const float share = __shfl_sync(ALL_LANES, weight, k);
            const T *value = a.find(row, first + k, a.heads.count + head);
#pragma unroll
            for (int c = 0; c < LANE_COLUMNS; c++)
                if (c * WARP + lane < width)
                    sums[c] += share * float(value[c * WARP + lane]);
        }
    }
    T *out = a.out + (size_t(row) * a.heads.count + head) * width;
#pragma unroll
    for (int c = 0; c < LANE_COLUMNS; c++)
        if (c * WARP + lane < width)
            out[c * WARP + lane] = T(total == 0 ? 0 : sums[c] / total);
}

bool run_range_attention(const Context &context, const RangeAttentionOp &op, const Launch &step, Error *error)
{
    CHECK(op.head_width % PIECE == 0 && op.head_width <= RANGE_HEAD_WIDTH_MAX);
    const Heads heads = {op.heads, op.head_width, op.in->columns, context.limits.page_tokens};
    const int rows = step.shape.rows;
    return with_type(op.in->dtype, [&](auto type) {
        using T = decltype(type);
        const Attending<T> attending = {heads,
                                        op.scale,
                                        data_of<T>(op.in),
                                        index_rows(op.ranges),
                                        data_of<T>(op.kv),
                                        index_rows(op.slots),
                                        step.batch->page_table,
                                        size_t(context.limits.pages_per_slot),
                                        data_of<T>(op.out)};
        return (!op.rope_angles || launch(context, rotate_kernel<T>, {dim3(rows), THREADS}, error, data_of<T>(op.in),
                                          data_of<float>(op.rope_angles), heads)) &&
               launch(context, attend_kernel<T>, {dim3(DIVIDE_UP(rows, WARPS), op.heads), THREADS}, error, attending,
                      rows);
    });
}
