#include "launch/cluster.h"

#include <stdio.h>
#include <unistd.h>

#include "common/arithmetic.h"
#include "common/clock.h"
#include "common/memory.h"
#include "launch/network.h"
#include "proto/message.h"

#define HEARTBEAT_NS NS_PER_SECOND

enum {
    /* A link answers only the first peer that claims a number. So a node's number is its rank with a random ticket, and
     * two nodes that claim one rank can both be told. */
    TICKETS_PER_RANK = 256,
    LOSS_POLL_MICROSECONDS = 10000,
};

typedef struct {
    Contact contact;
    int32_t peer;
    int64_t heard_ns;
    Arena introduction; /* holds its join or its roster */
    Arena news;         /* holds its instances */
} Peer;

struct Cluster {
    const Node *node;
    Link *link; /* NULL for a lone node */
    ARRAY(Peer) peers;
    Pb__NodeReport report;
    char reason[sizeof((Error *)NULL)->message];
    int64_t next_heartbeat_ns;
};

/* A send that fails is no news: cluster_exchange finds out why. */
static void tell(Cluster *cluster, int32_t peer, const Pb__NodeReport *report)
{
    link_send(cluster->link, peer, &report->base, &(Error){0});
}

static void tell_all(Cluster *cluster)
{
    for (size_t i = 0; i < cluster->peers.count; i++)
        tell(cluster, cluster->peers.items[i].peer, &cluster->report);
    cluster->next_heartbeat_ns = clock_now_ns() + HEARTBEAT_NS;
}

static Link *open_link(const Node *node, const Meeting *meeting, Error *error)
{
    Arena arena = {0};
    const char *address = network_format_address(meeting->host, meeting->port, &arena);
    Address door = {arena_format(&arena, "tcp://%s", address), meeting->listener, meeting->secret};
    uint8_t ticket;
    CHECK(getentropy(&ticket, sizeof ticket) == 0);
    Link *link = node->rank == 0 ? link_bind(&door, NODES_MAX * TICKETS_PER_RANK, error)
                                 : link_connect(&door, node->rank * TICKETS_PER_RANK + ticket, error);
    arena_release(&arena);
    return link;
}

Cluster *cluster_open(const Node *node, const Meeting *meeting, Pb__Join *join, Error *error)
{
    Link *link = NULL;
    if (node->count > 1 && !(link = open_link(node, meeting, error)))
        return NULL;
    Cluster *cluster = NEW(Cluster);
    *cluster = (Cluster){.node = node, .link = link, .report = PB__NODE_REPORT__INIT};
    if (node->rank != 0) {
        Pb__NodeReport first = cluster->report;
        first.join = join;
        tell(cluster, LINK_BINDER, &first);
    }
    return cluster;
}

void cluster_close(Cluster *cluster)
{
    if (!cluster)
        return;
    link_close(cluster->link);
    for (size_t i = 0; i < cluster->peers.count; i++) {
        arena_release(&cluster->peers.items[i].introduction);
        arena_release(&cluster->peers.items[i].news);
    }
    free(cluster->peers.items);
    free(cluster);
}

NodeState cluster_own_state(const Cluster *cluster)
{
    return cluster->report.state;
}

void cluster_advance(Cluster *cluster, NodeState state)
{
    if (state <= cluster->report.state)
        return;
    cluster->report.state = state;
    tell_all(cluster);
}

void cluster_start(Cluster *cluster, Pb__Roster *roster)
{
    cluster->report.roster = roster;
    cluster_advance(cluster, NODE_STATE(STARTING));
    cluster->report.roster = NULL;
}

void cluster_fail(Cluster *cluster, const char *reason)
{
    snprintf(cluster->reason, sizeof cluster->reason, "%s", reason);
    cluster->report.reason = cluster->reason;
    cluster_advance(cluster, NODE_STATE(FAILED));
}

void cluster_report_instances(Cluster *cluster, Pb__InstanceReport **instances, size_t count)
{
    cluster->report.instances = instances;
    cluster->report.n_instances = count;
    if (count)
        tell_all(cluster);
}

void cluster_wait(Cluster *cluster, int descriptor, int64_t deadline_ns)
{
    int64_t until_ns = cluster->link ? MIN(deadline_ns, cluster->next_heartbeat_ns) : deadline_ns;
    int64_t left_ns = until_ns - clock_now_ns();
    link_wait(&cluster->link, cluster->link ? 1 : 0, descriptor, MAX(left_ns, 0));
}

static Peer *find_peer(Cluster *cluster, int32_t number)
{
    for (size_t i = 0; i < cluster->peers.count; i++)
        if (cluster->peers.items[i].peer == number)
            return &cluster->peers.items[i];
    return NULL;
}

static void turn_away(Cluster *cluster, int32_t number)
{
    Pb__NodeReport refusal = PB__NODE_REPORT__INIT;
    refusal.state = NODE_STATE(FAILED);
    refusal.reason = string_format("A node with --node-rank %d came after the deployment had started without it.",
                                   number / TICKETS_PER_RANK);
    log_warning("%s", refusal.reason);
    tell(cluster, number, &refusal);
    free(refusal.reason);
}

/* Returns NULL for a sender that is not let in. */
static Peer *admit(Cluster *cluster, int32_t number, const Pb__NodeReport *report)
{
    bool is_leader = number == LINK_BINDER;
    if (!is_leader && (!report->join || cluster->peers.count == NODES_MAX))
        return NULL;
    NodeState state = cluster->report.state;
    if (!is_leader && state != NODE_STATE(JOINING) && state != NODE_STATE(FAILED)) {
        turn_away(cluster, number);
        return NULL;
    }
    array_push(&cluster->peers, (Peer){.contact.rank = is_leader ? 0 : number / TICKETS_PER_RANK, .peer = number});
    tell(cluster, number, &cluster->report);
    return &cluster->peers.items[cluster->peers.count - 1];
}

static void keep_instances(Peer *peer, const Pb__NodeReport *report)
{
    arena_reset(&peer->news);
    Pb__InstanceReport **copies = ARENA_ARRAY(&peer->news, Pb__InstanceReport *, report->n_instances);
    for (size_t i = 0; i < report->n_instances; i++)
        copies[i] = message_copy(&peer->news, &report->instances[i]->base);
    peer->contact.instances = copies;
    peer->contact.instance_count = report->n_instances;
}

/* Takes over `arena` if the report has parts to keep. */
static bool take_report(Peer *peer, const Pb__NodeReport *report, Arena *arena, Error *error)
{
    Contact *contact = &peer->contact;
    peer->heard_ns = clock_now_ns();
    contact->state = MAX(contact->state, MIN(report->state, NODE_STATE(FAILED)));
    keep_instances(peer, report);
    if ((report->join || report->roster) && !contact->join && !contact->roster) {
        contact->join = report->join;
        contact->roster = report->roster;
        peer->introduction = *arena;
        *arena = (Arena){0};
    }
    if (contact->state != NODE_STATE(FAILED))
        return true;
    return error_set(error, ERROR_UNAVAILABLE, "Node %d reports: %s", contact->rank,
                     report->reason ? report->reason : "It has failed.");
}

static bool read_reports(Cluster *cluster, Error *error)
{
    Arena arena = {0};
    bool ok = true;
    for (LinkStatus status = LINK_RECEIVED; ok && status != LINK_EMPTY; arena_reset(&arena)) {
        ProtobufCMessage *message;
        int32_t number;
        status = link_receive(cluster->link, &pb__node_report__descriptor, &arena, &message, &number, error);
        if (status == LINK_FAILED && error->kind == ERROR_SYSTEM)
            ok = false;
        else if (status == LINK_FAILED)
            log_warning("Ignoring a message: %s", error->message);
        if (status != LINK_RECEIVED)
            continue;
        const Pb__NodeReport *report = (const Pb__NodeReport *)message;
        Peer *peer = find_peer(cluster, number);
        if (peer || (peer = admit(cluster, number, report)))
            ok = take_report(peer, report, &arena, error);
    }
    arena_release(&arena);
    return ok;
}

static bool check_alive(Cluster *cluster, size_t index, Error *error)
{
    const Peer *peer = &cluster->peers.items[index];
    if (peer->contact.state >= NODE_STATE(STOPPED))
        return true;
    if (clock_seconds_since(peer->heard_ns) > CLUSTER_SILENCE_SECONDS)
        return error_set(error, ERROR_UNAVAILABLE, "Node %d has sent no heartbeat for %d s.", peer->contact.rank,
                         CLUSTER_SILENCE_SECONDS);
    if (!link_is_lost(cluster->link, peer->peer))
        return true;
    /* Its last words may have come since the reports were read. */
    if (!read_reports(cluster, error))
        return false;
    const Contact *contact = cluster_contact(cluster, index);
    return contact->state == NODE_STATE(STOPPED) ||
           error_set(error, ERROR_UNAVAILABLE, "The supervisor of node %d has died or been cut off.", contact->rank);
}

bool cluster_exchange(Cluster *cluster, Error *error)
{
    if (!cluster->link)
        return true;
    if (clock_now_ns() >= cluster->next_heartbeat_ns)
        tell_all(cluster);
    if (!read_reports(cluster, error))
        return false;
    for (size_t i = 0; i < cluster->peers.count; i++)
        if (!check_alive(cluster, i, error))
            return false;
    return true;
}

void cluster_outlast_node_0(Cluster *cluster, int64_t deadline_ns)
{
    while (!link_is_lost(cluster->link, LINK_BINDER) && clock_now_ns() < deadline_ns)
        usleep(LOSS_POLL_MICROSECONDS);
}

size_t cluster_contact_count(const Cluster *cluster)
{
    return cluster->peers.count;
}

const Contact *cluster_contact(const Cluster *cluster, size_t index)
{
    return &cluster->peers.items[index].contact;
}
