/* A `sluice serve` that a benchmark starts for itself. It ends with the benchmark, however that ends. */
#pragma once

#include <sys/types.h>

#include "bench/flags.h"
#include "common/text.h"

/* Empty when zeroed. */
typedef struct {
    pid_t process;
    TextBuffer url;
} OwnServer;

/* Returns once it serves, on a free port unless `flags` name one. Call own_server_finish either way. */
bool own_server_start(OwnServer *server, const Arguments *flags, Error *error);

/* Waits for it to end, after asking it to if `should_stop`. Fails unless it ends cleanly. */
bool own_server_finish(OwnServer *server, bool should_stop, Error *error);
