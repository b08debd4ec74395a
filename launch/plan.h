/* Which processes a node runs, what share of its machine each takes, and how they reach each other.
 *
 * The tokenizer process runs on node 0, and each scheduler beside its rank 0. A link whose ends are all on one node is
 * a socket in that node's private folder; any other is TCP. */
#pragma once

#include "common/options.h"
#include "launch/meeting.h"
#include "launch/node.h"
#include "proto/launch.pb-c.h"

typedef struct {
    const Options *options;
    const Node *node;
    const Meeting *meeting;
    const Pb__Roster *roster;
    Pb__Assignment common; /* the fields that are the same for all of the node's processes */
    int http_listener;
    int32_t core_count;
} Plan;

typedef struct {
    bool front;
    bool workers;
    bool peers;
} PlanListeners;

/* The TCP ports that this node has to open, and to name in its entry of the roster. */
PlanListeners plan_listeners(const Options *options, const Node *node);

bool plan_has_local_links(const Options *options, const Node *node);

/* Checks a node's entry in the roster, which came over the network. */
bool plan_check_member(const Options *options, const Node *node, int32_t rank, const Pb__Member *member, Error *error);

/* The node's processes: its workers in order, then its schedulers, then on node 0 the tokenizer process. */
size_t plan_assignments(const Plan *plan, Arena *arena, Pb__Assignment **assignments);

static inline size_t plan_assignments_max(const Node *node)
{
    return 2 * (size_t)node->worker_count + 1;
}
