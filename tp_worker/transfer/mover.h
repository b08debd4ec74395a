/* The thread of a worker that serves its KV pages to decode ranks, or reads them from prefill ranks. It takes its
 * orders straight from the scheduler and copies beside the backend's queue, so it shares nothing with the steps but the
 * pool.
 */
#pragma once

#include "proto/fact_list.h"
#include "tp_worker/transfer/dock.h"

typedef struct Mover Mover;

/* Takes over `map`, even on failure. The facts go into its hello. */
Mover *mover_start(const Options *options, const Topology *topology, Backend *backend, KvMap map, const FactList *facts,
                   Error *error);
/* Call before the backend is destroyed. */
void mover_stop(Mover *mover);
