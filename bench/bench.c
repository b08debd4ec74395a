#include "bench/bench.h"

#include <stdio.h>
#include <string.h>

#include "common/command_flags.h"
#include "common/completion.h"
#include "common/log.h"

static const struct {
    const char *name;
    int (*run)(int count, char **arguments);
    const char *summary;
} benchmarks[] = {
    {"offline", bench_offline_main, "start a server and time one batch of prompts"},
    {"serve", bench_serve_main, "load running servers, and report throughput and latency"},
    {"plot", bench_plot_main, "draw throughput against latency from the results of serve"},
    {"kernels", bench_kernels_main, "time each kernel beside the device's limit"},
    {"tune-moe", bench_tune_moe_main, "find the fastest tiles for a model's experts on this GPU"},
    {"scheduler", bench_scheduler_main, "time the scheduler's own work for a step"},
    {"transfer", bench_transfer_main, "time moving KV from a prefill rank to a decode rank"},
    {"tokenizer", bench_tokenizer_main, "time loading a tokenizer, encoding and decoding"},
};

static void print_usage(FILE *stream)
{
    fputs("Usage: sluice bench NAME [FLAGS]\n\n", stream);
    for (size_t i = 0; i < COUNT_OF(benchmarks); i++)
        fprintf(stream, "  %-10s %s\n", benchmarks[i].name, benchmarks[i].summary);
    fputs("\n`sluice bench NAME --help` lists a benchmark's flags.\n", stream);
}

int bench_main(int count, char **arguments)
{
    log_start("bench", LOG_LEVEL_INFO);
    const char *name = count ? arguments[0] : "";
    for (size_t i = 0; i < COUNT_OF(benchmarks); i++)
        if (strcmp(name, benchmarks[i].name) == 0)
            return benchmarks[i].run(count - 1, arguments + 1);
    Completion completion;
    if (count == 1 && completion_read(count, arguments, &completion)) {
        for (size_t i = 0; i < COUNT_OF(benchmarks); i++)
            completion_offer(&completion, text_of(benchmarks[i].name), benchmarks[i].summary);
        completion_offer_flag(&completion, TEXT("help"), "list the benchmarks");
        return EXIT_SUCCESS;
    }
    if (strcmp(name, "--help") == 0 || strcmp(name, "-h") == 0) {
        print_usage(stdout);
        return EXIT_SUCCESS;
    }
    if (count)
        log_error("There is no benchmark called \"%s\".", name);
    print_usage(stderr);
    return EXIT_USAGE;
}
