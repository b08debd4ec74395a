/* A recording of one rank's steps, written in the Trace Event format that Perfetto and chrome://tracing read. One track
 * shows what the host did, and another how long the device took over each step. While it is off, it costs a test. */
#pragma once

#include "common/error.h"
#include "kernels/batch.h"

typedef struct Trace Trace;

typedef struct {
    uint64_t number;
    BatchCounts counts;
    int64_t launched_ns;
} TracedStep;

Trace *trace_create(int32_t instance, int32_t rank);
/* Writes a recording that is still on. */
void trace_destroy(Trace *trace);

/* With no `folder` it is $SGLANG_TORCH_PROFILER_DIR, or else /tmp. A `step_count` above 0 stops it by itself. */
bool trace_start(Trace *trace, const char *folder, int32_t step_count, Error *error);
/* Writes the file. Stopping one that has stopped by itself is no error. */
bool trace_stop(Trace *trace, Error *error);
bool trace_is_on(const Trace *trace);

/* The span ends now. `name` must be static. */
void trace_span(Trace *trace, const char *name, int64_t start_ns);
void trace_step(Trace *trace, const TracedStep *step, double device_seconds);
