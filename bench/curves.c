#include "bench/curves.h"

#include <math.h>
#include <stdio.h>

#include "common/file.h"
#include "common/json.h"

#define FIGURE_MAX 1e15

static const char *const latency_names[LATENCY_COUNT] = {
    [LATENCY_FIRST_TOKEN] = "ttft", [LATENCY_LATER_TOKEN] = "tpot", [LATENCY_REQUEST] = "e2e_latency"};

static bool read_figure(const Json *result, const char *key, double fallback, double *value, Error *error)
{
    *value = fallback;
    return json_field_real(result, key, value, error) &&
           (isnan(*value) || (*value >= 0 && *value <= FIGURE_MAX) ||
            error_set(error, ERROR_BAD_REQUEST, "%s must be from 0 to %g, got %g.", key, FIGURE_MAX, *value));
}

static bool read_latency(const Json *result, const char *statistic, Latency latency, double *value, Error *error)
{
    char key[64];
    snprintf(key, sizeof key, "%s_%s_ms", statistic, latency_names[latency]);
    return read_figure(result, key, NAN, value, error);
}

static bool read_point(const Json *result, CurvePoint *point, Error *error)
{
    if (!json_get(result, "completed") || !json_get(result, "output_throughput"))
        return error_set(error, ERROR_BAD_REQUEST,
                         "This is not a result of `sluice bench serve`: it lacks completed or output_throughput.");
    for (Latency latency = 0; latency < LATENCY_COUNT; latency++)
        if (!read_latency(result, "median", latency, &point->median_ms[latency], error) ||
            !read_latency(result, "p99", latency, &point->p99_ms[latency], error))
            return false;
    return read_figure(result, "output_throughput", 0, &point->tokens_per_second, error) &&
           read_figure(result, "request_rate", NAN, &point->rate_limit, error) &&
           read_figure(result, "max_concurrency", NAN, &point->concurrency_limit, error) &&
           read_figure(result, "concurrency", 0, &point->mean_in_flight, error) &&
           read_figure(result, "completed", 0, &point->completed, error) &&
           read_figure(result, "failed_requests", 0, &point->failed, error) &&
           read_figure(result, "total_input_tokens", 0, &point->input_tokens, error) &&
           read_figure(result, "total_output_tokens", 0, &point->output_tokens, error);
}

static Curve *find_or_add_curve(Curves *curves, Text label)
{
    for (size_t i = 0; i < curves->all.count; i++)
        if (text_equal(curves->all.items[i].label, label))
            return &curves->all.items[i];
    array_push(&curves->all, (Curve){.label = arena_text(&curves->arena, label)});
    return &curves->all.items[curves->all.count - 1];
}

static bool add_result(Curves *curves, const Json *result, Error *error)
{
    CurvePoint point;
    Text label = TEXT("unnamed");
    if (!read_point(result, &point, error) || !json_field_text(result, "label", &label, error))
        return false;
    if (point.completed == 0)
        return true;
    Curve *curve = find_or_add_curve(curves, label);
    size_t place = curve->points.count;
    array_push(&curve->points, point);
    for (; place && curve->points.items[place - 1].mean_in_flight > point.mean_in_flight; place--)
        curve->points.items[place] = curve->points.items[place - 1];
    curve->points.items[place] = point;
    return true;
}

bool curves_add_line(Curves *curves, Text line, Error *error)
{
    Json *result;
    if (!json_parse(line, &result, error))
        return false;
    bool ok = json_has(result, "successful_requests") || add_result(curves, result, error);
    json_release(result);
    return ok;
}

bool curves_add_file(Curves *curves, const char *path, Error *error)
{
    TextBuffer contents = {0};
    bool ok = file_read_text(path, &contents, error);
    Text text = text_buffer_view(&contents);
    for (size_t start = 0, end, number = 1; ok && start < text.length; start = end + 1, number++) {
        end = start + strcspn(text.bytes + start, "\n");
        bool is_blank = start + strspn(text.bytes + start, " \t\r") >= end;
        ok = is_blank || curves_add_line(curves, text_slice(text, start, end), error) ||
             error_prefix(error, "%s, line %zu", path, number);
    }
    text_buffer_release(&contents);
    return ok;
}

void curves_release(Curves *curves)
{
    for (size_t i = 0; i < curves->all.count; i++)
        free(curves->all.items[i].points.items);
    free(curves->all.items);
    arena_release(&curves->arena);
    *curves = (Curves){0};
}
