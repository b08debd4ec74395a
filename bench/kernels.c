#include <string.h>

#include "bench/bench.h"
#include "bench/kernels_rig.h"
#include "common/command_flags.h"
#include "common/log.h"

static const char USAGE[] = "Usage: sluice bench kernels [FLAGS]\n\n"
                            "Times the ops of a layer on random data, in the shapes of well-known models, and prints\n"
                            "each rate beside the device's limit.";

static const struct {
    const char *name;
    WeightFormat format;
    bool quantizes_activations;
} WEIGHTS[] = {
    {"fp8", .format.code = CODE_E4M3, .quantizes_activations = true},
    {"fp8-128", .format = {CODE_E4M3, .group_columns = 128}},
    {"int8", .format.code = CODE_INT8},
    {"int4-128", .format = {CODE_INT4, .group_columns = 128}},
};

static bool run_cases(const KernelSettings *settings, Error *error)
{
    if (!bench_attention_kernels(settings, error) || !bench_linear_kernels(settings, error) ||
        !bench_expert_kernels(settings, error))
        return false;
    return *settings->cases_run > 0 ||
           error_set(error, ERROR_BAD_REQUEST, "--only \"%s\" is not part of any case's name.", settings->only);
}

int bench_kernels_main(int count, char **arguments)
{
    int32_t cases_run = 0;
    KernelSettings settings = {.device = "cuda", .backend.device_shares = 1, .cases_run = &cases_run};
    BackendConfig *backend = &settings.backend;
    const char *dtype = "bfloat16", *weights = "plain";
    double peak_gigabytes = 0, peak_teraflops = 0;
    const CommandFlag table[] = {
        {"only", "Run the cases whose names contain this text.", .string = &settings.only},
        {"device", "Where to run. The cases are sized for a GPU.", .string = &settings.device, .choices = "cuda|cpu"},
        {"base-gpu-id", "Which GPU.", .integer = &backend->device_index},
        {"cpu-threads", "Threads on the CPU; 0 is one for each core.", .integer = &backend->thread_count},
        {"dtype", "Of weights and KV.", .string = &dtype, .choices = "bfloat16|float16"},
        {"weights", "How the products' weights are quantized.", .string = &weights,
         .choices = "plain|fp8|fp8-128|int8|int4-128"},
        {"attention-backend", "If not the fastest.", .string = &backend->attention_backend},
        {"enable-deterministic-inference", "Use batch-invariant kernels.", .is_on = &backend->deterministic},
        {"peak-gbps", "The memory's limit in GB/s; 0 takes a known card's data sheet.", .real = &peak_gigabytes},
        {"peak-tflops", "The 16-bit limit in TFLOP/s; 0 takes a known card's data sheet.", .real = &peak_teraflops},
    };
    CommandFlags flags = {0};
    command_flags_add(&flags, table, COUNT_OF(table));
    int status;
    if (!command_flags_parse(&flags, USAGE, count, arguments, NULL, &status))
        return status;
    backend->dtype = strcmp(dtype, dtype_name(DTYPE_F16)) == 0 ? DTYPE_F16 : DTYPE_BF16;
    for (size_t i = 0; i < COUNT_OF(WEIGHTS); i++)
        if (strcmp(weights, WEIGHTS[i].name) == 0) {
            settings.weight_format = WEIGHTS[i].format;
            backend->quantizes_activations = WEIGHTS[i].quantizes_activations;
        }
    settings.peak_bytes_per_second = peak_gigabytes * 1e9;
    settings.peak_flops = peak_teraflops * 1e12;

    Error error;
    if (run_cases(&settings, &error))
        return EXIT_SUCCESS;
    log_error("%s", error.message);
    return error.kind == ERROR_BAD_REQUEST ? EXIT_USAGE : EXIT_FAILURE;
}
