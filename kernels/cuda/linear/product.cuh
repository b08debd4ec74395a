/* One matrix product as the fused kernels see it, and the epilogue that they share.
 *
 * Each kernel cuts the weight into tiles of rows, and each tile into a low and a high half. The thread that finishes
 * an output of the low half also finishes the matching one of the high half. For SwiGLU the halves come from the gate
 * and the up rows, so that thread holds both factors. */
#pragma once

#include "kernels/cuda/quantized/code_tiles.cuh"
#include "kernels/cuda/ranked.cuh"

struct Product {
    const void *in;
    const float *in_squares;
    int in_parts; /* of each row of in_squares; 0 when the input needs no scaling */
    float epsilon;
    const void *weight;
    const void *bias;
    int rows;
    int inputs;
    int outputs;

    LinearEpilogue epilogue;
    bool stores_f32;
    void *out; /* for LINEAR_RESIDUAL, the normed values if there is a norm_weight */
    float *residual;
    const void *norm_weight;
    float *out_squares;

    WeightFormat format;
    const float *in_scales; /* if set, `in` is E4M3, and each row has one of these */
    bool scales_spans;      /* or one for each span, laid out as span_scales_stride says */
    float *out_scales;      /* if set, `out` is to be E4M3 with a scale for each span */

    bool leads;   /* see Context */
    Ranked *best; /* if set, nothing is stored, and each row's is raised to the best of its first outputs */
    int ranked_outputs;
};

/* A span is a run of columns in one row. Scales lie span by span, each with a run for all the rows. */
constexpr int SPAN_COLUMNS = TILE_ROW_BYTES;

__host__ __device__ inline size_t span_scales_stride(int rows)
{
    return ROUND_UP(rows, 256);
}

constexpr int STREAM_ROWS_MAX = 8;
/* With a quantized weight, the input must also fit in shared memory. */
bool can_stream(const Context &context, const Product &product);

/* Each returns through `out_parts` how many partial sums it leaves in a row of out_squares. */
bool run_stream_product(const Context &context, DType dtype, const Product &product, int *out_parts, Error *error);
bool run_tile_product(const Context &context, DType dtype, const Product &product, int *out_parts, Error *error);

/* Takes only a finished input, and LINEAR_RESIDUAL only without a norm. Both operands are plain, or both are E4M3 and
 * the weight has a scale for each row. No other kernel reads or writes spans. */
bool run_wide_product(const Context &context, DType dtype, const Product &product, Error *error);
/* For LINEAR_SWIGLU of E4M3 operands. */
bool wide_product_can_narrow(const Context &context, const Product &product);

struct ProductMaps {
    WeightTiles weights; /* in half tiles */
    CUtensorMap in;
};

inline bool describe_product(ProductMaps *maps, const Product &p, int tile_rows, int batch_rows, Error *error)
{
    return describe_weight(&maps->weights, p.weight, p.format, p.outputs, p.inputs, tile_rows / 2, error) &&
           describe_tiles(&maps->in, p.in, p.rows, p.in_scales ? p.inputs / 2 : p.inputs, batch_rows, error);
}

/* Two kernels fit on an SM when each keeps to this, so one can fetch its weights while the other still computes. */
constexpr size_t HALF_SM_SHARED_BYTES = 112 << 10;

__device__ inline float swiglu(float gate, float up)
{
    return __fdividef(gate, 1 + __expf(-gate)) * up;
}

/* The first weight row of a tile's half. */
template <int TILE_ROWS>
__device__ inline int half_start(const Product &p, int tile, int half)
{
    constexpr int HALF_ROWS = TILE_ROWS / 2;
    return p.epilogue == LINEAR_SWIGLU ? half * (p.outputs / 2) + tile * HALF_ROWS
                                       : tile * TILE_ROWS + half * HALF_ROWS;
}

constexpr int SCALE_LANES = 8;

/* What the outputs of `row`, row + stride, ... must be multiplied by. SCALE_LANES neighbouring lanes work on a row,
 * always adding in the same order, and the whole warp must call this. */
template <int ROWS>
__device__ inline Vector<float, ROWS> row_scales(const Product &p, int row, int stride)
{
    constexpr int LOADS = 8 / ROWS, ROUND_PARTS = 4 * SCALE_LANES;
    Vector<float, ROWS> sums = {};
    for (int first = threadIdx.x % SCALE_LANES * 4; first < p.in_parts; first += LOADS * ROUND_PARTS) {
        Vector<float, 4> parts[ROWS][LOADS] = {};
#pragma unroll
        for (int i = 0; i < ROWS * LOADS; i++) {
            int r = row + i / LOADS * stride, part = first + i % LOADS * ROUND_PARTS;
            if (r < p.rows && part < p.in_parts)
                parts[i / LOADS][i % LOADS] = load_floats<4>(p.in_squares + size_t(r) * NORM_PARTS + part);
        }
#pragma unroll
        for (int i = 0; i < ROWS * LOADS * 4; i++)
            if (first + i / 4 % LOADS * ROUND_PARTS + i % 4 < p.in_parts)
                sums.at[i / 4 / LOADS] += parts[i / 4 / LOADS][i / 4 % LOADS].at[i % 4];
    }
#pragma unroll
    for (float &sum : sums.at)
        sum = p.in_parts ? rsqrtf(warp_sum<SCALE_LANES>(sum) / p.inputs + p.epsilon) : 1;
    return sums;
}

/* One warp fills `scales` for `count` rows, and may write up to the next multiple of 4 * ROWS. */
template <int ROWS>
__device__ inline void find_scales(const Product &p, int first_row, int count, float *scales)
{
    constexpr int STRIDE = WARP / SCALE_LANES;
    wait_for_previous();
    for (int first = 0; first < count; first += ROWS * STRIDE) {
        int row = first + threadIdx.x % WARP / SCALE_LANES;
        auto found = row_scales<ROWS>(p, first_row + row, STRIDE);
#pragma unroll
        for (int i = 0; i < ROWS; i++)
            if (threadIdx.x % SCALE_LANES == 0)
                scales[row + i * STRIDE] = found.at[i];
    }
}

/* LANES neighbouring lanes work on a row, and the whole warp must call this. */
template <int LANES>
__device__ inline void offer_best(const Product &p, int row, Ranked own)
{
    own = warp_best<LANES>(own);
    if (own && threadIdx.x % LANES == 0)
        atomicMax(&p.best[row], own);
}

/* COUNT neighbouring outputs of one row, in each half of a tile. Creating it starts the loads that `finish` needs. */
template <typename T, int TILE_ROWS, int COUNT>
struct Outputs {
    using Values = Vector<float, COUNT>;

    int row;
    int columns[2]; /* -1 outside the matrix */
    Values residual[2];

    __device__ Outputs(const Product &p, bool is_wanted, int row, int tile, int offset) : row(row)
    {
#pragma unroll
        for (int half = 0; half < 2; half++) {
            int column = half_start<TILE_ROWS>(p, tile, half) + offset;
            int end = p.epilogue == LINEAR_SWIGLU && half == 0 ? p.outputs / 2 : p.outputs;
            columns[half] = is_wanted && row < p.rows && column < end ? column : -1;
            residual[half] = {};
            if (p.epilogue == LINEAR_RESIDUAL && columns[half] >= 0)
                residual[half] = load_floats<COUNT>(p.residual + size_t(row) * p.outputs + column);
            if (p.norm_weight && columns[half] >= 0)
                asm volatile("prefetch.global.L1 [%0];" ::"l"(static_cast<const T *>(p.norm_weight) + column));
        }
    }

    /* Returns this thread's share of the row's sum of squares. */
    __device__ float finish(const Product &p, Values (&sums)[2], float scale) const
    {
#pragma unroll
        for (int half = 0; half < 2; half++) {
            Values bias = {};
            if (p.bias && columns[half] >= 0)
                bias = load_floats<COUNT>(static_cast<const T *>(p.bias) + columns[half]);
#pragma unroll
            for (int i = 0; i < COUNT; i++)
                sums[half].at[i] = fmaf(sums[half].at[i], scale, bias.at[i]) + residual[half].at[i];
        }
        if (p.epilogue != LINEAR_SWIGLU)
            return store_half(p, columns[0], sums[0]) + store_half(p, columns[1], sums[1]);
#pragma unroll
        for (int i = 0; i < COUNT; i++)
            sums[0].at[i] = swiglu(sums[0].at[i], sums[1].at[i]);
        if (columns[0] >= 0)
            store_floats(static_cast<T *>(p.out) + size_t(row) * (p.outputs / 2) + columns[0], sums[0]);
        return 0;
    }

    /* After `finish`. */
    __device__ Ranked best(const Product &p, const Values (&sums)[2]) const
    {
        Ranked found = 0;
#pragma unroll
        for (int i = 0; i < 2 * COUNT; i++)
            if (const int first = columns[i / COUNT]; first >= 0 && first + i % COUNT < p.ranked_outputs)
                found = max(found, rank_logit(sums[i / COUNT].at[i % COUNT], first + i % COUNT));
        return found;
    }

  private:
    __device__ float store_half(const Product &p, int column, Values values) const
    {
        if (column < 0 || p.best)
            return 0;
        const size_t at = size_t(row) * p.outputs + column;
        float squares = 0;
        if (p.epilogue == LINEAR_RESIDUAL) {
            store_floats(p.residual + at, values);
            if (!p.norm_weight)
                return 0;
            Values weight = load_floats<COUNT>(static_cast<const T *>(p.norm_weight) + column);
#pragma unroll
            for (int i = 0; i < COUNT; i++) {
                squares = fmaf(values.at[i], values.at[i], squares);
                values.at[i] *= weight.at[i];
            }
        }
        if (p.stores_f32)
            store_floats(static_cast<float *>(p.out) + at, values);
        else
            store_floats(static_cast<T *>(p.out) + at, values);
        return squares;
    }
};
