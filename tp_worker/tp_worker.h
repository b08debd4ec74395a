/* A worker process: one rank's weights, KV pool and device. It holds no policy, and does what its scheduler says. */
#pragma once

#include "common/options.h"
#include "common/peers.h"
#include "common/topology.h"

/* Checks what needs no device: the model's configuration, and that it can be split over options->tp_size ranks.
 * The launcher calls it before it starts any process. */
bool tp_worker_check(const Options *options, const char *model_folder, Error *error);

/* `peers` is NULL for a lone rank. Returns true when told to shut down. It logs a failure itself, before a teardown
 * that can hang behind a stuck collective. */
bool tp_worker_run(const Options *options, const Topology *topology, Peers *peers);
