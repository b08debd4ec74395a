#include "tp_worker/trace.h"

#include <errno.h>
#include <sys/stat.h>
#include <unistd.h>

#include "common/arithmetic.h"
#include "common/clock.h"
#include "common/file.h"
#include "common/json_writer.h"
#include "common/log.h"
#include "common/memory.h"

enum {
    STEPS_MAX = 100000, /* so that a forgotten recording does not eat the host's memory */
    HOST_TRACK = 1,
    DEVICE_TRACK = 2,
};

typedef struct {
    const char *name; /* NULL for a step on the device */
    int64_t start_ns;
    int64_t end_ns;
    TracedStep step;
} Event;

struct Trace {
    int32_t instance;
    int32_t rank;
    char *path; /* NULL while off */
    bool has_stopped_itself;
    int32_t steps_left;
    int64_t device_free_ns;
    ARRAY(Event) events;
};

Trace *trace_create(int32_t instance, int32_t rank)
{
    Trace *trace = NEW(Trace);
    trace->instance = instance;
    trace->rank = rank;
    return trace;
}

static void stop_unasked(Trace *trace)
{
    Error error;
    if (!trace_stop(trace, &error))
        log_error("%s", error.message);
    trace->has_stopped_itself = true;
}

void trace_destroy(Trace *trace)
{
    if (trace && trace_is_on(trace))
        stop_unasked(trace);
    free(trace);
}

bool trace_is_on(const Trace *trace)
{
    return trace->path != NULL;
}

static bool make_writable_folder(const char *folder, Error *error)
{
    char *path = string_format("%s/", folder);
    int failure = 0;
    for (char *slash = strchr(path + 1, '/'); slash && !failure; slash = strchr(slash + 1, '/')) {
        *slash = '\0';
        if (mkdir(path, 0777) != 0 && errno != EEXIST)
            failure = errno;
        *slash = '/';
    }
    if (!failure && access(path, W_OK) != 0)
        failure = errno;
    free(path);
    return !failure || error_set(error, ERROR_BAD_REQUEST, "Cannot write traces to %s: %s.", folder, strerror(failure));
}

bool trace_start(Trace *trace, const char *folder, int32_t step_count, Error *error)
{
    if (trace_is_on(trace))
        return error_set(error, ERROR_BAD_REQUEST, "Profiling is already in progress. Call /stop_profile first.");
    if (!folder || !*folder)
        folder = getenv("SGLANG_TORCH_PROFILER_DIR");
    if (!folder || !*folder)
        folder = "/tmp";
    if (!make_writable_folder(folder, error))
        return false;
    struct timespec now;
    clock_gettime(CLOCK_REALTIME, &now);
    trace->path = string_format("%s/%ld.%06ld-DP-%d-TP-%d.trace.json", folder, (long)now.tv_sec, now.tv_nsec / 1000,
                                trace->instance, trace->rank);
    trace->has_stopped_itself = false;
    trace->steps_left = step_count > 0 ? MIN(step_count, STEPS_MAX) : STEPS_MAX;
    return true;
}

void trace_span(Trace *trace, const char *name, int64_t start_ns)
{
    if (trace_is_on(trace))
        array_push(&trace->events, (Event){name, start_ns, .end_ns = clock_now_ns()});
}

/* The device measures only the length of a step. It began once it was launched and the one before it was done. */
void trace_step(Trace *trace, const TracedStep *step, double device_seconds)
{
    if (!trace_is_on(trace))
        return;
    int64_t start_ns = MAX(step->launched_ns, trace->device_free_ns);
    trace->device_free_ns = start_ns + (int64_t)(device_seconds * NS_PER_SECOND);
    array_push(&trace->events, (Event){NULL, start_ns, trace->device_free_ns, *step});
    if (--trace->steps_left == 0)
        stop_unasked(trace);
}

static void begin_event(JsonWriter *writer, const char *name, const char *phase, int32_t track)
{
    json_begin_object(writer, NULL);
    json_write_string(writer, "name", name);
    json_write_string(writer, "ph", phase);
    json_write_integer(writer, "pid", getpid());
    json_write_integer(writer, "tid", track);
}

static void write_label(JsonWriter *writer, const char *what, int32_t track, const char *label)
{
    begin_event(writer, what, "M", track);
    json_begin_object(writer, "args");
    json_write_string(writer, "name", label);
    json_end_object(writer);
    json_end_object(writer);
}

static const char *step_kind(const BatchCounts *counts)
{
    return counts->short_sequences == counts->sequences ? "decode" : counts->short_sequences ? "mixed" : "prefill";
}

static void write_event(JsonWriter *writer, const Event *event)
{
    const BatchCounts *counts = &event->step.counts;
    begin_event(writer, event->name ? event->name : step_kind(counts), "X", event->name ? HOST_TRACK : DEVICE_TRACK);
    json_write_real(writer, "ts", (double)event->start_ns / 1000);
    json_write_real(writer, "dur", (double)(event->end_ns - event->start_ns) / 1000);
    if (!event->name) {
        json_begin_object(writer, "args");
        json_write_integer(writer, "step", (int64_t)event->step.number);
        json_write_integer(writer, "sequences", counts->sequences);
        json_write_integer(writer, "rows", counts->rows);
        json_write_integer(writer, "prefix_groups", counts->prefix_groups);
        json_end_object(writer);
    }
    json_end_object(writer);
}

static bool write_file(const Trace *trace, Error *error)
{
    TextBuffer out = {0};
    JsonWriter writer = {.out = &out};
    char *process = string_format("instance %d, rank %d", trace->instance, trace->rank);
    json_begin_object(&writer, NULL);
    json_begin_array(&writer, "traceEvents");
    write_label(&writer, "process_name", HOST_TRACK, process);
    write_label(&writer, "thread_name", HOST_TRACK, "host");
    write_label(&writer, "thread_name", DEVICE_TRACK, "device");
    for (size_t i = 0; i < trace->events.count; i++)
        write_event(&writer, &trace->events.items[i]);
    json_end_array(&writer);
    json_end_object(&writer);
    bool ok = file_replace(trace->path, text_buffer_view(&out), error);
    text_buffer_release(&out);
    free(process);
    return ok;
}

bool trace_stop(Trace *trace, Error *error)
{
    if (!trace_is_on(trace))
        return trace->has_stopped_itself ||
               error_set(error, ERROR_BAD_REQUEST, "Profiling is not in progress. Call /start_profile first.");
    bool ok = write_file(trace, error);
    if (ok)
        log_info("Wrote the trace %s", trace->path);
    free(trace->path);
    free(trace->events.items);
    *trace = (Trace){.instance = trace->instance, .rank = trace->rank};
    return ok;
}
