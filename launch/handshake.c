#include "launch/handshake.h"

#include <unistd.h>

#include "common/arithmetic.h"
#include "common/clock.h"
#include "launch/facts.h"
#include "launch/plan.h"

/* After a refusal, node 0 stays this long for nodes that have yet to hear it. */
#define LATECOMER_NS (30 * NS_PER_SECOND)

enum {
    DRAWN_SEED_LIMIT = 1 << 30,
};

typedef struct {
    Cluster *cluster;
    const Options *options;
    const Node *node;
    const Pb__Join *join;
    int64_t deadline_ns;
} Handshake;

static Pb__Roster *new_roster(const Handshake *handshake, Arena *arena)
{
    Pb__Roster *roster = ARENA_NEW(arena, Pb__Roster);
    pb__roster__init(roster);
    roster->n_members = (size_t)handshake->node->count;
    roster->members = ARENA_ARRAY(arena, Pb__Member *, roster->n_members);
    roster->members[0] = handshake->join->member;
    uint32_t drawn;
    CHECK(getentropy(&drawn, sizeof drawn) == 0);
    int64_t given = handshake->options->random_seed;
    roster->random_seed = given >= 0 ? given : drawn % DRAWN_SEED_LIMIT;
    return roster;
}

static bool enrol(const Handshake *handshake, const Contact *contact, Pb__Roster *roster, Error *error)
{
    if (!facts_compare(handshake->join, contact->join, contact->rank, error) ||
        !plan_check_member(handshake->options, handshake->node, contact->rank, contact->join->member, error))
        return false;
    if (roster->members[contact->rank])
        return error_set(error, ERROR_BAD_REQUEST, "Two nodes were started with --node-rank %d.", contact->rank);
    roster->members[contact->rank] = contact->join->member;
    return true;
}

static bool name_missing(const Handshake *handshake, const Pb__Roster *roster, Error *error)
{
    TextBuffer ranks = {0};
    size_t count = 0;
    for (size_t rank = 0; rank < roster->n_members; rank++)
        if (!roster->members[rank])
            text_buffer_format(&ranks, "%s%zu", count++ ? ", " : "", rank);
    error_write(error, ERROR_UNAVAILABLE, "Node%s %.800s did not join within %g s (--dist-timeout).",
                count > 1 ? "s" : "", text_buffer_view(&ranks).bytes, handshake->options->dist_timeout);
    text_buffer_release(&ranks);
    return false;
}

static bool all_have_come(const Handshake *handshake)
{
    return cluster_contact_count(handshake->cluster) >= (size_t)handshake->node->count - 1;
}

static bool gather(const Handshake *handshake, Pb__Roster *roster, Error *error)
{
    for (size_t enrolled = 0;; cluster_wait(handshake->cluster, -1, handshake->deadline_ns)) {
        if (!cluster_exchange(handshake->cluster, error))
            return false;
        for (; enrolled < cluster_contact_count(handshake->cluster); enrolled++)
            if (!enrol(handshake, cluster_contact(handshake->cluster, enrolled), roster, error))
                return false;
        if (all_have_come(handshake))
            return true;
        if (clock_now_ns() >= handshake->deadline_ns)
            return name_missing(handshake, roster, error);
    }
}

static void refuse(const Handshake *handshake, const Error *reason)
{
    cluster_fail(handshake->cluster, reason->message);
    int64_t latest_ns = clock_now_ns() + LATECOMER_NS;
    int64_t deadline_ns = MIN(handshake->deadline_ns, latest_ns);
    if (!all_have_come(handshake) && clock_now_ns() < deadline_ns)
        log_warning("%s Waiting to tell the nodes that have yet to come.", reason->message);
    while (!all_have_come(handshake) && clock_now_ns() < deadline_ns) {
        cluster_wait(handshake->cluster, -1, deadline_ns);
        cluster_exchange(handshake->cluster, &(Error){0});
    }
}

static const Pb__Roster *lead(const Handshake *handshake, Arena *arena, Error *error)
{
    Pb__Roster *roster = new_roster(handshake, arena);
    if (!gather(handshake, roster, error)) {
        refuse(handshake, error);
        return NULL;
    }
    cluster_start(handshake->cluster, roster);
    return roster;
}

static bool check_roster(const Handshake *handshake, const Pb__Roster *roster, Error *error)
{
    if (roster->n_members != (size_t)handshake->node->count)
        return error_set(error, ERROR_BAD_REQUEST, "Node 0 sent a roster of %zu nodes, not %d.", roster->n_members,
                         handshake->node->count);
    for (int32_t rank = 0; rank < handshake->node->count; rank++)
        if (!plan_check_member(handshake->options, handshake->node, rank, roster->members[rank], error))
            return false;
    return true;
}

/* Once node 0 answers, the deadline is its to keep, since only it knows who is missing. */
static bool await_roster(const Handshake *handshake, const Pb__Roster **roster, Error *error)
{
    int64_t start_ns = clock_now_ns();
    while (cluster_exchange(handshake->cluster, error)) {
        if (cluster_contact_count(handshake->cluster) > 0) {
            const Contact *leader = cluster_contact(handshake->cluster, 0);
            if ((*roster = leader->roster))
                return true;
            if (leader->state != NODE_STATE(JOINING))
                return error_set(error, ERROR_BAD_REQUEST, "Node 0 started without sending a roster.");
        } else if (clock_seconds_since(start_ns) > CLUSTER_SILENCE_SECONDS) {
            return error_set(error, ERROR_BAD_REQUEST,
                             "Node 0's address takes connections, but does not let node %d in. Either "
                             "SLUICE_CLUSTER_KEY differs between them, or another program has that port.",
                             handshake->node->rank);
        }
        cluster_wait(handshake->cluster, -1, INT64_MAX);
    }
    return false;
}

static const Pb__Roster *follow(const Handshake *handshake, Error *error)
{
    const Pb__Roster *roster = NULL;
    if (!await_roster(handshake, &roster, error) || !check_roster(handshake, roster, error))
        return NULL;
    /* Descriptors are taken from this node's own entry, never from the copy that came back. */
    roster->members[handshake->node->rank] = handshake->join->member;
    cluster_advance(handshake->cluster, NODE_STATE(STARTING));
    return roster;
}

const Pb__Roster *handshake_run(Cluster *cluster, const Options *options, const Node *node, const Pb__Join *join,
                                int64_t deadline_ns, Arena *arena, Error *error)
{
    Handshake handshake = {cluster, options, node, join, deadline_ns};
    return node->rank == 0 ? lead(&handshake, arena, error) : follow(&handshake, error);
}
