/* Ends a process whose supervisor has died, whatever its other threads are stuck in. */
#pragma once

#include "common/error.h"

/* Watches the channel to the supervisor from a thread, which inherits the caller's blocked signals. */
bool lifeline_start(int channel, Error *error);

/* From now on, the supervisor's death also removes `socket_folder` (or nothing, if NULL). A process that `has_clients`
 * is sent SIGQUIT first, and has a moment to tell them. */
void lifeline_set_duties(const char *socket_folder, bool has_clients);
