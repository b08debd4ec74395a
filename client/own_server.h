/* A `sluice serve` that a command starts for itself. It ends with the command, however that ends, and a Ctrl-C at the
 * terminal does not reach it. */
#pragma once

#include <sys/types.h>

#include "common/command_flags.h"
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
