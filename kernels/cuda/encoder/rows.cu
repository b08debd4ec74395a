/* The encoder ops that make each row by itself. A block takes one row. */
#include "kernels/cuda/encoder/encoder.cuh"
#include "kernels/cuda/instructions.cuh"

constexpr int THREADS = 256;

struct Taking {
    IndexRows indices;
    int from_rows;
    int width; /* of `from` */
    int count;
    bool interleaves;
    TakeMode mode;
};

template <typename From, typename To>
static __global__ void take_rows_kernel(To *out, const From *from, Taking a)
{
    wait_for_previous();
    const int row = blockIdx.x;
    out += size_t(row) * a.width * a.count;
    for (int i = threadIdx.x; i < a.width * a.count; i += THREADS) {
        const int part = a.interleaves ? i % a.count : i / a.width, column = a.interleaves ? i / a.count : i % a.width;
        const int index = a.indices.data ? a.indices[row][part] : row;
        const bool is_there = index >= 0 && index < a.from_rows;
        const float value = is_there ? float(from[size_t(index) * a.width + column]) : 0;
        if (is_there || a.mode == TAKE_STORE)
            out[i] = To(a.mode == TAKE_ADD ? float(out[i]) + value : value);
    }
}

bool run_take_rows(const Context &context, const TakeRowsOp &op, int rows, Error *error)
{
    const Taking taking = {index_rows(op.indices), op.from->rows, op.from->columns, op.out->columns / op.from->columns,
                           op.interleaves,         op.mode};
    return with_type(op.from->dtype, [&](auto from_type) {
        using From = decltype(from_type);
        const From *from = data_of<From>(op.from);
        return with_type(op.out->dtype, [&](auto to_type) {
            using To = decltype(to_type);
            return launch(context, take_rows_kernel<From, To>, {dim3(rows), THREADS}, error, data_of<To>(op.out), from,
                          taking);
        });
    });
}

template <typename T>
static __global__ void layer_norm_kernel(T *out, float *residual, const float *weight, const float *bias, int width,
                                         float epsilon, bool replaces_residual)
{
    wait_for_previous();
    residual += size_t(blockIdx.x) * width;
    out += size_t(blockIdx.x) * width;
    float sum = 0, squares = 0;
    for (int i = threadIdx.x; i < width; i += THREADS)
        sum += residual[i];
    const float mean = block_sum(sum) / width;
    for (int i = threadIdx.x; i < width; i += THREADS)
        squares += (residual[i] - mean) * (residual[i] - mean);
    __syncthreads(); /* the second sum reuses the first one's shared memory */
    const float scale = rsqrtf(block_sum(squares) / width + epsilon);
    for (int i = threadIdx.x; i < width; i += THREADS) {
        const float value = (residual[i] - mean) * scale * weight[i] + bias[i];
        out[i] = T(value);
        if (replaces_residual)
            residual[i] = value;
    }
}

bool run_layer_norm(const Context &context, const LayerNormOp &op, int rows, Error *error)
{
    return with_type(op.out->dtype, [&](auto type) {
        using T = decltype(type);
        return launch(context, layer_norm_kernel<T>, {dim3(rows), THREADS}, error, data_of<T>(op.out),
                      data_of<float>(op.residual), data_of<float>(op.weight), data_of<float>(op.bias),
                      op.residual->columns, op.epsilon, op.replaces_residual);
    });
}

static __device__ float apply(Nonlinearity function, float x)
{
    if (function == NONLINEARITY_GELU)
        return x * normcdff(x);
    if (function == NONLINEARITY_GELU_TANH)
        return 0.5f * x * (1 + tanhf(float(M_2_SQRTPI * M_SQRT1_2) * (x + 0.044715f * x * x * x)));
    return tanhf(x);
}

template <typename T>
static __global__ void activate_kernel(T *values, int width, Nonlinearity function)
{
    wait_for_previous();
    values += size_t(blockIdx.x) * width;
    for (int i = threadIdx.x; i < width; i += THREADS)
        values[i] = T(apply(function, float(values[i])));
}

bool run_activate(const Context &context, const ActivateOp &op, int rows, Error *error)
{
    return with_type(op.values->dtype, [&](auto type) {
        using T = decltype(type);
        return launch(context, activate_kernel<T>, {dim3(rows), THREADS}, error, data_of<T>(op.values),
                      op.values->columns, op.function);
    });
}

static __global__ void axis_angles_kernel(float *out, const float *frequencies, IndexRows positions, int pairs,
                                          int2 section_ends, float scale)
{
    wait_for_previous();
    out += size_t(blockIdx.x) * 2 * pairs;
    for (int i = threadIdx.x; i < pairs; i += blockDim.x) {
        const int axis = (i >= section_ends.x) + (i >= section_ends.y);
        float sine, cosine;
        sincosf(float(positions[blockIdx.x][axis]) * frequencies[i], &sine, &cosine);
        out[i] = cosine * scale;
        out[pairs + i] = sine * scale;
    }
}

bool run_axis_angles(const Context &context, const AxisAnglesOp &op, int rows, Error *error)
{
    return launch(context, axis_angles_kernel, {dim3(rows), 2 * WARP}, error, data_of<float>(op.out),
                  data_of<float>(op.frequencies), index_rows(op.positions), op.frequencies->columns,
                  make_int2(op.sections[0], op.sections[0] + op.sections[1]), op.scale);
}

template <typename T>
static __global__ void pool_kernel(T *out, const float *residual, const LogitRow *selected, IndexRows ranges, int width,
                                   Pooling pooling)
{
    wait_for_previous();
    const int own = selected[blockIdx.x].row;
    const int first = pooling == POOLING_LAST ? own : ranges[own][0];
    const int count = pooling == POOLING_LAST ? 1 : ranges[own][1] - first;
    const float divisor = pooling == POOLING_MEAN        ? float(count)
                          : pooling == POOLING_MEAN_ROOT ? sqrtf(float(count))
                                                         : 1;
    residual += size_t(first) * width;
    for (int i = threadIdx.x; i < width; i += THREADS) {
        float value = count > 0 ? residual[i] : 0;
        for (int row = 1; row < count && pooling != POOLING_FIRST; row++) {
            const float next = residual[size_t(row) * width + i];
            value = pooling == POOLING_MAX ? fmaxf(value, next) : value + next;
        }
        out[size_t(blockIdx.x) * width + i] = T(count > 0 ? value / divisor : 0);
    }
}

bool run_pool(const Context &context, const PoolOp &op, const Launch &step, Error *error)
{
    return with_type(op.out->dtype, [&](auto type) {
        using T = decltype(type);
        return launch(context, pool_kernel<T>, {dim3(step.shape.rows), THREADS}, error, data_of<T>(op.out),
                      data_of<float>(op.residual), step.logits->rows, index_rows(op.ranges), op.out->columns,
                      op.pooling);
    });
}
