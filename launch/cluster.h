/* A supervisor's contact with the others. Node 0 is in touch with every node, and the others with node 0 alone. Each
 * reports its state every second and whenever it changes, apart from NCCL, MPI and the steps. */
#pragma once

#include "launch/meeting.h"
#include "launch/node.h"
#include "proto/link.h"

#define NODE_STATE(name) PB__NODE_REPORT__STATE__##name
#define CLUSTER_SILENCE_SECONDS 5

typedef Pb__NodeReport__State NodeState;
typedef struct Cluster Cluster;

/* `join` goes to node 0 as the first report. A lone node's cluster has no contacts, and opens no socket. */
Cluster *cluster_open(const Node *node, const Meeting *meeting, Pb__Join *join, Error *error);
void cluster_close(Cluster *cluster);

NodeState cluster_own_state(const Cluster *cluster);
/* Tells the contacts, unless the node is at that state or beyond it. */
void cluster_advance(Cluster *cluster, NodeState state);
void cluster_start(Cluster *cluster, Pb__Roster *roster);
void cluster_fail(Cluster *cluster, const char *reason);
/* Tells the contacts, now and in every later report. The list is borrowed until the next call. */
void cluster_report_instances(Cluster *cluster, Pb__InstanceReport **instances, size_t count);

/* Waits for a report, input on `descriptor` (-1 for none), the deadline, or the time for a heartbeat. */
void cluster_wait(Cluster *cluster, int descriptor, int64_t deadline_ns);
/* Reads the reports that have come, and sends a heartbeat if one is due. Returns false when a contact has failed, has
 * left without a word or has fallen silent. */
bool cluster_exchange(Cluster *cluster, Error *error);

/* On a node other than 0: waits until node 0 has closed its side, or until the deadline. */
void cluster_outlast_node_0(Cluster *cluster, int64_t deadline_ns);

typedef struct {
    int32_t rank;
    NodeState state;
    const Pb__Join *join;                 /* of a node other than 0 */
    const Pb__Roster *roster;             /* of node 0, once it has sent one */
    Pb__InstanceReport *const *instances; /* from its last report */
    size_t instance_count;
} Contact;

/* The nodes heard from, in the order of their first reports. */
size_t cluster_contact_count(const Cluster *cluster);
const Contact *cluster_contact(const Cluster *cluster, size_t index);
