/* The benchmarks' command lines: `--name value` or `--name=value`, from a table that also makes the help. */
#pragma once

#include <stdint.h>

#include "common/error.h"
#include "common/memory.h"

enum {
    BENCH_EXIT_USAGE = 2,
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
} BenchFlag;

typedef ARRAY(BenchFlag) BenchFlags;
typedef ARRAY(char *) Arguments;

void bench_flags_add(BenchFlags *flags, const BenchFlag *table, size_t count);

/* Releases `flags`. Returns false when the command should end with `*status`, having printed the help or an error.
 * Arguments that are not in the table are appended to `others`, or are an error if that is NULL. */
bool bench_flags_parse(BenchFlags *flags, const char *usage, int count, char **arguments, Arguments *others,
                       int *status);
