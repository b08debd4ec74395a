#include "launch/node.h"

#include <stdlib.h>
#include <string.h>

#include "common/arithmetic.h"

static int32_t environment_number(const char *name, int32_t fallback)
{
    const char *value = getenv(name);
    char *end = NULL;
    long number = value ? strtol(value, &end, 10) : 0;
    return value && end != value && number >= 0 && number <= INT32_MAX ? (int32_t)number : fallback;
}

static void read_mpirun(Node *node)
{
    node->rank = environment_number("OMPI_COMM_WORLD_RANK", 0);
    node->count = environment_number("OMPI_COMM_WORLD_SIZE", 1);
    node->host_rank = environment_number("OMPI_COMM_WORLD_LOCAL_RANK", 0);
    node->host_count = environment_number("OMPI_COMM_WORLD_LOCAL_SIZE", 1);
}

static void read_srun(Node *node)
{
    node->rank = environment_number("PMIX_RANK", 0);
    node->count = environment_number("SLURM_STEP_NUM_TASKS", 1);
    node->host_count = DIVIDE_UP(node->count, MAX(environment_number("SLURM_STEP_NUM_NODES", 1), 1));
    /* With --gpus-per-task, each task sees only its own GPU. */
    const char *devices = getenv("CUDA_VISIBLE_DEVICES");
    node->host_rank = devices && !strchr(devices, ',') ? 0 : environment_number("SLURM_LOCALID", 0);
}

static bool check_mpi_job(const Options *options, const Node *node, int64_t worker_count, Error *error)
{
    if (node->count == worker_count && node->rank < node->count)
        return true;
    return error_set(error, ERROR_BAD_REQUEST,
                     "MPI started %d ranks, but --tp-size %d with --dp-size %d %sneeds %ld: one rank for each worker.",
                     node->count, options->tp_size, options->dp_size,
                     options->enable_dp_attention ? "and --enable-dp-attention " : "", worker_count);
}

static bool check_node_flags(const Options *options, int64_t worker_count, Error *error)
{
    if (worker_count % options->nnodes != 0)
        return error_set(error, ERROR_BAD_REQUEST,
                         "--nnodes %d cannot share out the %ld workers of --tp-size %d with --dp-size %d equally.",
                         options->nnodes, worker_count, options->tp_size, options->dp_size);
    if (options->nnodes > 1 && !options->dist_init_addr)
        return error_set(error, ERROR_BAD_REQUEST, "--nnodes %d needs --dist-init-addr HOST:PORT, node 0's address.",
                         options->nnodes);
    return true;
}

bool node_locate(const Options *options, Node *node, Error *error)
{
    *node = (Node){.rank = options->node_rank, .count = options->nnodes, .host_count = 1};
    bool under_mpirun = getenv("OMPI_COMM_WORLD_SIZE") != NULL;
    if (under_mpirun)
        node->kill_delay_seconds = environment_number("OMPI_MCA_odls_base_sigkill_timeout", 1);

    /* With --nnodes, mpirun or srun is only the way in which the per-node command reached this host. */
    Node in_job = *node;
    if (options->nnodes == 1 && under_mpirun)
        read_mpirun(&in_job);
    else if (options->nnodes == 1 && getenv("PMIX_RANK"))
        read_srun(&in_job);
    if (options->nnodes == 1 && in_job.count > 1) {
        *node = in_job;
        node->uses_mpi = true;
    }

    int64_t worker_count = (int64_t)options->tp_size * options_instance_count(options);
    if (worker_count > NODES_MAX)
        return error_set(error, ERROR_BAD_REQUEST, "--tp-size %d with --dp-size %d makes %ld workers; the limit is %d.",
                         options->tp_size, options->dp_size, worker_count, NODES_MAX);
    if (!(node->uses_mpi ? check_mpi_job(options, node, worker_count, error)
                         : check_node_flags(options, worker_count, error)))
        return false;
    node->worker_count = (int32_t)(worker_count / node->count);
    return true;
}
