/* The backend for hosts with no GPU. Activations are f32, and every sum has one order, so a row's bits depend neither
 * on the batch nor on the number of threads. Work is done by the time that the call which queues it returns. */
#pragma once

#include "kernels/backend.h"

/* The instruction sets that there are kernels for, slowest first. Each has its own order of summation. */
typedef enum {
    CPU_LEVEL_PORTABLE,
    CPU_LEVEL_AVX2,
    CPU_LEVEL_AVX512,
    CPU_LEVEL_COUNT,
} CpuLevel;

/* Uses the highest level that the host has. */
Backend *cpu_backend_create(const BackendConfig *config, Error *error);

/* A level that the host lacks is ERROR_UNAVAILABLE. */
Backend *cpu_backend_create_at(CpuLevel level, const BackendConfig *config, Error *error);
