/* The doctor's checks. Where they can, they do what a server would do, through the same code. */
#pragma once

#include "launch/doctor/findings.h"

/* The driver, the CUDA backend, each GPU and NCCL. What keeps `wanted_gpus` from serving is a problem. */
void check_gpus(Findings *findings, int32_t wanted_gpus);

/* MPI, and RDMA with UCX. */
void check_fabric(Findings *findings);

/* Cores, memory, shared memory, limits and folders. */
void check_host(Findings *findings);
