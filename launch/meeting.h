/* Where the supervisors of a deployment meet: a port of node 0, and the secret that opens it. They come from
 * --dist-init-addr and SLUICE_CLUSTER_KEY, or under MPI from an invitation that node 0 makes up. */
#pragma once

#include "common/options.h"
#include "launch/child.h"
#include "launch/node.h"

typedef struct {
    const char *host; /* node 0, as a numeric address that this node reaches */
    int32_t port;
    const char *secret; /* or NULL */
    int listener;       /* node 0's; otherwise -1 */

    const char *own_host;    /* how other nodes reach this one; empty for the way they reach node 0 */
    const char *listen_host; /* where this node listens for them; NULL for every interface */
} Meeting;

/* Node 0 starts to listen, and the others wait until they can reach it. `mpi_worker` carries the invitation, and is
 * NULL without MPI. */
bool meeting_arrange(const Options *options, const Node *node, Child *mpi_worker, int64_t deadline_ns, Arena *arena,
                     Meeting *meeting, Error *error);
