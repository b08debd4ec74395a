/* The results of `bench serve`, gathered into one curve for each label. */
#pragma once

#include "common/arena.h"
#include "common/error.h"
#include "common/memory.h"

typedef enum {
    LATENCY_FIRST_TOKEN,
    LATENCY_LATER_TOKEN,
    LATENCY_REQUEST,
    LATENCY_COUNT,
} Latency;

/* One run. A latency that it did not measure is NaN, and so is a limit that it did not have. */
typedef struct {
    double tokens_per_second; /* of output */
    double median_ms[LATENCY_COUNT];
    double p99_ms[LATENCY_COUNT];
    double rate_limit;
    double concurrency_limit;
    double mean_in_flight;
    double completed;
    double failed;
    double input_tokens;
    double output_tokens;
} CurvePoint;

typedef struct {
    Text label;
    ARRAY(CurvePoint) points; /* by mean_in_flight */
} Curve;

/* Empty when zeroed. */
typedef struct {
    ARRAY(Curve) all; /* in the order of their first results */
    Arena arena;
} Curves;

/* Takes one line of a result file. It passes over a result of `bench offline`, which may share the file, and a run in
 * which every request failed. */
bool curves_add_line(Curves *curves, Text line, Error *error);
bool curves_add_file(Curves *curves, const char *path, Error *error);
void curves_release(Curves *curves);
