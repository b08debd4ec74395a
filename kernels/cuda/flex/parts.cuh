/* Where the flex kernels leave their results. A decode step too small to fill the GPU has its keys cut into parts,
 * along the grid's z, and one more kernel joins them by log-sum-exp. */
#pragma once

#include <algorithm>

#include "kernels/cuda/attention/layer.cuh"
#include "kernels/cuda/flex/products.cuh"

constexpr int PART_BLOCKS_PER_SM = 2;
constexpr int PART_TOKENS_MIN = 128;
constexpr int PARTS_MAX = 64;

/* `row_blocks` is how many blocks one decoding row takes. */
inline size_t parts_bytes(const Context &context, int heads, int row_blocks, int width)
{
    return size_t(PART_BLOCKS_PER_SM) * context.sm_count * DIVIDE_UP(heads, row_blocks) * (width + 2) * sizeof(float);
}

/* `reach` is the most keys that a row sees, or 0 for the whole context. */
inline int choose_part_count(const Context &context, const Shape &shape, int row_blocks, int reach)
{
    if (shape.has_long || context.deterministic)
        return 1;
    const int tokens = reach ? reach : context.limits.pages_per_slot * PAGE_TOKENS;
    const int filling = PART_BLOCKS_PER_SM * context.sm_count / (shape.rows * row_blocks);
    return std::max(std::min({filling, tokens / PART_TOKENS_MIN, PARTS_MAX}), 1);
}

struct PartRange {
    int first;
    int end;
};

/* This block's share of the items from `first` up to `end`. It may be empty. */
__device__ inline PartRange own_part(int first, int end)
{
    const int share = DIVIDE_UP(end - first, int(gridDim.z)), own_first = first + share * blockIdx.z;
    return {own_first, min(own_first + share, end)};
}

template <typename T>
struct Results {
    T *out; /* [rows][heads][width] */
    int heads;
    int width;
    float *parts; /* for each row, head and part: its totals, their largest score and their sum of weights */
    int part_count;

    __device__ float *part(int row, int head, int number) const
    {
        return parts + ((size_t(row) * heads + head) * part_count + number) * (width + 2);
    }

    __device__ T *output(int row, int head) const
    {
        return out + (size_t(row) * heads + head) * width;
    }

    /* The whole warp calls this for each half. A lane whose row is padding stores nothing. */
    template <int PIECES>
    __device__ void store(const float (&totals)[PIECES][4], const Softmax &softmax, int half, bool is_real, int row,
                          int head, int first_column) const
    {
        const float sum = softmax.sum(half), scale = sum == 0 ? 0 : 1 / sum;
        if (!is_real)
            return;
        float *own = part_count > 1 ? part(row, head, blockIdx.z) : nullptr;
#pragma unroll
        for (int i = 0; i < PIECES; i++) {
            const int column = first_column + column_of_value(2 * i);
            const float low = totals[i][half * 2], high = totals[i][half * 2 + 1];
            if (own)
                store_floats<float, 2>(own + column, {low, high});
            else
                store_floats<T, 2>(output(row, head) + column, {low * scale, high * scale});
        }
        if (own && first_column == 0 && threadIdx.x % 4 == 0)
            store_floats<float, 2>(own + width, {softmax.max[half], sum});
    }
};

template <typename T>
__global__ void join_parts_kernel(Results<T> results, Batch batch)
{
    const int row = blockIdx.x, head = blockIdx.y, width = results.width;
    wait_for_previous();
    if (row >= batch.counts->short_sequences)
        return;
    float largest = -INFINITY;
    for (int i = 0; i < results.part_count; i++)
        largest = fmaxf(largest, results.part(row, head, i)[width]);
    for (int column = threadIdx.x; column < width; column += blockDim.x) {
        float total = 0, sum = 0;
        for (int i = 0; i < results.part_count; i++) {
            const float *part = results.part(row, head, i), weight = exp2f(part[width] - largest);
            total += weight * part[column];
            sum += weight * part[width + 1];
        }
        results.output(row, head)[column] = T(sum == 0 ? 0 : total / sum);
    }
}

template <typename T>
bool join_parts(const Context &context, const Results<T> &results, const Launch &step, Error *error)
{
    const Grid grid = {dim3(step.shape.rows, results.heads), dim3(results.width)};
    return results.part_count == 1 || launch(context, join_parts_kernel<T>, grid, error, results, *step.batch);
}
