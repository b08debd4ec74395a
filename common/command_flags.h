/* The flags of every command but `sluice serve`: `--name value` or `--name=value`, from a table that also makes the
 * help. */
#pragma once

#include <stdint.h>

#include "common/error.h"
#include "common/memory.h"

enum {
    EXIT_USAGE = 2,
};

/* Exactly one of the four pointers is set. What it points to beforehand is the default. */
typedef struct {
    const char *name; /* without the dashes; "a|b" gives it two */
    const char *help;
    bool *is_on;
    int32_t *integer;
    double *real;
    const char **string;
    double lowest;
    double highest;      /* 0 means no bound */
    const char *choices; /* "a|b|c", for a string */
} CommandFlag;

typedef ARRAY(CommandFlag) CommandFlags;
typedef ARRAY(char *) Arguments;

void command_flags_add(CommandFlags *flags, const CommandFlag *table, size_t count);

/* Arguments that are not in the table are appended to `others`, or are an error if that is NULL. */
bool command_flags_read(const CommandFlags *flags, int count, char **arguments, Arguments *others, Error *error);

/* The same for a whole command line. Releases `flags`. Returns false when the command should end with `*status`, having
 * printed the help, an error or completions. With `others`, those include the flags of `sluice serve`. */
bool command_flags_parse(CommandFlags *flags, const char *usage, int count, char **arguments, Arguments *others,
                         int *status);
