/* RMS norms that stand alone. A block takes one row and keeps it in registers between its two passes. */
#include "kernels/cuda/ops.cuh"
#include "kernels/cuda/quantized/narrowing.cuh"

constexpr int PIECE = 8;
constexpr int THREADS_MAX = 1024;
constexpr int PIECES_MAX = NORM_WIDTH_MAX / PIECE / THREADS_MAX;

template <typename T>
struct NormArguments {
    float *residual;
    const T *addend;          /* without one the residual is only read */
    const LogitRow *selected; /* without these, row i comes from row i */
    bool starts_residual;
    const T *weight;
    T *out;
    int width;
    float epsilon;
    float *out_scales; /* with these, `out` is E4M3 */
};

template <typename T, int PIECES>
static __global__ void __launch_bounds__(THREADS_MAX) norm_kernel(NormArguments<T> a)
{
    let_next_start();
    if (a.weight && threadIdx.x * PIECE < a.width)
        asm volatile("prefetch.global.L1 [%0];" ::"l"(a.weight + threadIdx.x * PIECE));
    wait_for_previous();
    const size_t out_start = size_t(blockIdx.x) * a.width;
    float *residual = a.residual + (a.selected ? size_t(a.selected[blockIdx.x].row) * a.width : out_start);

    Vector<float, PIECE> values[PIECES] = {};
    float squares = 0, largest = 0;
#pragma unroll
    for (int p = 0; p < PIECES; p++) {
        int column = (p * blockDim.x + threadIdx.x) * PIECE;
        if (column >= a.width)
            break;
        if (!a.starts_residual)
            values[p] = load_floats<PIECE>(residual + column);
        if (a.addend) {
            auto addend = load_floats<PIECE>(a.addend + out_start + column);
            for (int i = 0; i < PIECE; i++)
                values[p].at[i] += addend.at[i];
            store_floats(residual + column, values[p]);
        }
        if (!a.weight)
            continue;
        auto weight = load_floats<PIECE>(a.weight + column);
        for (int i = 0; i < PIECE; i++) {
            squares += values[p].at[i] * values[p].at[i];
            values[p].at[i] *= weight.at[i];
            largest = fmaxf(largest, fabsf(values[p].at[i]));
        }
    }
    if (!a.weight)
        return;

    float scale = rsqrtf(block_sum(squares) / a.width + a.epsilon);
    if (a.out_scales) {
        const float unit = narrowing_scale(block_largest(largest));
        if (threadIdx.x == 0)
            a.out_scales[blockIdx.x] = unit * scale;
#pragma unroll
        for (int p = 0; p < PIECES; p++)
            if (int column = (p * blockDim.x + threadIdx.x) * PIECE; column < a.width)
                store_narrowed(reinterpret_cast<uint8_t *>(a.out) + out_start + column, values[p], 1 / unit);
        return;
    }
#pragma unroll
    for (int p = 0; p < PIECES; p++) {
        int column = (p * blockDim.x + threadIdx.x) * PIECE;
        for (int i = 0; i < PIECE; i++)
            values[p].at[i] *= scale;
        if (column < a.width)
            store_floats(a.out + out_start + column, values[p]);
    }
}

template <typename T>
static bool launch_norm(const Context &context, const NormArguments<T> &arguments, int rows, Error *error)
{
    int pieces = arguments.width / PIECE;
    bool is_wide = pieces > THREADS_MAX;
    int threads = ROUND_UP(DIVIDE_UP(pieces, is_wide ? PIECES_MAX : 1), WARP);
    return launch(context, is_wide ? norm_kernel<T, PIECES_MAX> : norm_kernel<T, 1>, {dim3(rows), dim3(threads)}, error,
                  arguments);
}

bool run_add_norm(const Context &context, const AddNormOp &op, int rows, bool narrows, Error *error)
{
    const ResidualUpdate &update = op.update;
    return with_type(op.addend->dtype, [&](auto type) {
        using T = decltype(type);
        return launch_norm<T>(context,
                              {data_of<float>(update.residual), data_of<T>(op.addend), nullptr, op.starts_residual,
                               data_of<T>(update.norm_weight), data_of<T>(update.out.values), update.residual->columns,
                               update.out.epsilon, narrows ? data_of<float>(update.out.squares) : nullptr},
                              rows, error);
    });
}

bool run_select_rows(const Context &context, const SelectRowsOp &op, const Launch &step, Error *error)
{
    return with_type(op.out->dtype, [&](auto type) {
        using T = decltype(type);
        return launch_norm<T>(context,
                              {data_of<float>(op.residual), nullptr, step.logits->rows, false,
                               data_of<T>(op.norm_weight), data_of<T>(op.out), op.residual->columns, op.epsilon,
                               nullptr},
                              step.shape.rows, error);
    });
}
