/* The commands that read the flags of `sluice serve`, and what all commands share. Each entry point takes the arguments
 * that follow its name, and returns the exit status. */
#pragma once

#include "common/text.h"

int serve_main(int count, char **arguments);
int manual_main(int count, char **arguments);

/* Puts a page on standard output, and returns the exit status. */
int command_print(void (*write_page)(TextBuffer *));

/* A socket or a file would otherwise take a closed stream's number, and be written to as the log or replaced in a
 * child. */
void command_open_missing_streams(void);
