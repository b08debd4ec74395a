#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>

#include <cmocka.h>

#include "common/memory.h"
#include "launch/plan.h"

enum {
    WORKERS_MAX = 12,
    CORE_COUNT = 16,
};

/* What all nodes have planned. */
typedef struct {
    Options options;
    Arena arena;
    Pb__Roster roster;
    ARRAY(Pb__Assignment) processes;
} Deployment;

static Node node_at(const Options *options, int32_t rank, bool uses_mpi, int32_t nodes_per_machine)
{
    return (Node){.rank = rank,
                  .count = options->nnodes,
                  .worker_count = options->tp_size * options->dp_size / options->nnodes,
                  .uses_mpi = uses_mpi,
                  .host_rank = uses_mpi ? rank % nodes_per_machine : 0};
}

static Pb__Listener *listener_if(bool needed, uint32_t port, Arena *arena)
{
    Pb__Listener listener = {.port = port, .descriptor = (int32_t)port};
    return needed ? arena_copy(arena, &listener, sizeof listener) : NULL;
}

static void plan_all(Deployment *deployment, bool uses_mpi, int32_t nodes_per_machine)
{
    const Options *options = &deployment->options;
    Arena *arena = &deployment->arena;
    deployment->roster.n_members = (size_t)options->nnodes;
    deployment->roster.members = ARENA_ARRAY(arena, Pb__Member *, (size_t)options->nnodes);
    for (int32_t rank = 0; rank < options->nnodes; rank++) {
        Node node = node_at(options, rank, uses_mpi, nodes_per_machine);
        PlanListeners needs = plan_listeners(options, &node);
        Pb__Member *member = deployment->roster.members[rank] = ARENA_NEW(arena, Pb__Member);
        member->host = rank ? arena_format(arena, "fd00::%d", rank) : "";
        member->machine = arena_format(arena, "%d", rank / nodes_per_machine);
        member->front = listener_if(needs.front, 1, arena);
        member->workers = listener_if(needs.workers, 2, arena);
        member->peers = listener_if(needs.peers, 3, arena);
        assert_true(plan_check_member(options, &node, rank, member, &(Error){0}));
    }
    for (int32_t rank = 0; rank < options->nnodes; rank++) {
        Node node = node_at(options, rank, uses_mpi, nodes_per_machine);
        Meeting meeting = {.host = "10.0.0.1", .secret = "secret"};
        Plan plan = {options, &node, &meeting, &deployment->roster, PB__ASSIGNMENT__INIT, .core_count = CORE_COUNT};
        if (plan_has_local_links(options, &node))
            plan.common.socket_folder = arena_format(arena, "/node-%d", rank);
        Pb__Assignment *assignments;
        size_t count = plan_assignments(&plan, arena, &assignments);
        for (size_t i = 0; i < count; i++)
            array_push(&deployment->processes, assignments[i]);
    }
}

static void release(Deployment *deployment)
{
    free(deployment->processes.items);
    arena_release(&deployment->arena);
}

static const Pb__Assignment *only(const Deployment *deployment, Pb__Assignment__Role role, int32_t instance,
                                  int32_t rank)
{
    size_t found = 0;
    size_t count = 0;
    for (size_t i = 0; i < deployment->processes.count; i++) {
        const Pb__Assignment *process = &deployment->processes.items[i];
        if (process->role == role && process->instance == instance && process->rank == rank) {
            found = i;
            count++;
        }
    }
    assert_int_equal(count, 1);
    return &deployment->processes.items[found];
}

/* A socket's path holds its node's folder, so equal names also mean that a local link stays on one node. */
static void assert_linked(const Pb__Endpoint *binder, const Pb__Endpoint *connector)
{
    assert_string_equal(binder->name, connector->name);
    bool is_tcp = text_starts_with(text_of(binder->name), TEXT("tcp://"));
    assert_int_equal(binder->listener >= 0, is_tcp);
    assert_int_equal(connector->listener, -1);
    assert_int_equal(binder->secret && connector->secret, is_tcp);
}

static void check_layout(int32_t tp, int32_t dp, int32_t nodes, bool uses_mpi)
{
    Deployment deployment = {.options = {.tp_size = tp, .dp_size = dp, .nnodes = nodes}};
    plan_all(&deployment, uses_mpi, 1);
    assert_int_equal(deployment.processes.count, 1 + dp + tp * dp);
    const Pb__Assignment *tokenizer = only(&deployment, PB__ASSIGNMENT__ROLE__TOKENIZER, 0, 0);
    for (int32_t instance = 0; instance < dp; instance++) {
        const Pb__Assignment *scheduler = only(&deployment, PB__ASSIGNMENT__ROLE__SCHEDULER, instance, 0);
        const Pb__Assignment *first = only(&deployment, PB__ASSIGNMENT__ROLE__WORKER, instance, 0);
        assert_linked(tokenizer->front, scheduler->front);
        for (int32_t rank = 0; rank < tp; rank++) {
            const Pb__Assignment *worker = only(&deployment, PB__ASSIGNMENT__ROLE__WORKER, instance, rank);
            assert_linked(scheduler->workers, worker->workers);
            if (rank > 0 && !uses_mpi)
                assert_linked(first->peers, worker->peers);
        }
    }
    release(&deployment);
}

static void every_layout_has_each_process_once_and_linked(void **state)
{
    (void)state;
    for (int32_t tp = 1; tp <= WORKERS_MAX; tp++) {
        for (int32_t dp = 1; tp * dp <= WORKERS_MAX; dp++) {
            check_layout(tp, dp, tp * dp, true);
            for (int32_t nodes = 1; nodes <= tp * dp; nodes++)
                if (tp * dp % nodes == 0)
                    check_layout(tp, dp, nodes, false);
        }
    }
}

static void assert_shares(Options options, bool uses_mpi, int32_t nodes_per_machine, int32_t device_index,
                          int32_t device_shares, int32_t thread_count)
{
    Deployment deployment = {.options = options};
    plan_all(&deployment, uses_mpi, nodes_per_machine);
    const Pb__Assignment *last = only(&deployment, PB__ASSIGNMENT__ROLE__WORKER, 0, options.tp_size - 1);
    assert_int_equal(last->device_index, device_index);
    assert_int_equal(last->device_shares, device_shares);
    assert_int_equal(last->thread_count, thread_count);
    release(&deployment);
}

static void gpus_and_cores_are_shared_out_on_each_machine(void **state)
{
    (void)state;
    Options options = {.tp_size = 8, .dp_size = 1, .nnodes = 2, .base_gpu_id = 1, .gpu_id_step = 2};
    assert_shares(options, false, 1, 7, 1, 4);
    options.nnodes = 8;
    assert_shares(options, true, 4, 7, 1, 4);
    options.gpu_id_step = 0;
    assert_shares(options, true, 8, 1, 8, 2);
    options.cpu_threads = 5;
    assert_shares(options, true, 4, 1, 4, 5);
}

static void entries_from_the_network_are_checked(void **state)
{
    (void)state;
    Options options = {.tp_size = 2, .dp_size = 1, .nnodes = 2};
    Node node = node_at(&options, 1, false, 1);
    Pb__Listener good = {.port = 1};
    Pb__Listener bad = {.port = 65536};
    Error error;
    assert_true(
        plan_check_member(&options, &node, 0, &(Pb__Member){.host = "", .workers = &good, .peers = &good}, &error));
    assert_false(
        plan_check_member(&options, &node, 0, &(Pb__Member){.host = "", .workers = &good, .peers = &bad}, &error));
    assert_false(plan_check_member(&options, &node, 0, &(Pb__Member){.host = "", .workers = &good}, &error));
    assert_false(plan_check_member(&options, &node, 1, &(Pb__Member){.host = "eth0;10.0.0.1"}, &error));
    assert_false(plan_check_member(&options, &node, 2, &(Pb__Member){.host = ""}, &error));
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(every_layout_has_each_process_once_and_linked),
        cmocka_unit_test(gpus_and_cores_are_shared_out_on_each_machine),
        cmocka_unit_test(entries_from_the_network_are_checked),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
