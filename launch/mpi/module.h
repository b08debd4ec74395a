/* What the MPI module exports. Only a worker process loads it, so no process that forks has ever started MPI. */
#pragma once

#include "common/peers.h"

#define MPI_MODULE_FILE "libsluice_mpi.so"
#define MPI_MODULE_SYMBOL "mpi_module"

typedef struct {
    /* Starts MPI and returns all ranks of the job. Destroying them ends MPI, which waits for every other rank. */
    Peers *(*join)(Error *error);
    /* The ranks of `world` that name the same `group`, in the same order. Every rank must call it. */
    Peers *(*split)(Peers *world, int32_t group, Error *error);
} MpiModule;

extern const MpiModule mpi_module;
