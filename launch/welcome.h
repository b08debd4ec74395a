/* What the user is told once the server is ready. */
#pragma once

#include "common/options.h"
#include "proto/launch.pb-c.h"

/* The descriptor that SLUICE_READY_FD names, or -1. Processes started from now on inherit neither. */
int welcome_take_ready_descriptor(void);

/* Logs the line that SGLang's scripts wait for, and prints a `curl` command that suits the model. Then writes the
 * server's URL and a newline to `ready_descriptor`, if there is one, and closes it. */
void welcome_print(const Options *options, const Pb__Assignment *assignment, int ready_descriptor);
