/* `sluice serve`: one node's part of a deployment, from the flags to the end of its last process. */
#pragma once

#include "common/command_flags.h"
#include "common/options.h"

/* `arguments` are those that `options` was parsed from. Returns the exit status. */
int serve(const Options *options, int count, char **arguments);
