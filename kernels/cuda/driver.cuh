/* The driver's functions are found through the runtime, so that the module links where there is no driver. */
#pragma once

#include <cuda_runtime.h>

/* Converts to the function's own type. Null if the driver lacks it. */
struct DriverFunction {
    void *address;

    template <typename Function>
    operator Function *() const
    {
        return reinterpret_cast<Function *>(address);
    }
};

/* As it was in CUDA 12.0. */
inline DriverFunction driver_function(const char *name)
{
    void *address = nullptr;
#if CUDART_VERSION >= 12050
    cudaGetDriverEntryPointByVersion(name, &address, 12000, cudaEnableDefault);
#else
    cudaGetDriverEntryPoint(name, &address, cudaEnableDefault);
#endif
    return {address};
}
