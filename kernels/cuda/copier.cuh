/* kernels/copier.h on a stream of its own. Memory is shared through CUDA IPC. */
#pragma once

#include "kernels/cuda/context.cuh"

Copier *cuda_copier_open(int device_index, Error *error);
