/* The backend for hosts with no GPU. Activations are f32, and every sum has one order, so a row's bits depend neither
 * on the batch nor on the number of threads. Work is done by the time that the call which queues it returns. */
#pragma once

#include "kernels/backend.h"

Backend *cpu_backend_create(const BackendConfig *config, Error *error);
