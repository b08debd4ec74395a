/* `sluice bench serve`: throughput and latency of any running servers, at each of some rates and concurrencies. */
#include <math.h>

#include "bench/bench.h"
#include "bench/figure.h"
#include "bench/report.h"
#include "bench/targets.h"
#include "common/log.h"

#define RATE_MIN 0.001

static const char usage[] =
    "Usage: sluice bench serve [FLAGS]\n\n"
    "Loads running servers that have SGLang's or OpenAI's API, once for each pair of a rate and\n"
    "a concurrency, and reports their throughput and latency.";

typedef struct {
    DatasetSettings data;
    RequestShape shape;
    TargetSettings servers;
    const char *backend;
    const char *tokenizer;
    const char *rate_list;
    const char *concurrency_list;
    const char *result_path;
    const char *plot_path;
    int32_t warm_up_requests;
    bool is_not_streamed;
    bool flushes_cache;
    bool is_profiled;
    Samples rates;
    Samples concurrencies;

    Targets targets;
    Report report;
    Curves curves;
    Dataset *dataset;
    bool is_warm;
    bool has_failures;
} Serving;

static void add_flags(Serving *bench, CommandFlags *flags)
{
    targets_add_flags(&bench->servers, flags);
    const CommandFlag table[] = {
        {"backend", "sglang uses /generate, a name with \"chat\" /v1/chat/completions, and the others /v1/completions.",
         .string = &bench->backend, .choices = "sglang|sglang-oai|sglang-oai-chat|vllm|vllm-chat|openai|openai-chat"},
        {"tokenizer", "A folder or hub name, for making prompts. Default: the first server's model.",
         .string = &bench->tokenizer},
        {"request-rate", "Mean requests a second, or several with commas.", .string = &bench->rate_list},
        {"max-concurrency", "The most requests in flight, or several with commas.", .string = &bench->concurrency_list},
        {"output-file|result-filename", "Append each result to this file, as a line of JSON.",
         .string = &bench->result_path},
        {"plot", "Draw throughput against latency in this SVG file.", .string = &bench->plot_path},
        {"warmup-requests", "Short requests to send first.", .integer = &bench->warm_up_requests},
        {"disable-stream", "Ask for whole replies.", .is_on = &bench->is_not_streamed},
        {"flush-cache", "Empty the server's prefix cache before each run.", .is_on = &bench->flushes_cache},
        {"profile", "Have the server write a trace of each run.", .is_on = &bench->is_profiled},
    };
    command_flags_add(flags, table, COUNT_OF(table));
    dataset_add_flags(&bench->data, flags);
    protocol_add_flags(&bench->shape, flags);
}

static bool read_list(const char *flag, const char *list, bool is_whole, Samples *values, Error *error)
{
    char *end;
    for (const char *item = list;; item = end + 1) {
        double value = strtod(item, &end);
        if (!(value >= RATE_MIN) || (*end && *end != ',') || (is_whole && value != floor(value)))
            return error_set(error, ERROR_BAD_REQUEST,
                             "%s must be positive %s or inf, with commas between, got \"%s\".", flag,
                             is_whole ? "integers" : "numbers", list);
        array_push(values, value);
        if (!*end)
            return true;
    }
}

static bool settle_flags(Serving *bench, Error *error)
{
    bench->shape.is_streamed = !bench->is_not_streamed;
    bench->shape.api = strcmp(bench->backend, "sglang") == 0 ? API_GENERATE
                       : strstr(bench->backend, "chat")      ? API_CHAT
                                                             : API_COMPLETIONS;
    return read_list("--request-rate", bench->rate_list, false, &bench->rates, error) &&
           read_list("--max-concurrency", bench->concurrency_list, true, &bench->concurrencies, error) &&
           targets_read(&bench->targets, &bench->servers, error) &&
           (!bench->plot_path || figure_check_path(bench->plot_path, error)) && protocol_check(&bench->shape, error);
}

static bool prepare(Serving *bench, Error *error)
{
    if (!report_open(&bench->report, bench->result_path, error) ||
        !targets_connect(&bench->targets, &bench->servers, error))
        return false;
    HubRequest tokenizer = {.name = bench->tokenizer ? bench->tokenizer : bench->targets.items[0].model};
    bench->dataset = dataset_open(&bench->data, tokenizer, (ChatTemplateSource){0}, error);
    return bench->dataset || error_prefix(error, "Cannot make prompts with --tokenizer %s", tokenizer.name);
}

static bool write_report(Serving *bench, const Target *target, const LoadPlan *plan, LoadResult *result, Error *error)
{
    Report *report = &bench->report;
    report_begin(report);
    report_string(report, "label", "Server", target->label);
    report_string(report, "backend", "Backend", bench->backend);
    report_string(report, "dataset_name", "Dataset", dataset_name(bench->dataset));
    report_real(report, "request_rate", "Request rate", plan->requests_per_second);
    if (plan->concurrency_max)
        report_integer(report, "max_concurrency", "Concurrency limit", plan->concurrency_max);
    else
        json_write_null(&report->writer, "max_concurrency");
    report_real(report, "duration", "Seconds", result->seconds);
    report_integer(report, "completed", "Successful requests", result->completed);
    report_totals(report, result);
    report_latencies(report, result);
    return report_end(report, error);
}

/* After every run, so that a sweep which is cut short leaves its plot. */
static bool update_plot(Serving *bench, Error *error)
{
    return !bench->plot_path || (curves_add_line(&bench->curves, text_buffer_view(&bench->report.line), error) &&
                                 (!bench->curves.all.count || figure_write(&bench->curves, bench->plot_path, error)));
}

static bool measure_target(Serving *bench, const Target *target, const Workload *workload, LoadPlan plan, Error *error)
{
    Client *client = target->client;
    RequestShape shape = bench->shape;
    shape.model = target->model;
    plan.profiler = bench->is_profiled ? client : NULL;
    LoadResult result = {0};
    bool ok =
        (bench->is_warm || load_warm_up(client, &shape, bench->dataset, workload, bench->warm_up_requests, error)) &&
        (!bench->flushes_cache || client_call(client, "/flush_cache?timeout=60", &TEXT("{}"), NULL, error)) &&
        load_run(client, &shape, workload, &plan, &result, error) &&
        write_report(bench, target, &plan, &result, error) && update_plot(bench, error);
    if (ok && !load_result_check(&result, error)) {
        log_error("%s: %s", target->label, error->message);
        bench->has_failures = true;
    }
    load_result_release(&result);
    return ok;
}

/* The servers take turns, with the same prompts and the same arrival times. */
static bool measure(Serving *bench, double rate, double concurrency, Error *error)
{
    LoadPlan plan = {
        .label = "Requests",
        .requests_per_second = rate,
        .concurrency_max = concurrency <= INT32_MAX ? (int32_t)concurrency : 0,
        .seed = (uint64_t)bench->data.seed << 32, /* apart from the prompts' numbers */
    };
    Workload workload = {0};
    bool ok = dataset_draw(bench->dataset, &workload, error);
    for (size_t i = 0; ok && i < bench->targets.count; i++) {
        const Target *target = &bench->targets.items[i];
        ok = measure_target(bench, target, &workload, plan, error) || error_prefix(error, "%s", target->label);
    }
    bench->is_warm = true;
    workload_release(&workload);
    return ok;
}

static int run(Serving *bench)
{
    Error error;
    if (!settle_flags(bench, &error)) {
        log_error("%s", error.message);
        return EXIT_USAGE;
    }
    bool ok = prepare(bench, &error);
    for (size_t i = 0; i < bench->rates.count; i++)
        for (size_t j = 0; ok && j < bench->concurrencies.count; j++)
            ok = measure(bench, bench->rates.items[i], bench->concurrencies.items[j], &error);
    if (!ok)
        log_error("%s", error.message);
    else if (bench->curves.all.count)
        log_info("The plot is in %s.", bench->plot_path);
    return ok && !bench->has_failures ? EXIT_SUCCESS : EXIT_FAILURE;
}

int bench_serve_main(int count, char **arguments)
{
    Serving bench = {
        .backend = "sglang",
        .rate_list = "inf",
        .concurrency_list = "inf",
        .warm_up_requests = 1,
    };
    CommandFlags flags = {0};
    add_flags(&bench, &flags);
    int status;
    if (command_flags_parse(&flags, usage, count, arguments, NULL, &status))
        status = run(&bench);
    dataset_close(bench.dataset);
    targets_release(&bench.targets);
    curves_release(&bench.curves);
    report_close(&bench.report);
    free(bench.rates.items);
    free(bench.concurrencies.items);
    return status;
}
