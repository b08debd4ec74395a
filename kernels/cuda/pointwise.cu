/* OP_POINTWISE. */
#include "kernels/cuda/instructions.cuh"
#include "kernels/cuda/ops.cuh"

constexpr int THREADS = 256;
constexpr int PIECE = 8;

static __device__ float sigmoid(float x)
{
    return 1 / (1 + expf(-x));
}

static __device__ float apply(Pointwise function, float x, float up)
{
    const float constant = function.constant;
    switch (function.kind) {
    case POINTWISE_SCALE:
        return x * constant;
    case POINTWISE_SOFT_CAP:
        return tanhf(x / constant) * constant;
    case POINTWISE_GEGLU:
        return x * sigmoid(x * (GELU_LINEAR_TERM + GELU_CUBIC_TERM * x * x)) * up;
    case POINTWISE_CLAMPED_SWIGLU:
        break;
    }
    const float gate = fminf(x, constant);
    return gate * sigmoid(gate * CLAMPED_SWIGLU_SLOPE) * (fminf(fmaxf(up, -constant), constant) + 1);
}

template <typename T>
static __global__ void pointwise_kernel(T *out, const T *in, int width, int in_width, Pointwise function)
{
    const int column = (blockIdx.y * THREADS + threadIdx.x) * PIECE;
    wait_for_previous();
    if (column >= width)
        return;
    const T *from = in + size_t(blockIdx.x) * in_width + column;
    auto values = load_floats<PIECE>(from);
    const auto ups = load_floats<PIECE>(from + in_width - width);
#pragma unroll
    for (int i = 0; i < PIECE; i++)
        values.at[i] = apply(function, values.at[i], ups.at[i]);
    store_floats(out + size_t(blockIdx.x) * width + column, values);
}

bool run_pointwise(const Context &context, const PointwiseOp &op, int rows, Error *error)
{
    const int width = op.out->columns;
    return with_type(op.out->dtype, [&](auto zero) {
        using T = decltype(zero);
        return launch(context, pointwise_kernel<T>, {dim3(rows, DIVIDE_UP(width, THREADS * PIECE)), THREADS}, error,
                      data_of<T>(op.out), data_of<T>(op.in), width, op.in->columns, op.function);
    });
}
