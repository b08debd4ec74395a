#include "bench/report.h"

#include <errno.h>
#include <math.h>

#define LABEL "%-32s"

static bool fail(const Report *report, Error *error)
{
    return error_set(error, ERROR_SYSTEM, "Cannot write %s: %s.", report->path, strerror(errno));
}

bool report_open(Report *report, const char *path, Error *error)
{
    *report = (Report){.path = path};
    if (!path || !*path)
        return true;
    report->file = fopen(path, "ae");
    return report->file || fail(report, error);
}

void report_close(Report *report)
{
    if (report->file)
        fclose(report->file);
    text_buffer_release(&report->line);
}

void report_begin(Report *report)
{
    text_buffer_truncate(&report->line, 0);
    report->writer = (JsonWriter){.out = &report->line};
    json_begin_object(&report->writer, NULL);
    printf("\n");
}

void report_string(Report *report, const char *key, const char *label, const char *value)
{
    json_write_string(&report->writer, key, value);
    printf(LABEL "%11s\n", label, value);
}

void report_integer(Report *report, const char *key, const char *label, int64_t value)
{
    json_write_integer(&report->writer, key, value);
    printf(LABEL "%11lld\n", label, (long long)value);
}

void report_real(Report *report, const char *key, const char *label, double value)
{
    json_write_real(&report->writer, key, value);
    if (isfinite(value))
        printf(LABEL "%11.2f\n", label, value);
}

void report_totals(Report *report, const LoadResult *result)
{
    double input = (double)result->input_tokens, output = (double)result->output_tokens;
    report_integer(report, "failed_requests", "Failed requests", result->failed);
    report_integer(report, "total_input_tokens", "Input tokens", result->input_tokens);
    report_integer(report, "total_cached_tokens", "  from the prefix cache", result->cached_tokens);
    report_integer(report, "total_output_tokens", "Output tokens", result->output_tokens);
    report_real(report, "request_throughput", "Requests a second", (double)result->completed / result->seconds);
    report_real(report, "input_throughput", "Input tokens a second", input / result->seconds);
    report_real(report, "output_throughput", "Output tokens a second", output / result->seconds);
    report_real(report, "total_throughput", "Tokens a second", (input + output) / result->seconds);
}

static int compare_samples(const void *a, const void *b)
{
    double left = *(const double *)a, right = *(const double *)b;
    return (left > right) - (left < right);
}

/* Between the two nearest samples, as NumPy does. */
static double percentile(const Samples *sorted, double share)
{
    double position = share * (double)(sorted->count - 1);
    double below = sorted->items[(size_t)position], above = sorted->items[(size_t)ceil(position)];
    return below + (above - below) * (position - floor(position));
}

static double mean_of(const Samples *samples)
{
    double sum = 0;
    for (size_t i = 0; i < samples->count; i++)
        sum += samples->items[i];
    return samples->count ? sum / (double)samples->count : NAN;
}

static double deviation_of(const Samples *samples)
{
    double mean = mean_of(samples), sum = 0;
    for (size_t i = 0; i < samples->count; i++)
        sum += (samples->items[i] - mean) * (samples->items[i] - mean);
    return sqrt(sum / (double)samples->count);
}

static const struct {
    const char *name;
    double (*measure)(const Samples *samples); /* NULL for a percentile */
    double share;
} statistics[] = {
    {"mean", mean_of, 0}, {"std", deviation_of, 0}, {"median", NULL, 0.5},
    {"p90", NULL, 0.9},   {"p95", NULL, 0.95},      {"p99", NULL, 0.99},
};

static void report_latency(Report *report, const char *name, const char *label, Samples *samples)
{
    if (samples->count) {
        qsort(samples->items, samples->count, sizeof *samples->items, compare_samples);
        printf(LABEL, label);
    }
    for (size_t i = 0; i < COUNT_OF(statistics); i++) {
        double value = NAN;
        if (samples->count) {
            value = statistics[i].measure ? statistics[i].measure(samples) : percentile(samples, statistics[i].share);
            printf("%11.2f%s", value, i + 1 < COUNT_OF(statistics) ? "" : "\n");
        }
        char key[64];
        snprintf(key, sizeof key, "%s_%s_ms", statistics[i].name, name);
        json_write_real(&report->writer, key, value);
    }
}

void report_latencies(Report *report, LoadResult *result)
{
    double busy_seconds = mean_of(&result->end_to_end_ms) * (double)result->completed / 1e3;
    report_real(report, "concurrency", "Mean requests in flight", busy_seconds / result->seconds);
    printf("\n" LABEL, "Latency, ms");
    for (size_t i = 0; i < COUNT_OF(statistics); i++)
        printf("%11s", statistics[i].name);
    printf("\n");
    report_latency(report, "e2e_latency", "  whole request", &result->end_to_end_ms);
    report_latency(report, "ttft", "  to the first token", &result->first_token_ms);
    report_latency(report, "tpot", "  per later token", &result->per_token_ms);
    report_latency(report, "itl", "  between tokens", &result->between_tokens_ms);
}

bool report_end(Report *report, Error *error)
{
    json_end_object(&report->writer);
    fflush(stdout);
    return !report->file || (fprintf(report->file, "%s\n", report->line.bytes) > 0 && fflush(report->file) == 0) ||
           fail(report, error);
}
