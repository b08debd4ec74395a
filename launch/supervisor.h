/* Watches a node's processes and the other nodes, from their start until all have ended. It never touches CUDA or a
 * request.
 *
 * SIGTERM, SIGINT, SIGUSR1 or SIGHUP, on any node, drains the whole deployment; a second SIGINT cuts that short. The
 * death of a scheduler or a worker restarts its instance (restarts.h). Any other ends all processes, on every node. */
#pragma once

#include "common/options.h"
#include "launch/child.h"
#include "launch/cluster.h"
#include "launch/probe_server.h"

typedef struct {
    const Options *options;
    const Node *node;
    Cluster *cluster;
    Child *children;
    Pb__Assignment *assignments; /* for each child; their listeners stay open, for restarts */
    size_t child_count;
    Child *tokenizer;    /* among the children on node 0; otherwise NULL */
    ProbeServer *probes; /* or NULL */
    void (*on_ready)(void *context);
    void *context;
} Supervised;

/* Until supervisor_hold_signals, a signal to stop ends the process at once: there is nothing to drain or remove. */
void supervisor_exit_on_signals(void);
/* From here on, they wait for supervisor_run. */
void supervisor_hold_signals(void);

/* Returns true after an orderly stop. Either way the other nodes have been told, and no child is left. */
bool supervisor_run(const Supervised *supervised, Error *error);
