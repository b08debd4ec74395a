/* `sluice manual`: docs/flags.md, or the man page. */
#pragma once

#include "launch/commands.h"

int manual_run(const Command *commands, size_t command_count, int count, char **arguments);
