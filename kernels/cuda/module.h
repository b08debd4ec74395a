/* All that the program knows of the CUDA backend: the module's name and its one entry point. */
#pragma once

#include "kernels/backend.h"

#define CUDA_MODULE_FILE "libsluice_cuda.so"

typedef Backend *CudaBackendCreate(const BackendConfig *config, Error *error);

__attribute__((visibility("default"))) CudaBackendCreate cuda_backend_create;
