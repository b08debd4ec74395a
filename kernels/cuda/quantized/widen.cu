/* Rows of a quantized weight as plain ones: all of them, or those of a step's tokens. A block takes a row. */
#include "kernels/cuda/quantized/code_block.cuh"
#include "kernels/cuda/quantized/quantized.cuh"

namespace
{

constexpr int THREADS = 128;

template <typename T, WeightCode CODE>
__global__ void widen_kernel(T *out, const __grid_constant__ CodedMatrices m, const int32_t *row_token, int first_token)
{
    wait_for_previous();
    const int row = row_token ? row_token[blockIdx.x] - first_token : int(blockIdx.x);
    const bool is_here = row >= 0 && row < m.rows;
    const int *order = m.order(0);
    out += size_t(blockIdx.x) * m.columns;
    for (int first = threadIdx.x * CODE_BLOCK_COLUMNS; first < m.columns; first += THREADS * CODE_BLOCK_COLUMNS) {
        const CodeBlock<T, CODE> block(m, m.row(0, is_here ? row : 0), is_here ? first : m.columns);
#pragma unroll
        for (int piece = 0; piece < BLOCK_PIECES; piece++) {
            const int column = first + piece * PIECE_COLUMNS;
            if (column >= m.columns)
                break;
            Vector<float, PIECE_COLUMNS> values;
#pragma unroll
            for (int i = 0; i < PIECE_COLUMNS; i++) {
                values.at[i] = block.value(piece * PIECE_COLUMNS + i);
                if (order)
                    out[order[column + i]] = T(values.at[i]);
            }
            if (!order)
                store_floats(out + column, values);
        }
    }
}

bool widen(const Context &context, const Tensor &weight, void *out, int rows, const int32_t *row_token, int first_token,
           Error *error)
{
    return with_code(weight, [&](auto type, auto code) {
        using T = decltype(type);
        return launch(context, widen_kernel<T, decltype(code)::value>, {dim3(rows), THREADS}, error,
                      static_cast<T *>(out), CodedMatrices(weight), row_token, first_token);
    });
}

} // namespace

bool run_widen(const Context &context, const Tensor &weight, void *out, Error *error)
{
    return widen(context, weight, out, weight.rows, nullptr, 0, error);
}

bool run_coded_embed(const Context &context, const EmbedOp &op, const Launch &step, Error *error)
{
    return widen(context, *op.table, op.out->data, step.shape.rows, step.batch->row_token, op.first_token, error);
}
