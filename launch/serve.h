/* `sluice serve`: one node's part of a deployment, from the flags to the end of its last process. */
#pragma once

#include "common/options.h"

enum {
    EXIT_USAGE = 2,
};

/* `arguments` are those that `options` was parsed from. Returns the exit status. */
int serve(const Options *options, int count, char **arguments);
