/* `sluice bench offline`: the throughput of a server that has all of its work from the start. */
#include <math.h>

#include "bench/bench.h"
#include "bench/report.h"
#include "client/own_server.h"
#include "common/log.h"
#include "common/options.h"

enum {
    WARM_UP_PROMPTS = 16,
};

static const char usage[] = "Usage: sluice bench offline MODEL [FLAGS]\n\n"
                            "Starts a server, gives it all prompts at once, and reports its throughput.\n"
                            "Every flag of `sluice serve` is passed on to the server.";

typedef struct {
    DatasetSettings data;
    RequestShape shape;
    const char *backend;
    const char *result_path;
    bool skips_warm_up;
    bool is_profiled;
    bool keeps_server;
    Arguments server_flags;
    Options options;

    Report report;
    Dataset *dataset;
    Workload workload;
    OwnServer server;
} Offline;

static bool read_flags(Offline *bench, int count, char **arguments, int *status)
{
    bench->backend = "engine";
    const CommandFlag table[] = {
        {"result-filename", "Append the result to this file, as a line of JSON.", .string = &bench->result_path},
        {"skip-warmup", "Send no prompts before the timed ones.", .is_on = &bench->skips_warm_up},
        {"profile", "Have the server write a trace of the timed run.", .is_on = &bench->is_profiled},
        {"do-not-exit", "Leave the server running afterwards, until interrupted.", .is_on = &bench->keeps_server},
        {"backend", "Only labels the result: both run over HTTP.", .string = &bench->backend,
         .choices = "engine|runtime"},
    };
    CommandFlags flags = {0};
    command_flags_add(&flags, table, COUNT_OF(table));
    dataset_add_flags(&bench->data, &flags);
    protocol_add_flags(&bench->shape, &flags);
    bench->shape.extra_is_for_sampling = true;
    if (!command_flags_parse(&flags, usage, count, arguments, &bench->server_flags, status))
        return false;

    Error error;
    if (options_parse(&bench->options, (int)bench->server_flags.count, bench->server_flags.items, &error) &&
        protocol_check(&bench->shape, &error))
        return true;
    log_error("%s", error.message);
    *status = EXIT_USAGE;
    return false;
}

static bool prepare(Offline *bench, Error *error)
{
    const Options *options = &bench->options;
    if (!report_open(&bench->report, bench->result_path, error))
        return false;
    bench->dataset = dataset_open(&bench->data,
                                  (HubRequest){.name = options->tokenizer_path,
                                               .revision = options->revision,
                                               .download_dir = options->download_dir},
                                  (ChatTemplateSource){.file = options->chat_template,
                                                       .name = options->hf_chat_template_name,
                                                       .default_kwargs = options->default_chat_template_kwargs},
                                  error);
    return bench->dataset && dataset_draw(bench->dataset, &bench->workload, error);
}

/* The server's own figure for its last decoding steps, or NaN. */
static double last_generation_rate(Client *client)
{
    Json *info = NULL;
    Error error;
    if (!client_call(client, "/server_info", NULL, &info, &error))
        log_warning("%s", error.message);
    const Json *rate = json_get(json_at(json_get(info, "internal_states"), 0), "last_gen_throughput");
    double value = rate ? json_number(rate) : NAN;
    json_release(info);
    return value;
}

static bool write_report(Offline *bench, const LoadResult *result, double last_rate, Error *error)
{
    Report *report = &bench->report;
    report_begin(report);
    report_string(report, "backend", "Backend", bench->backend);
    report_string(report, "dataset_name", "Dataset", dataset_name(bench->dataset));
    report_real(report, "total_latency", "Seconds", result->seconds);
    report_integer(report, "successful_requests", "Successful requests", result->completed);
    report_totals(report, result);
    report_real(report, "last_gen_throughput", "Output tokens a second, at end", last_rate);
    return report_end(report, error);
}

static bool measure(Offline *bench, Error *error)
{
    const Options *options = &bench->options;
    const char *url = bench->server.url.bytes;
    Client *client = client_create(url, options->api_key, 0);
    Client *admin = client_create(url, options->admin_api_key ? options->admin_api_key : options->api_key, 0);
    LoadPlan plan = {
        .label = "Prompts", .requests_per_second = INFINITY, .profiler = bench->is_profiled ? admin : NULL};
    LoadResult result = {0};
    bool ok = load_warm_up(client, &bench->shape, bench->dataset, &bench->workload,
                           bench->skips_warm_up ? 0 : WARM_UP_PROMPTS, error) &&
              load_run(client, &bench->shape, &bench->workload, &plan, &result, error) &&
              write_report(bench, &result, last_generation_rate(client), error) && load_result_check(&result, error);
    load_result_release(&result);
    client_destroy(admin);
    client_destroy(client);
    return ok;
}

static int run(Offline *bench)
{
    Error error, end_error;
    bool ok = prepare(bench, &error) && own_server_start(&bench->server, &bench->server_flags, &error) &&
              measure(bench, &error);
    bool keeps_server = ok && bench->keeps_server;
    if (keeps_server)
        log_info("The server stays at %s until interrupted.", bench->server.url.bytes);
    bool has_ended_well = own_server_finish(&bench->server, !keeps_server, &end_error);
    if (!ok || !has_ended_well)
        log_error("%s", ok ? end_error.message : error.message);
    return ok && has_ended_well ? EXIT_SUCCESS : EXIT_FAILURE;
}

int bench_offline_main(int count, char **arguments)
{
    Offline bench = {0};
    int status;
    if (read_flags(&bench, count, arguments, &status))
        status = run(&bench);
    workload_release(&bench.workload);
    dataset_close(bench.dataset);
    report_close(&bench.report);
    options_release(&bench.options);
    free(bench.server_flags.items);
    return status;
}
