/* The scheduler process: it decides every step of one instance, for all its ranks. */
#pragma once

#include "common/options.h"
#include "common/topology.h"

/* Returns true when told to shut down, and false when the instance cannot go on. */
bool scheduler_proc_run(const Options *options, const Topology *topology, Error *error);
