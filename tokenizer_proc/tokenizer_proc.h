/* The tokenizer process: HTTP in, token ids to the schedulers, text out. */
#pragma once

#include "common/options.h"
#include "common/topology.h"

enum {
    TOKENIZER_DRAIN_SECONDS = 60,
};

/* Answers 503 until every instance is ready. On SIGTERM it takes no new work, finishes what it has, tells the
 * schedulers to shut down and returns true. On SIGQUIT, the launcher's word that another process has died, it fails
 * every open request and returns false. */
bool tokenizer_proc_run(const Options *options, const Topology *topology, Error *error);
