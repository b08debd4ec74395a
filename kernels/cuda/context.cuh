/* What every CUDA op is handed, and how it launches a kernel. */
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_runtime.h>

extern "C" {
#include "common/arithmetic.h"
#include "common/error.h"
#include "kernels/backend.h"
}

struct Context {
    cudaStream_t stream;
    int generation; /* the compute capability, as 80 or 90 */
    int sm_count;
    size_t shared_bytes_max; /* for one block */
    bool starts_early;       /* see launch() */
    bool leads;              /* the next op, which then is_led; see launch() */
    bool is_led;
    bool deterministic;
    bool quantizes_activations;
    BatchLimits limits;
};

inline bool cuda_check(cudaError_t status, const char *action, Error *error)
{
    return status == cudaSuccess ||
           error_set(error, ERROR_SYSTEM, "CUDA could not %s: %s.", action, cudaGetErrorString(status));
}

template <typename T>
T *data_of(const Tensor *optional)
{
    return optional ? static_cast<T *>(optional->data) : nullptr;
}

struct Grid {
    dim3 blocks;
    dim3 threads;
    size_t shared_bytes = 0;
    unsigned cluster_blocks = 1; /* along x */
};

/* From Hopper on, a kernel may start while those before it still run (programmatic dependent launch). So every
 * kernel must call wait_for_previous() before it writes anything, or reads anything that an earlier kernel of the
 * step wrote. Weights, the KV of earlier steps, the Batch arrays and the attention plan may be read before that:
 * the kernels that write the last two never call let_next_start(), and so are complete before any later one starts.
 *
 * The exception is a kernel that runs beside the one that leads it. The leader calls let_next_start() only after its
 * own wait, so all earlier work is complete. Neither writes what the other touches, the follower's reads bypass or
 * empty L1, and it ends with wait_in_first_block(). */
template <typename... Parameters, typename... Arguments>
bool launch(const Context &context, void (*kernel)(Parameters...), const Grid &grid, Error *error,
            const Arguments &...arguments)
{
    constexpr size_t SHARED_BYTES_UNASKED = 32 << 10;
    if (grid.shared_bytes > SHARED_BYTES_UNASKED &&
        !cuda_check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, (int)grid.shared_bytes),
                    "reserve shared memory", error))
        return false;

    cudaLaunchAttribute attributes[2] = {};
    cudaLaunchConfig_t config = {grid.blocks, grid.threads, grid.shared_bytes, context.stream, attributes, 0};
    if (context.starts_early) {
        attributes[config.numAttrs].id = cudaLaunchAttributeProgrammaticStreamSerialization;
        attributes[config.numAttrs++].val.programmaticStreamSerializationAllowed = 1;
    }
    if (grid.cluster_blocks > 1) {
        attributes[config.numAttrs].id = cudaLaunchAttributeClusterDimension;
        attributes[config.numAttrs++].val.clusterDim = {grid.cluster_blocks, 1, 1};
    }
    return cuda_check(cudaLaunchKernelEx(&config, kernel, arguments...), "launch a kernel", error);
}

__device__ inline void wait_for_previous()
{
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

/* For blocks that end without having waited. If none did, the next kernel could overtake the previous one. */
__device__ inline void wait_in_first_block()
{
    if (blockIdx.x == 0 && blockIdx.y == 0 && blockIdx.z == 0)
        wait_for_previous();
}

__device__ inline void let_next_start()
{
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.launch_dependents;");
#endif
}

/* Calls `body` with a value of the C++ type that `dtype` stands for. */
template <typename Body>
bool with_narrow_type(DType dtype, Body body)
{
    CHECK(dtype != DTYPE_F32);
    return dtype == DTYPE_F16 ? body(__half()) : body(__nv_bfloat16());
}

template <typename Body>
bool with_type(DType dtype, Body body)
{
    return dtype == DTYPE_F32 ? body(float()) : with_narrow_type(dtype, body);
}
