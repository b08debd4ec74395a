#include "launch/plan.h"

#include "common/arithmetic.h"
#include "launch/network.h"

static int32_t node_of(const Node *node, int32_t worker)
{
    return worker / node->worker_count;
}

static bool spans_nodes(const Options *options, const Node *node, int32_t instance)
{
    int32_t first = instance * options->tp_size;
    return node_of(node, first) != node_of(node, first + options->tp_size - 1);
}

static bool has_remote_scheduler(const Options *options, const Node *node)
{
    return node_of(node, (options_instance_count(options) - 1) * options->tp_size) != 0;
}

PlanListeners plan_listeners(const Options *options, const Node *node)
{
    int32_t last_instance = (node_first_worker(node) + node->worker_count - 1) / options->tp_size;
    bool leads = node_of(node, last_instance * options->tp_size) == node->rank;
    bool workers = leads && spans_nodes(options, node, last_instance);
    return (PlanListeners){
        .front = node->rank == 0 && has_remote_scheduler(options, node),
        .workers = workers,
        .peers = workers && !node->uses_mpi,
    };
}

bool plan_has_local_links(const Options *options, const Node *node)
{
    return node->worker_count >= options->tp_size || (node->rank == 0 && !has_remote_scheduler(options, node));
}

static bool listens_if(bool needed, const Pb__Listener *listener)
{
    return needed ? listener && listener->port >= 1 && listener->port <= UINT16_MAX : !listener;
}

bool plan_check_member(const Options *options, const Node *node, int32_t rank, const Pb__Member *member, Error *error)
{
    Node theirs = *node;
    theirs.rank = rank;
    PlanListeners needs = plan_listeners(options, &theirs);
    if (rank < node->count && (!*member->host || network_is_numeric(member->host)) &&
        listens_if(needs.front, member->front) && listens_if(needs.workers, member->workers) &&
        listens_if(needs.peers, member->peers))
        return true;
    return error_set(error, ERROR_BAD_REQUEST, "The address or the ports given for node %d are not valid.", rank);
}

/* `listener` belongs to node `owner`, and is NULL for a link within this node. */
static Pb__Endpoint *endpoint(const Plan *plan, int32_t owner, const Pb__Listener *listener, bool binds,
                              const char *socket_name, Arena *arena)
{
    Pb__Endpoint *result = ARENA_NEW(arena, Pb__Endpoint);
    pb__endpoint__init(result);
    if (!listener) {
        CHECK(plan->common.socket_folder);
        result->name = arena_format(arena, "ipc://%s/%s", plan->common.socket_folder, socket_name);
        return result;
    }
    const char *host = plan->roster->members[owner]->host;
    result->name = arena_format(
        arena, "tcp://%s", network_format_address(*host ? host : plan->meeting->host, (int32_t)listener->port, arena));
    result->listener = binds ? listener->descriptor : -1;
    result->secret = (char *)plan->meeting->secret;
    return result;
}

static Pb__Endpoint *front_endpoint(const Plan *plan, bool binds, Arena *arena)
{
    return endpoint(plan, 0, plan->roster->members[0]->front, binds, "front", arena);
}

static void connect_instance(const Plan *plan, Pb__Assignment *assignment, Arena *arena)
{
    int32_t instance = assignment->instance;
    int32_t owner = node_of(plan->node, instance * plan->options->tp_size);
    const Pb__Member *member = plan->roster->members[owner];
    bool spans = spans_nodes(plan->options, plan->node, instance);
    bool is_scheduler = assignment->role == PB__ASSIGNMENT__ROLE__SCHEDULER;

    assignment->workers = endpoint(plan, owner, spans ? member->workers : NULL, is_scheduler,
                                   arena_format(arena, "workers-%d", instance), arena);
    if (is_scheduler)
        assignment->front = front_endpoint(plan, false, arena);
    else if (!plan->node->uses_mpi)
        assignment->peers = endpoint(plan, owner, spans ? member->peers : NULL, assignment->rank == 0,
                                     arena_format(arena, "peers-%d", instance), arena);
}

static void share_machine(const Plan *plan, int32_t index, Pb__Assignment *assignment)
{
    const Options *options = plan->options;
    const Pb__Member *own = plan->roster->members[plan->node->rank];
    int32_t on_machine = 0;
    int32_t on_cores = 0;
    for (size_t i = 0; i < plan->roster->n_members; i++) {
        const Pb__Member *member = plan->roster->members[i];
        if (strcmp(member->machine, own->machine) == 0) {
            on_machine += plan->node->worker_count;
            on_cores += member->cores == own->cores ? plan->node->worker_count : 0;
        }
    }
    assignment->device_index = options->base_gpu_id + (plan->node->host_rank + index) * options->gpu_id_step;
    assignment->device_shares = options->gpu_id_step == 0 ? on_machine : 1;
    assignment->host_shares = on_machine;
    int32_t core_share = plan->core_count / MAX(on_cores, 1);
    assignment->thread_count = options->cpu_threads > 0 ? options->cpu_threads : MAX(core_share, 1);
}

static char *host_of(const Plan *plan, int32_t node_rank)
{
    char *host = plan->roster->members[node_rank]->host;
    return strcmp(host, plan->roster->members[0]->host) == 0 ? "" : host;
}

static void locate(const Plan *plan, Pb__Assignment *assignment, Arena *arena)
{
    assignment->host = host_of(plan, plan->node->rank);
    assignment->machine = plan->roster->members[plan->node->rank]->machine;
    if (assignment->role != PB__ASSIGNMENT__ROLE__SCHEDULER || assignment->instance != 0)
        return;
    assignment->n_sibling_hosts = (size_t)options_instance_count(plan->options) - 1;
    assignment->sibling_hosts = ARENA_ARRAY(arena, char *, assignment->n_sibling_hosts);
    for (int32_t i = 1; i < options_instance_count(plan->options); i++)
        assignment->sibling_hosts[i - 1] = host_of(plan, node_of(plan->node, i * plan->options->tp_size));
}

static Pb__Assignment instance_process(const Plan *plan, Pb__Assignment__Role role, int32_t index, Arena *arena)
{
    int32_t worker = node_first_worker(plan->node) + index;
    Pb__Assignment assignment = plan->common;
    assignment.role = role;
    assignment.instance = worker / plan->options->tp_size;
    assignment.rank = worker % plan->options->tp_size;
    connect_instance(plan, &assignment, arena);
    locate(plan, &assignment, arena);
    share_machine(plan, index, &assignment);
    return assignment;
}

size_t plan_assignments(const Plan *plan, Arena *arena, Pb__Assignment **assignments)
{
    const Node *node = plan->node;
    Pb__Assignment *list = *assignments = ARENA_ARRAY(arena, Pb__Assignment, plan_assignments_max(node));
    size_t count = 0;
    for (int32_t i = 0; i < node->worker_count; i++)
        list[count++] = instance_process(plan, PB__ASSIGNMENT__ROLE__WORKER, i, arena);
    for (int32_t i = 0; i < node->worker_count; i++)
        if (list[i].rank == 0)
            list[count++] = instance_process(plan, PB__ASSIGNMENT__ROLE__SCHEDULER, i, arena);
    if (node->rank == 0) {
        Pb__Assignment *tokenizer = &list[count++];
        *tokenizer = plan->common;
        tokenizer->role = PB__ASSIGNMENT__ROLE__TOKENIZER;
        tokenizer->front = front_endpoint(plan, true, arena);
        tokenizer->http_listener = plan->http_listener;
        share_machine(plan, 0, tokenizer);
    }
    return count;
}
