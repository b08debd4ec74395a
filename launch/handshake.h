/* Before any process starts, every node joins node 0, which checks that they agree and hands out the roster. If they do
 * not, or one is missing at the deadline, every node that came fails with the same reason. */
#pragma once

#include "launch/cluster.h"

/* `join` is this node's, as given to cluster_open. The roster lives as long as `arena` and the cluster. */
const Pb__Roster *handshake_run(Cluster *cluster, const Options *options, const Node *node, const Pb__Join *join,
                                int64_t deadline_ns, Arena *arena, Error *error);
