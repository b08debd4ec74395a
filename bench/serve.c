/* `sluice bench serve`: throughput and latency of any running server, at each of some rates and concurrencies. */
#include <math.h>

#include "bench/bench.h"
#include "bench/report.h"
#include "common/log.h"

#define RATE_MIN 0.001

static const char usage[] =
    "Usage: sluice bench serve [FLAGS]\n\n"
    "Loads a running server that has SGLang's or OpenAI's API, once for each pair of a rate and\n"
    "a concurrency, and reports its throughput and latency.";

typedef struct {
    DatasetSettings data;
    RequestShape shape;
    const char *backend;
    const char *base_url;
    const char *host;
    int32_t port;
    const char *api_key;
    const char *tokenizer;
    const char *rate_list;
    const char *concurrency_list;
    const char *result_path;
    int32_t warm_up_requests;
    int32_t timeout_seconds;
    bool is_not_streamed;
    bool flushes_cache;
    bool is_profiled;
    Samples rates;
    Samples concurrencies;

    char *address;
    char *listed_model;
    Report report;
    Client *client;
    Dataset *dataset;
    bool is_warm;
    bool has_failures;
} Serving;

static void add_flags(Serving *bench, CommandFlags *flags)
{
    const CommandFlag table[] = {
        {"backend", "sglang uses /generate, a name with \"chat\" /v1/chat/completions, and the others /v1/completions.",
         .string = &bench->backend, .choices = "sglang|sglang-oai|sglang-oai-chat|vllm|vllm-chat|openai|openai-chat"},
        {"base-url", "The server's address, instead of --host and --port.", .string = &bench->base_url},
        {"host", "The server's host.", .string = &bench->host},
        {"port", "The server's port.", .integer = &bench->port, .lowest = 1, .highest = UINT16_MAX},
        {"api-key", "Default: $OPENAI_API_KEY.", .string = &bench->api_key},
        {"model", "The name to ask for. Default: the first in /v1/models.", .string = &bench->shape.model},
        {"tokenizer", "A folder or hub name, for making prompts. Default: the model.", .string = &bench->tokenizer},
        {"request-rate", "Mean requests a second, or several with commas.", .string = &bench->rate_list},
        {"max-concurrency", "The most requests in flight, or several with commas.", .string = &bench->concurrency_list},
        {"output-file|result-filename", "Append each result to this file, as a line of JSON.",
         .string = &bench->result_path},
        {"warmup-requests", "Short requests to send first.", .integer = &bench->warm_up_requests},
        {"timeout", "Fail a request that is silent for this many seconds; 0 never does.",
         .integer = &bench->timeout_seconds},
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
           (bench->address = client_base_url(bench->base_url, bench->host, bench->port, error)) &&
           protocol_check(&bench->shape, error);
}

static bool find_model(Serving *bench, Error *error)
{
    bench->shape.model = bench->listed_model = client_find_model(bench->client, error);
    return bench->listed_model != NULL;
}

static bool prepare(Serving *bench, Error *error)
{
    const char *api_key = bench->api_key ? bench->api_key : getenv("OPENAI_API_KEY");
    bench->client = client_create(bench->address, api_key, bench->timeout_seconds);
    if (!report_open(&bench->report, bench->result_path, error) || (!bench->shape.model && !find_model(bench, error)))
        return false;
    HubRequest tokenizer = {.name = bench->tokenizer ? bench->tokenizer : bench->shape.model};
    bench->dataset = dataset_open(&bench->data, tokenizer, (ChatTemplateSource){0}, error);
    return bench->dataset || error_prefix(error, "Cannot make prompts with --tokenizer %s", tokenizer.name);
}

static bool write_report(Serving *bench, const LoadPlan *plan, LoadResult *result, Error *error)
{
    Report *report = &bench->report;
    report_begin(report);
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

static bool measure(Serving *bench, double rate, double concurrency, Error *error)
{
    LoadPlan plan = {
        .label = "Requests",
        .requests_per_second = rate,
        .concurrency_max = concurrency <= INT32_MAX ? (int32_t)concurrency : 0,
        .seed = (uint64_t)bench->data.seed << 32, /* apart from the prompts' numbers */
        .profiler = bench->is_profiled ? bench->client : NULL,
    };
    Workload workload = {0};
    LoadResult result = {0};
    bool ok =
        dataset_draw(bench->dataset, &workload, error) &&
        (bench->is_warm ||
         load_warm_up(bench->client, &bench->shape, bench->dataset, &workload, bench->warm_up_requests, error)) &&
        (!bench->flushes_cache || client_call(bench->client, "/flush_cache?timeout=60", &TEXT("{}"), NULL, error)) &&
        load_run(bench->client, &bench->shape, &workload, &plan, &result, error) &&
        write_report(bench, &plan, &result, error);
    bench->is_warm = true;
    if (ok && !load_result_check(&result, error)) {
        log_error("%s", error->message);
        bench->has_failures = true;
    }
    load_result_release(&result);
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
    return ok && !bench->has_failures ? EXIT_SUCCESS : EXIT_FAILURE;
}

int bench_serve_main(int count, char **arguments)
{
    Serving bench = {
        .backend = "sglang",
        .host = "127.0.0.1",
        .port = 30000,
        .rate_list = "inf",
        .concurrency_list = "inf",
        .warm_up_requests = 1,
        .timeout_seconds = 3600,
    };
    CommandFlags flags = {0};
    add_flags(&bench, &flags);
    int status;
    if (command_flags_parse(&flags, usage, count, arguments, NULL, &status))
        status = run(&bench);
    dataset_close(bench.dataset);
    client_destroy(bench.client);
    report_close(&bench.report);
    free(bench.rates.items);
    free(bench.concurrencies.items);
    free(bench.address);
    free(bench.listed_model);
    return status;
}
