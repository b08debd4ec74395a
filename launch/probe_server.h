/* Answers health probes where no tokenizer process does: on node 0 until that has started, and on the other nodes
 * throughout. It has a thread of its own. */
#pragma once

#include "common/error.h"

typedef struct ProbeServer ProbeServer;

/* It starts unhealthy. `listener` stays the caller's. */
ProbeServer *probe_server_start(int listener, Error *error);

/* Both do nothing to NULL. */
void probe_server_set_healthy(ProbeServer *server, bool healthy);
void probe_server_stop(ProbeServer *server);
