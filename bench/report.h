/* A benchmark's figures, printed as a table for people and kept as one line of JSON for programs. */
#pragma once

#include <stdio.h>

#include "bench/load.h"
#include "common/json_writer.h"

typedef struct {
    FILE *file;
    const char *path;
    TextBuffer line;
    JsonWriter writer;
} Report;

/* Opens the file that results are appended to, if `path` is not NULL or empty, so a bad path fails before the run. */
bool report_open(Report *report, const char *path, Error *error);
void report_close(Report *report);

void report_begin(Report *report);
/* `key` is for the file and `label` for the table. A real that is not finite is null in the file. */
void report_string(Report *report, const char *key, const char *label, const char *value);
void report_integer(Report *report, const char *key, const char *label, int64_t value);
void report_real(Report *report, const char *key, const char *label, double value);
/* The failures, the tokens, and each kind of throughput. */
void report_totals(Report *report, const LoadResult *result);
/* The mean, median, deviation and percentiles of each latency. Sorts the samples. */
void report_latencies(Report *report, LoadResult *result);
bool report_end(Report *report, Error *error);
