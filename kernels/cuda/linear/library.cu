#include "kernels/cuda/linear/library.cuh"

#include <cublasLt.h>
#include <map>
#include <tuple>

constexpr int THREADS = 256;
constexpr int PIECE = 8;

/* A step's exact row count is part of a plan, so the cache starts afresh when it has grown to this. */
constexpr size_t PLANS_MAX = 4096;

/* cuBLAS is column-major, so it is asked for out^T = weight * in^T. */
struct Plan {
    cublasLtMatmulDescOpaque_t operation;
    cublasLtMatrixLayoutOpaque_t weight;
    cublasLtMatrixLayoutOpaque_t in;
    cublasLtMatrixLayoutOpaque_t out;
    cublasLtMatmulAlgo_t algorithm;
};

struct Library {
    cublasLtHandle_t handle;
    void *workspace;
    size_t workspace_bytes;
    std::map<std::tuple<int, int, int, DType, bool>, Plan> plans;
};

static bool cublas_check(cublasStatus_t status, const char *action, Error *error)
{
    return status == CUBLAS_STATUS_SUCCESS ||
           error_set(error, ERROR_SYSTEM, "cuBLASLt could not %s: %s.", action, cublasLtGetStatusString(status));
}

Library *library_create(void *workspace, size_t workspace_bytes, Error *error)
{
    cublasLtHandle_t handle;
    if (!cublas_check(cublasLtCreate(&handle), "start", error))
        return nullptr;
    return new Library{handle, workspace, workspace_bytes, {}};
}

void library_destroy(Library *library)
{
    cublasLtDestroy(library->handle);
    delete library;
}

static bool make_plan(const Library &library, DType dtype, const Product &p, Plan &plan, Error *error)
{
    const cudaDataType type = dtype == DTYPE_F32 ? CUDA_R_32F : dtype == DTYPE_F16 ? CUDA_R_16F : CUDA_R_16BF;
    const cublasOperation_t transposed = CUBLAS_OP_T;
    /* Partial sums stay in f32, rather than being rounded to the output's type on the way. */
    const uint32_t reductions = CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE;
    cublasLtMatmulPreferenceOpaque_t preference;
    cublasLtMatmulHeuristicResult_t best;
    int found = 0;
    for (cublasStatus_t status : {
             cublasLtMatmulDescInit(&plan.operation, CUBLAS_COMPUTE_32F, CUDA_R_32F),
             cublasLtMatmulDescSetAttribute(&plan.operation, CUBLASLT_MATMUL_DESC_TRANSA, &transposed,
                                            sizeof transposed),
             cublasLtMatrixLayoutInit(&plan.weight, type, p.inputs, p.outputs, p.inputs),
             cublasLtMatrixLayoutInit(&plan.in, type, p.inputs, p.rows, p.inputs),
             cublasLtMatrixLayoutInit(&plan.out, p.stores_f32 ? CUDA_R_32F : type, p.outputs, p.rows, p.outputs),
             cublasLtMatmulPreferenceInit(&preference),
             cublasLtMatmulPreferenceSetAttribute(&preference, CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES,
                                                  &library.workspace_bytes, sizeof library.workspace_bytes),
             cublasLtMatmulPreferenceSetAttribute(&preference, CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK, &reductions,
                                                  sizeof reductions),
             cublasLtMatmulAlgoGetHeuristic(library.handle, &plan.operation, &plan.weight, &plan.in, &plan.out,
                                            &plan.out, &preference, 1, &best, &found),
         })
        if (!cublas_check(status, "plan a product", error))
            return false;
    plan.algorithm = best.algo;
    return found > 0 || error_set(error, ERROR_SYSTEM, "cuBLASLt has no kernel for %d rows by a %d x %d weight.",
                                  p.rows, p.outputs, p.inputs);
}

static bool multiply(Library &library, const Context &context, DType dtype, const Product &p, void *out, Error *error)
{
    if (library.plans.size() == PLANS_MAX)
        library.plans.clear();
    auto [entry, is_new] = library.plans.try_emplace({p.rows, p.inputs, p.outputs, dtype, p.stores_f32});
    Plan &plan = entry->second;
    const float one = 1, kept = p.epilogue == LINEAR_RESIDUAL;
    return (!is_new || make_plan(library, dtype, p, plan, error)) &&
           cublas_check(cublasLtMatmul(library.handle, &plan.operation, &one, p.weight, &plan.weight, p.in, &plan.in,
                                       &kept, out, &plan.out, out, &plan.out, &plan.algorithm, library.workspace,
                                       library.workspace_bytes, context.stream),
                        "queue a product", error);
}

/* In these kernels a thread takes one piece of a row. */
static Grid piece_grid(int rows, int columns)
{
    return {dim3(DIVIDE_UP(size_t(rows) * columns / PIECE, THREADS)), THREADS};
}

struct Piece {
    size_t row;
    int column;

    __device__ explicit Piece(int columns)
    {
        unsigned index = blockIdx.x * THREADS + threadIdx.x, row_pieces = columns / PIECE;
        row = index / row_pieces;
        column = index % row_pieces * PIECE;
    }
};

template <typename T>
static __device__ Vector<float, PIECE> with_bias(Vector<float, PIECE> values, const Product &p, int column)
{
    if (!p.bias)
        return values;
    auto bias = load_floats<PIECE>(static_cast<const T *>(p.bias) + column);
    for (int i = 0; i < PIECE; i++)
        values.at[i] += bias.at[i];
    return values;
}

template <typename T>
static __global__ void scale_input_kernel(Product p)
{
    let_next_start();
    wait_for_previous();
    const float scale = row_scales<1>(p, blockIdx.x, 0).at[0];
    T *in = static_cast<T *>(const_cast<void *>(p.in)) + size_t(blockIdx.x) * p.inputs;
    for (int column = threadIdx.x * PIECE; column < p.inputs; column += THREADS * PIECE) {
        auto values = load_floats<PIECE>(in + column);
        for (float &value : values.at)
            value *= scale;
        store_floats(in + column, values);
    }
}

template <typename T, typename Out>
static __global__ void add_bias_kernel(Product p)
{
    let_next_start();
    wait_for_previous();
    const Piece piece(p.outputs);
    Out *out = static_cast<Out *>(p.out) + piece.row * p.outputs + piece.column;
    if (piece.row < p.rows)
        store_floats(out, with_bias<T>(load_floats<PIECE>(out), p, piece.column));
}

template <typename T>
static __global__ void swiglu_kernel(Product p, const T *gate_up)
{
    let_next_start();
    wait_for_previous();
    const int width = p.outputs / 2;
    const Piece piece(width);
    if (piece.row >= p.rows)
        return;
    const T *row = gate_up + piece.row * p.outputs;
    auto gate = with_bias<T>(load_floats<PIECE>(row + piece.column), p, piece.column);
    auto up = with_bias<T>(load_floats<PIECE>(row + width + piece.column), p, width + piece.column);
    for (int i = 0; i < PIECE; i++)
        gate.at[i] = swiglu(gate.at[i], up.at[i]);
    store_floats(static_cast<T *>(p.out) + piece.row * width + piece.column, gate);
}

bool finish_input(const Context &context, DType dtype, const Product &p, Error *error)
{
    return with_narrow_type(dtype, [&](auto type) {
        return launch(context, scale_input_kernel<decltype(type)>, {dim3(p.rows), THREADS}, error, p);
    });
}

bool run_library_product(Library *library, const Context &context, DType dtype, const Product &p, void *scratch,
                         Error *error)
{
    CHECK(!p.norm_weight && p.in_parts == 0);
    return with_type(dtype, [&](auto type) {
        using T = decltype(type);
        if (p.epilogue == LINEAR_SWIGLU)
            return multiply(*library, context, dtype, p, scratch, error) &&
                   launch(context, swiglu_kernel<T>, piece_grid(p.rows, p.outputs / 2), error, p,
                          static_cast<const T *>(scratch));
        return multiply(*library, context, dtype, p, p.out, error) &&
               (!p.bias || launch(context, p.stores_f32 ? add_bias_kernel<T, float> : add_bias_kernel<T, T>,
                                  piece_grid(p.rows, p.outputs), error, p));
    });
}
