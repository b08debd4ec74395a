/* This supervisor's place among the supervisors of a deployment. A node is one supervisor with its workers: a host's
 * share under --nnodes, and a single worker under mpirun or srun. Workers are numbered across the deployment, instance
 * after instance, and each node runs an equal stretch of them. */
#pragma once

#include "common/options.h"

enum {
    NODES_MAX = 1024,
};

typedef struct {
    int32_t rank;
    int32_t count;
    int32_t worker_count; /* on each node */

    bool uses_mpi;
    int32_t host_rank;  /* among the MPI ranks of this host; otherwise 0 */
    int32_t host_count; /* MPI ranks on this host; otherwise 1 */
    /* How long mpirun leaves between SIGTERM and SIGKILL; 0 without mpirun. */
    double kill_delay_seconds;
} Node;

/* Reads the flags, and the environment that mpirun or srun leaves. */
bool node_locate(const Options *options, Node *node, Error *error);

static inline int32_t node_first_worker(const Node *node)
{
    return node->rank * node->worker_count;
}
