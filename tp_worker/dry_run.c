#include "tp_worker/dry_run.h"

#include <inttypes.h>

#include "common/arithmetic.h"
#include "common/weight_codes.h"
#include "kernels/cuda/page_size.h"
#include "tp_worker/rank.h"
#include "tp_worker/weights/formats.h"

#define GIB (1024.0 * 1024 * 1024)

typedef struct {
    const Options *options;
    ModelConfig config;
    Topology topology;
    DeviceInfo device;
    size_t total_bytes;
    size_t free_bytes;
    TextBuffer *out;

    BatchLimits limits;
    int32_t page_count; /* the smallest pool of all; 0 if some rank has no room */
    Error shortage;
} DryRun;

static bool is_cpu(const DryRun *run)
{
    return strcmp(run->device.kind, "cpu") == 0;
}

static bool imagine_gpu(DryRun *run, Error *error)
{
    const Options *options = run->options;
    if (strcmp(options->device, "cpu") == 0)
        return error_set(error, ERROR_BAD_REQUEST, "--dry-run-gpu-gib plans for GPUs, but --device is cpu.");
    run->config.dtype = rank_gpu_dtype(&run->config, options);
    run->device = (DeviceInfo){"cuda", "a GPU", .activation_dtype = run->config.dtype, .page_tokens = CUDA_PAGE_TOKENS};
    run->free_bytes = run->total_bytes = (size_t)options->dry_run_gpu_gib << 30;
    return true;
}

static bool find_device(DryRun *run, Error *error)
{
    if (run->options->dry_run_gpu_gib > 0)
        return imagine_gpu(run, error);
    Backend *backend = rank_open_backend(&run->config, run->options, &run->topology, NULL, error);
    if (!backend)
        return error_prefix(error, "No device to plan for (--dry-run-gpu-gib stands in for one)");
    run->device = backend->info;
    backend->memory(backend, &run->free_bytes, &run->total_bytes);
    backend->destroy(backend);
    return true;
}

static void write_heading(const DryRun *run)
{
    const Options *options = run->options;
    text_buffer_format(run->out, "%s in %s, on %s with %.1f GiB\n", run->config.architecture,
                       dtype_name(run->config.dtype), run->device.name, run->total_bytes / GIB);
    if (is_cpu(run) && strcmp(options->device, "cpu") != 0)
        text_buffer_format(run->out,
                           "This host has no usable GPU. --dry-run-gpu-gib plans for GPUs of a given size.\n");
    const QuantizationConfig *quantization = &run->config.quantization;
    if (quantization->format.code)
        text_buffer_format(run->out, "Its layers have %s weights.%s\n", code_name(quantization->format.code),
                           quantization->method ? " Any that the checkpoint leaves unquantized will take more." : "");
    if (options_instance_count(options) > 1)
        text_buffer_format(run->out, "Each of the %d instances has these ranks.\n", options_instance_count(options));
    text_buffer_format(run->out, "\nrank  shard  weights GiB  working GiB  KV GiB  KV bytes a token  KV tokens\n");
}

static void write_rank(DryRun *run, Rank *rank)
{
    MemoryUse *use = &rank->use;
    int32_t sharers = is_cpu(run) ? 1 : run->topology.device_shares; /* a CPU's plan allows for the others itself */
    use->free_bytes = run->free_bytes - MIN(run->free_bytes, sharers * (use->weight_bytes + use->working_bytes));
    int32_t page_count = 0, number = run->topology.rank;
    run->limits = rank->buffers.batch.limits;
    if (!memory_plan_pages(&rank->policy, &run->limits, use, &page_count, &run->shortage))
        page_count = 0;
    run->page_count = MIN(run->page_count, page_count);

    Layout layout = layout_make(run->options, run->topology.rank_count, 0, run->limits.rows);
    text_buffer_format(run->out, "%4d  %5d  %11.2f  %11.2f  %6.2f  %16zu  %9d\n", number,
                       layout_shard_of(&layout, number), use->weight_bytes / GIB, use->working_bytes / GIB,
                       memory_plan_pool_bytes(&rank->policy, &run->limits, use, page_count) / GIB,
                       (use->page_bytes + use->window_page_bytes) / run->limits.page_tokens,
                       MAX(page_count - 1, 0) * run->limits.page_tokens);
}

static bool plan_rank(DryRun *run, Error *error)
{
    Rank rank = {.config = run->config,
                 .policy = {run->options, &run->topology, &run->config, &run->device},
                 .use.total_bytes = run->total_bytes};
    bool ok = rank_record(&rank, error) && formats_check_split(&rank.model.manifest, error);
    if (ok)
        write_rank(run, &rank);
    rank_close(&rank);
    return ok;
}

static void write_verdict(const DryRun *run)
{
    int32_t shard_count = options_shard_count(run->options);
    text_buffer_format(run->out,
                       "\nWorking memory here leaves out the kernels' own and NCCL's, which only a start measures.\n");
    if (run->page_count == 0) {
        text_buffer_format(run->out, "It does not fit. %s\n", run->shortage.message);
        return;
    }
    int32_t shard_tokens = (run->page_count - 1) * run->limits.page_tokens;
    text_buffer_format(
        run->out, "It fits, with room for %" PRId64 " tokens of KV and %d running requests in %d shard%s.\n",
        (int64_t)shard_tokens * shard_count, run->limits.slots * shard_count, shard_count, shard_count > 1 ? "s" : "");
    if (shard_tokens < run->config.context_tokens)
        text_buffer_format(run->out, "A request can have only %d tokens, short of the model's context of %d.\n",
                           shard_tokens, run->config.context_tokens);
}

bool dry_run_write(const Options *options, const char *model_folder, const char *draft_folder, TextBuffer *out,
                   Error *error)
{
    int32_t host_workers = DIVIDE_UP(options->tp_size * options_instance_count(options), options->nnodes);
    DryRun run = {.options = options,
                  .topology = {.model_folder = model_folder,
                               .draft_folder = draft_folder,
                               .rank_count = options->tp_size,
                               .device_index = options->base_gpu_id,
                               .device_shares = options->gpu_id_step == 0 ? host_workers : 1,
                               .host_shares = host_workers,
                               .thread_count = options->cpu_threads},
                  .out = out,
                  .page_count = INT32_MAX};
    if (!rank_read_config(&run.config, options, model_folder, error) || !find_device(&run, error))
        return false;
    write_heading(&run);
    for (; run.topology.rank < options->tp_size; run.topology.rank++)
        if (!plan_rank(&run, error))
            return false;
    write_verdict(&run);
    return true;
}
