/* The reports that a supervisor is sent by other nodes, from the handshake through restarts. It has no processes. */
#include "common/arithmetic.h"
#include "common/clock.h"
#include "launch/handshake.h"
#include "launch/plan.h"
#include "launch/restarts.h"
#include "proto/message.h"
#include "tests/fuzz/arbitrary.h"
#include "tests/fuzz/fuzz.h"
#include "tests/fuzz/stand_in.h"

enum {
    NODES = 3,
    TICKETS = 256, /* a node's number is its rank times this, and then any ticket */
    INSTANCES = 2,
};

/* What all the other nodes are to this one. */
struct Link {
    Text input;
    Arena arena;
    const Options *options;
    Node node;
    Pb__Join joins[NODES];
    Pb__Member *members[NODES];
    Pb__NodeReport *last_sent;
};

/* link_bind and link_connect are given nothing that leads to it. */
static Link network;

STAND_IN(link_bind);
STAND_IN(link_connect);
STAND_IN(link_close);
STAND_IN(link_send);
STAND_IN(link_receive);
STAND_IN(link_wait);
STAND_IN(link_is_lost);

Link *fake_link_bind(const Address *address, int32_t peer_count, Error *error)
{
    (void)address, (void)error;
    CHECK(peer_count == NODES_MAX * TICKETS);
    return &network;
}

Link *fake_link_connect(const Address *address, int32_t own_number, Error *error)
{
    (void)address, (void)own_number, (void)error;
    return &network;
}

void fake_link_close(Link *link)
{
    arena_release(&link->arena);
}

bool fake_link_send(Link *link, int32_t peer, const ProtobufCMessage *message, Error *error)
{
    (void)peer, (void)error;
    link->last_sent = message_copy(&link->arena, message);
    return true;
}

/* That of a node which agrees with this one and keeps up with it, or is a step ahead in a restart. */
static Pb__NodeReport make_sound_report(Link *link, int32_t rank)
{
    Pb__NodeReport report = PB__NODE_REPORT__INIT;
    if (link->last_sent)
        report = *(Pb__NodeReport *)message_copy(&link->arena, &link->last_sent->base);
    for (size_t i = 0; i < report.n_instances; i++)
        report.instances[i]->life += arbitrary_byte(&link->input) % 2;
    report.join = rank ? &link->joins[rank] : NULL;
    report.roster = rank ? NULL : arbitrary_message(&(Text){0}, &pb__roster__descriptor, &link->arena);
    if (report.roster) {
        report.roster->members = link->members;
        report.roster->n_members = NODES;
    }
    return report;
}

LinkStatus fake_link_receive(Link *link, const ProtobufCMessageDescriptor *type, Arena *arena,
                             ProtobufCMessage **message, int32_t *peer, Error *error)
{
    (void)error;
    int kind = arbitrary_byte(&link->input) % 8;
    if (kind == 0)
        return LINK_EMPTY;
    int32_t rank = link->node.rank ? 0 : 1 + kind % (NODES - 1);
    *peer = link->node.rank ? LINK_BINDER : rank * TICKETS;
    if (kind == 7 && *peer != LINK_BINDER)
        *peer = arbitrary_byte(&link->input) * 1021;
    Pb__NodeReport sound = make_sound_report(link, rank);
    *message =
        kind == 6 ? arbitrary_message(&link->input, type, arena) : arbitrary_variant(&link->input, &sound.base, arena);
    return LINK_RECEIVED;
}

bool fake_link_wait(Link *const *links, size_t count, int descriptor, int64_t timeout_ns)
{
    (void)links, (void)count, (void)descriptor;
    fake_clock_advance(MAX(timeout_ns, NS_PER_MS));
    return false;
}

bool fake_link_is_lost(Link *link, int32_t peer)
{
    (void)peer;
    return arbitrary_byte(&link->input) == UINT8_MAX;
}

static Pb__Listener *listener_if(bool is_needed, Arena *arena)
{
    return is_needed ? arbitrary_message(&TEXT("\1"), &pb__listener__descriptor, arena) : NULL;
}

static void describe_nodes(Link *link)
{
    Arena *arena = &link->arena;
    Pb__Build build = link_build();
    Pb__Fact *fact = arbitrary_message(&(Text){0}, &pb__fact__descriptor, arena);
    for (Node node = {0, NODES, .worker_count = link->node.worker_count}; node.rank < NODES; node.rank++) {
        PlanListeners needs = plan_listeners(link->options, &node);
        Pb__Member *member = link->members[node.rank] = arbitrary_message(&(Text){0}, &pb__member__descriptor, arena);
        member->host = "";
        member->front = listener_if(needs.front, arena);
        member->workers = listener_if(needs.workers, arena);
        member->peers = listener_if(needs.peers, arena);
        Pb__Join *join = &link->joins[node.rank];
        pb__join__init(join);
        join->build = message_copy(arena, &build.base);
        join->member = member;
        join->facts = arena_copy(arena, &fact, sizeof fact);
        join->n_facts = 1;
    }
}

static void plan_processes(Link *link, const Meeting *meeting, const Pb__Roster *roster)
{
    Plan plan = {link->options, &link->node, meeting, roster, PB__ASSIGNMENT__INIT, .core_count = 1};
    plan.common.model_folder = plan.common.tokenizer_folder = plan.common.socket_folder = "folder";
    Pb__Assignment *assignments;
    size_t count = plan_assignments(&plan, &link->arena, &assignments);
    CHECK(count <= plan_assignments_max(&link->node));
    for (size_t i = 0; i < count; i++)
        message_copy(&link->arena, &assignments[i].base);
}

static bool take_own_news(Link *link, Restarts *restarts, Error *error)
{
    int kind = arbitrary_byte(&link->input) % 4;
    int32_t instance = arbitrary_byte(&link->input) % INSTANCES, life = arbitrary_byte(&link->input) % 4;
    *error = (Error){ERROR_SYSTEM, "A process has ended."};
    if (kind == 1)
        return restarts_take_death(restarts, &(Child){.instance = instance}, error);
    return kind == 0 || link->node.rank != 0 ||
           restarts_take_notice(restarts,
                                &(Notice){kind == 2 ? NOTICE_FAULT : NOTICE_RECOVERED, instance, life, *error}, error);
}

static void supervise(Link *link, Cluster *cluster)
{
    Child tokenizer = {.pid = -1, .channel = -1}; /* it is not among the children, so nothing signals it */
    Supervised supervised = {link->options, &link->node, cluster, .tokenizer = link->node.rank ? NULL : &tokenizer};
    Restarts *restarts = restarts_create(&supervised);
    restarts_allow(restarts);
    cluster_advance(cluster, NODE_STATE(SERVING));
    Error error;
    while (link->input.length && take_own_news(link, restarts, &error) && cluster_exchange(cluster, &error) &&
           restarts_advance(restarts, &error))
        cluster_wait(cluster, -1, restarts_deadline_ns(restarts));
    restarts_destroy(restarts);
}

/* Two instances of three ranks lie across three nodes. The first byte says which node this is. */
void fuzz_supervisors(Text input)
{
    Error error;
    Options options;
    CHECK(options_parse(&options, 3, (char *[]){"--tp=3", "--dp=2", "--random-seed=1"}, &error));
    options.dist_timeout = 10;
    Node node = {arbitrary_byte(&input) % NODES, NODES, .worker_count = 2, .host_count = 1};
    network = (Link){input, .options = &options, .node = node};
    describe_nodes(&network);
    fake_clock_start();

    Meeting meeting = {.host = "host"};
    Pb__Join *join = &network.joins[node.rank];
    Cluster *cluster = cluster_open(&node, &meeting, join, &error);
    int64_t deadline_ns = clock_now_ns() + (int64_t)options.dist_timeout * NS_PER_SECOND;
    const Pb__Roster *roster = handshake_run(cluster, &options, &node, join, deadline_ns, &network.arena, &error);
    if (roster) {
        plan_processes(&network, &meeting, roster);
        supervise(&network, cluster);
    }
    cluster_close(cluster);
    fake_clock_stop();
    options_release(&options);
}
