/* A worker's membership of the job that mpirun or srun started. */
#pragma once

#include "common/arena.h"
#include "common/peers.h"
#include "launch/mpi/module.h"
#include "proto/launch.pb-c.h"

typedef struct {
    const MpiModule *module;
    Peers *world; /* NULL until joined */
} MpiJob;

/* Loads the MPI module, and returns once every rank has done so. */
bool mpi_job_join(MpiJob *job, Error *error);

/* Returns rank 0's invitation on every rank. The others pass NULL. */
Pb__Invitation *mpi_job_share(MpiJob *job, const Pb__Invitation *invitation, Arena *arena, Error *error);
