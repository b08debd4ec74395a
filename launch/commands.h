/* `sluice serve`, and what all commands share. */
#pragma once

#include "common/text.h"

typedef struct {
    const char *name;
    const char *arguments;
    const char *summary;
    int (*run)(int count, char **arguments); /* takes what follows the name, and returns the exit status */
} Command;

int serve_main(int count, char **arguments);

/* Each puts a page on standard output, and returns the exit status. */
int command_print_text(const char *text);
int command_print(void (*write_page)(TextBuffer *));

/* A socket or a file would otherwise take a closed stream's number, and be written to as the log or replaced in a
 * child. */
void command_open_missing_streams(void);
