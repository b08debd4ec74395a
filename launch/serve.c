#include "launch/serve.h"

#include <sys/resource.h>
#include <unistd.h>

#include "common/arithmetic.h"
#include "common/clock.h"
#include "common/memory.h"
#include "launch/draft_folder.h"
#include "launch/facts.h"
#include "launch/handshake.h"
#include "launch/hub/hub.h"
#include "launch/machine.h"
#include "launch/network.h"
#include "launch/plan.h"
#include "launch/socket_folder.h"
#include "launch/supervisor.h"
#include "launch/welcome.h"
#include "tp_worker/tp_worker.h"

#define TIMEOUT_SECONDS_MAX 1e9

typedef struct {
    const Options *options;
    Arena arena;
    Node node;
    Meeting meeting;
    Pb__Member member;
    Pb__Join join;
    Plan plan;
    Supervised supervised;
    int ready_descriptor;
} Launch;

static void prepare_process(const Options *options, const Node *node)
{
    char *name = node->count > 1 ? string_format("node-%d", node->rank) : string_copy("sluice");
    log_start(name, options_log_level(options));
    free(name);
    for (size_t i = 0; node->rank == 0 && i < options->notice_count; i++)
        log_warning("%s", options->notices[i]);

    supervisor_exit_on_signals();
    struct rlimit descriptors;
    if (getrlimit(RLIMIT_NOFILE, &descriptors) == 0)
        setrlimit(RLIMIT_NOFILE, &(struct rlimit){descriptors.rlim_max, descriptors.rlim_max});
    if (node->kill_delay_seconds > 0)
        machine_undo_default_binding();
    machine_set_wait_policy(node->host_count * node->worker_count * MAX(options->cpu_threads, 1));
}

/* Under MPI a host has many nodes and one port, which is rank 0's. */
static bool open_http_port(Launch *launch, Error *error)
{
    const Options *options = launch->options;
    if (launch->node.uses_mpi && launch->node.rank != 0)
        return true;
    int listener = launch->plan.http_listener =
        network_listen(*options->host ? options->host : NULL, options->port, error);
    if (listener < 0)
        return error_prefix(error, error->kind == ERROR_UNAVAILABLE ? "--port" : "--host");
    launch->plan.common.http_port = network_port_of(listener);
    launch->supervised.probes = probe_server_start(listener, error);
    return launch->supervised.probes != NULL;
}

static bool resolve_model(Launch *launch, Error *error)
{
    const Options *options = launch->options;
    Pb__Assignment *common = &launch->plan.common;
    HubRequest model = {options->model_path, options->revision, options->download_dir,
                        .needs_weights = strcmp(options->load_format, "dummy") != 0};
    if (!(common->model_folder = hub_resolve(&model, error)) ||
        !draft_folder_resolve(options, &common->draft_folder, error))
        return false;

    bool has_own_tokenizer = launch->node.rank == 0 && !options->skip_tokenizer_init && options->tokenizer_path &&
                             strcmp(options->tokenizer_path, options->model_path) != 0;
    HubRequest tokenizer = {.name = options->tokenizer_path, .download_dir = options->download_dir};
    common->tokenizer_folder = has_own_tokenizer ? hub_resolve(&tokenizer, error) : string_copy(common->model_folder);
    return common->tokenizer_folder && tp_worker_check(options, common->model_folder, error);
}

static bool open_listener(Launch *launch, bool needed, Pb__Listener **listener, Error *error)
{
    if (!needed)
        return true;
    int descriptor = network_listen(launch->meeting.listen_host, 0, error);
    if (descriptor < 0)
        return false;
    *listener = ARENA_NEW(&launch->arena, Pb__Listener);
    pb__listener__init(*listener);
    (*listener)->port = (uint32_t)network_port_of(descriptor);
    (*listener)->descriptor = descriptor;
    return true;
}

/* Only a worker starts MPI, so under MPI it has to run before the nodes can find each other. */
static bool start_mpi_worker(Launch *launch, Error *error)
{
    Pb__Assignment worker = PB__ASSIGNMENT__INIT;
    worker.role = PB__ASSIGNMENT__ROLE__WORKER;
    worker.rank = launch->node.rank;
    launch->supervised.child_count = 1;
    return child_start(&launch->supervised.children[0], &worker, launch->options->tp_size, error);
}

static bool find_other_nodes(Launch *launch, int64_t deadline_ns, Error *error)
{
    const Node *node = &launch->node;
    Child *mpi_worker = node->uses_mpi ? &launch->supervised.children[0] : NULL;
    if ((mpi_worker && !start_mpi_worker(launch, error)) ||
        !facts_gather(launch->options, launch->plan.common.model_folder, &launch->arena, &launch->join, error) ||
        !meeting_arrange(launch->options, node, mpi_worker, deadline_ns, &launch->arena, &launch->meeting, error))
        return false;
    if (node->rank == 0)
        log_info("Waiting for %d other node%s on port %d.", node->count - 1, node->count > 2 ? "s" : "",
                 launch->meeting.port);

    PlanListeners needs = plan_listeners(launch->options, node);
    launch->member.host = (char *)launch->meeting.own_host;
    return open_listener(launch, needs.front, &launch->member.front, error) &&
           open_listener(launch, needs.workers, &launch->member.workers, error) &&
           open_listener(launch, needs.peers, &launch->member.peers, error);
}

static bool agree_on_roster(Launch *launch, Error *error)
{
    double timeout_seconds = MIN(launch->options->dist_timeout, TIMEOUT_SECONDS_MAX);
    int64_t deadline_ns = clock_now_ns() + (int64_t)(timeout_seconds * NS_PER_SECOND);
    launch->member.host = "";
    launch->member.machine = machine_name(&launch->arena);
    launch->member.cores = machine_core_set();
    launch->join.member = &launch->member;
    if (launch->node.count > 1 && !find_other_nodes(launch, deadline_ns, error))
        return false;

    Cluster *cluster = launch->supervised.cluster = cluster_open(&launch->node, &launch->meeting, &launch->join, error);
    if (!cluster)
        return false;
    launch->plan.roster =
        handshake_run(cluster, launch->options, &launch->node, &launch->join, deadline_ns, &launch->arena, error);
    return launch->plan.roster != NULL;
}

static bool start_processes(Launch *launch, Error *error)
{
    Plan *plan = &launch->plan;
    Supervised *supervised = &launch->supervised;
    supervisor_hold_signals();
    if (plan_has_local_links(launch->options, &launch->node) &&
        !(plan->common.socket_folder = socket_folder_create(&launch->arena, error)))
        return false;
    plan->common.random_seed = plan->roster->random_seed;
    plan->core_count = machine_core_count();
    if (launch->node.rank == 0) {
        probe_server_stop(supervised->probes);
        supervised->probes = NULL;
    }

    Pb__Assignment *assignments;
    supervised->child_count = plan_assignments(plan, &launch->arena, &assignments);
    for (size_t i = 0; i < supervised->child_count; i++) {
        Child *child = &supervised->children[i];
        if ((!child->pid && !child_start(child, &assignments[i], launch->options->tp_size, error)) ||
            !child_assign(child, &assignments[i], error))
            return false;
    }
    supervised->assignments = assignments;
    if (launch->member.front)
        close(launch->member.front->descriptor);
    if (launch->node.rank == 0) {
        supervised->tokenizer = &supervised->children[supervised->child_count - 1];
        close(plan->http_listener);
    }
    return true;
}

static void announce(void *context)
{
    const Launch *launch = context;
    if (launch->node.rank == 0)
        welcome_print(launch->options, &launch->plan.common, launch->ready_descriptor);
    else if (!launch->node.uses_mpi)
        log_info("This node is ready. Node 0 serves the API.");
}

static bool run(Launch *launch, Error *error)
{
    prepare_process(launch->options, &launch->node);
    launch->ready_descriptor = welcome_take_ready_descriptor();
    launch->supervised.children = ARENA_ARRAY(&launch->arena, Child, plan_assignments_max(&launch->node));
    if (open_http_port(launch, error) && resolve_model(launch, error) && agree_on_roster(launch, error) &&
        start_processes(launch, error))
        return supervisor_run(&launch->supervised, error);

    if (launch->supervised.cluster)
        cluster_fail(launch->supervised.cluster, error->message);
    for (size_t i = 0; i < launch->supervised.child_count; i++)
        child_finish(&launch->supervised.children[i], 0);
    return false;
}

int serve(const Options *options, int count, char **arguments)
{
    Launch launch = {
        .options = options,
        .member = PB__MEMBER__INIT,
        .join = PB__JOIN__INIT,
        .plan = {options, &launch.node, &launch.meeting, .common = PB__ASSIGNMENT__INIT, .http_listener = -1},
        .supervised = {.options = options, .node = &launch.node, .on_ready = announce, .context = &launch},
    };
    launch.plan.common.n_arguments = (size_t)count;
    launch.plan.common.arguments = arguments;
    launch.plan.common.config_text = (char *)options->config_text.bytes;

    Error error;
    int status = EXIT_USAGE;
    if (node_locate(options, &launch.node, &error))
        status = run(&launch, &error) ? EXIT_SUCCESS : EXIT_FAILURE;
    socket_folder_remove(launch.plan.common.socket_folder);
    if (status != EXIT_SUCCESS)
        log_error("%s", error.message);

    cluster_close(launch.supervised.cluster);
    probe_server_stop(launch.supervised.probes);
    free(launch.plan.common.model_folder);
    free(launch.plan.common.tokenizer_folder);
    free(launch.plan.common.draft_folder);
    arena_release(&launch.arena);
    return status;
}
