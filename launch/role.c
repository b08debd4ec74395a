#include "launch/role.h"

#include <signal.h>
#include <stdio.h>
#include <sys/prctl.h>
#include <unistd.h>

#include "common/limits.h"
#include "common/memory.h"
#include "launch/channel.h"
#include "launch/lifeline.h"
#include "launch/mpi_job.h"
#include "scheduler_proc/scheduler_proc.h"
#include "tokenizer_proc/tokenizer_proc.h"
#include "tp_worker/comm/zmq_peers.h"
#include "tp_worker/tp_worker.h"

#define CHANNEL STDIN_FILENO

static void exit_at_once(int signal)
{
    (void)signal;
    _exit(EXIT_FAILURE);
}

/* A terminal, systemd and mpirun signal the whole process group, but stopping in order is the supervisor's job. */
static void leave_signals_to_supervisor(void)
{
    static const int ignored[] = {SIGINT, SIGTERM, SIGHUP, SIGUSR1, SIGPIPE};
    for (size_t i = 0; i < COUNT_OF(ignored); i++)
        signal(ignored[i], SIG_IGN);
    signal(SIGQUIT, exit_at_once);
    sigset_t none;
    sigemptyset(&none);
    sigprocmask(SIG_SETMASK, &none, NULL);
}

/* The kernel keeps 15 characters, for `top` and `pgrep`. */
static void set_short_title(const char *name)
{
    const char *number = strchr(name, '-');
    char title[16];
    snprintf(title, sizeof title, "sluice:%.*s%.4s", number ? 4 : 8, name, number ? number : "");
    prctl(PR_SET_NAME, title);
}

static const Pb__Order *receive_order(Arena *arena, Error *error)
{
    const Pb__Order *order = channel_receive(CHANNEL, &pb__order__descriptor, arena, error);
    if (order && order->assignment)
        lifeline_set_duties(order->assignment->socket_folder,
                            order->assignment->role == PB__ASSIGNMENT__ROLE__TOKENIZER);
    return order;
}

static bool pass_on_invitation(const Pb__Order *order, MpiJob *job, Arena *arena, Error *error)
{
    Pb__Invitation *invitation = mpi_job_join(job, error) ? mpi_job_share(job, order->invitation, arena, error) : NULL;
    return invitation && channel_send(CHANNEL, &invitation->base, error);
}

static const Pb__Assignment *receive_assignment(MpiJob *job, Arena *arena, Error *error)
{
    /* The order comes first, so that a supervisor that is dead already still has its folder removed. */
    const Pb__Order *order = receive_order(arena, error);
    if (!order || !lifeline_start(CHANNEL, error))
        return NULL;
    leave_signals_to_supervisor();
    while (order && !order->assignment)
        order = pass_on_invitation(order, job, arena, error) ? receive_order(arena, error) : NULL;
    return order ? order->assignment : NULL;
}

static Address address_of(const Pb__Endpoint *endpoint)
{
    return endpoint ? (Address){endpoint->name, endpoint->listener, endpoint->secret} : (Address){.listener = -1};
}

static const char *cluster_key(void)
{
    const char *key = getenv("SLUICE_CLUSTER_KEY");
    return key && *key ? key : NULL;
}

static Topology topology_of(const Pb__Assignment *assignment, const Options *options)
{
    return (Topology){
        .model_folder = assignment->model_folder,
        .draft_folder = assignment->draft_folder,
        .tokenizer_folder = assignment->tokenizer_folder,
        .instance = assignment->instance,
        .instance_count = options_instance_count(options),
        .life = assignment->life,
        .rank = assignment->rank,
        .rank_count = options->tp_size,
        .device_index = assignment->device_index,
        .device_shares = assignment->device_shares,
        .host_shares = assignment->host_shares,
        .thread_count = assignment->thread_count,
        .front = address_of(assignment->front),
        .workers = address_of(assignment->workers),
        .peers = address_of(assignment->peers),
        .host = assignment->host,
        .machine = assignment->machine,
        .sibling_hosts = assignment->sibling_hosts,
        .sibling_count = assignment->n_sibling_hosts,
        .cluster_key = cluster_key(),
        .http_listener = assignment->http_listener,
        .supervisor = -1,
    };
}

/* NCCL refuses two ranks on one GPU unless it takes them for separate hosts. */
static void pose_as_own_host(const Topology *topology)
{
    char host[48];
    snprintf(host, sizeof host, "sluice-%d-%d", topology->instance, topology->rank);
    setenv("NCCL_HOSTID", host, true);
    if (topology->device_shares >= topology->rank_count * topology->instance_count)
        setenv("NCCL_SOCKET_IFNAME", "lo", false);
}

/* Overlapped kernels leave NCCL only so many SMs. */
static void confine_collectives(void)
{
    char blocks[16];
    snprintf(blocks, sizeof blocks, "%d", OVERLAP_COLLECTIVE_BLOCKS);
    setenv("NCCL_MAX_CTAS", blocks, false);
}

static bool run_worker(const Options *options, const Topology *topology, MpiJob *job, Error *error)
{
    Peers *peers = NULL;
    if (topology->rank_count > 1) {
        if (topology->device_shares > 1)
            pose_as_own_host(topology);
        if (options->enable_two_batch_overlap)
            confine_collectives();
        peers = job->world ? job->module->split(job->world, topology->instance, error)
                           : zmq_peers_create(topology, options->dist_timeout, error);
        if (!peers)
            return false;
    }
    bool ok = tp_worker_run(options, topology, peers);
    if (peers)
        peers->destroy(peers);
    /* Leaving MPI waits for all ranks, which after a failure would be for ever. */
    if (ok && job->world)
        job->world->destroy(job->world);
    return ok;
}

static bool run_role(const Pb__Assignment *assignment, const Options *options, MpiJob *job, Error *error)
{
    Topology topology = topology_of(assignment, options);
    if (assignment->role == PB__ASSIGNMENT__ROLE__WORKER)
        return run_worker(options, &topology, job, error);
    if (assignment->role == PB__ASSIGNMENT__ROLE__SCHEDULER)
        return scheduler_proc_run(options, &topology, error);
    topology.supervisor = CHANNEL;
    return tokenizer_proc_run(options, &topology, error);
}

static bool carry_out(const char *name, const Pb__Assignment *assignment, MpiJob *job, Error *error)
{
    Options options;
    Text config_text = text_of(assignment->config_text ? assignment->config_text : "");
    bool ok = options_parse_again(&options, (int)assignment->n_arguments, assignment->arguments, config_text, error);
    if (ok) {
        options.port = assignment->http_port;
        options.random_seed = assignment->random_seed;
        log_start(name, options_log_level(&options));
        ok = run_role(assignment, &options, job, error);
    }
    options_release(&options);
    return ok;
}

int role_main(const char *name)
{
    set_short_title(name);
    log_start(name, LOG_LEVEL_INFO);
    Arena arena = {0};
    MpiJob job = {0};
    Error error = {0}; /* a worker logs its own */
    const Pb__Assignment *assignment = receive_assignment(&job, &arena, &error);
    bool ok = assignment && carry_out(name, assignment, &job, &error);
    if (!ok && error.kind != ERROR_NONE)
        log_error("%s", error.message);
    arena_release(&arena);
    return ok ? EXIT_SUCCESS : EXIT_FAILURE;
}
