#include "tp_worker/rank.h"

#include <sched.h>

#include "common/arithmetic.h"
#include "common/clock.h"
#include "common/fingerprint.h"
#include "tp_worker/dealer.h"
#include "tp_worker/digest.h"
#include "tp_worker/upkeep/same_model.h"

enum {
    DEFAULT_GRAPH_ROWS = 256,
};

static size_t weight_bytes(const Rank *rank)
{
    return manifest_bytes(&rank->model.manifest) + manifest_bytes(&rank->speculator.drafter.draft.model.manifest);
}

bool rank_record(Rank *rank, Error *error)
{
    const MemoryPolicy *policy = &rank->policy;
    ModelPlacement placement = {.rank = policy->topology->rank,
                                .rank_count = policy->topology->rank_count,
                                .activation_dtype = policy->device->activation_dtype,
                                .shard_count = options_shard_count(policy->options),
                                .splits_steps = policy->options->enable_two_batch_overlap};
    Speculator *speculator = &rank->speculator;
    DraftSource draft = {policy->options, &rank->config, policy->topology->model_folder,
                         policy->topology->draft_folder};
    if (!memory_plan_limits(policy, rank->use.total_bytes, &placement.limits, error) ||
        !speculator_start(speculator, &draft, &placement, error) ||
        !adapter_store_plan(policy->options, &placement.adapters, error))
        return false;
    model_record(&rank->model, &rank->config, &placement);
    placement.adapters = (AdapterLimits){0}; /* a draft only guesses, and does so without them */
    speculator_record(speculator, &rank->model, &placement);
    rank->buffers = step_buffers_plan(&placement.limits, rank->config.vocabulary_size, rank->model.second_half_row,
                                      speculator->table.branches > 1);
    rank->activation_bytes = program_plan(rank->model.program);
    rank->use.weight_bytes = weight_bytes(rank);
    rank->use.working_bytes = rank->activation_bytes + rank->buffers.device_bytes +
                              adapter_sites_bytes(&rank->model.adapters) + speculator_working_bytes(speculator);
    rank->feeder = feeder_create(&rank->model, &rank->config, &placement.limits);
    rank->use.working_bytes += rank->feeder ? feeder_device_bytes(rank->feeder) : 0;
    rank->use.page_bytes = model_page_bytes(&rank->model) + placement.limits.page_tokens * sizeof(int32_t);
    rank->use.window_page_bytes = model_window_page_bytes(&rank->model);
    return true;
}

static bool open_checkpoint(Rank *rank, Error *error)
{
    if (!drafter_open_checkpoint(&rank->speculator.drafter, error))
        return false;
    if (strcmp(rank->policy.options->load_format, "dummy") == 0)
        return true;
    rank->checkpoint = checkpoint_open_and_adopt(rank->policy.topology->model_folder, &rank->model.manifest,
                                                 rank->policy.topology->rank == 0, error);
    rank->use.weight_bytes = weight_bytes(rank);
    return rank->checkpoint != NULL;
}

int32_t rank_loading_cores(const Rank *rank)
{
    const Topology *topology = rank->policy.topology;
    cpu_set_t cores;
    int32_t count = sched_getaffinity(0, sizeof cores, &cores) == 0 ? CPU_COUNT(&cores) : 1;
    return MAX(count / MAX(topology->host_shares, 1), topology->thread_count);
}

/* For the weights and the KV pool. */
static char *allocate_block(const Rank *rank, size_t bytes, Error *error)
{
    Backend *backend = rank->backend;
    return (rank->policy.options->enable_memory_saver ? backend->allocate_vacatable : backend->allocate)(backend, bytes,
                                                                                                         error);
}

static bool start_loading(Rank *rank, Error *error)
{
    Backend *backend = rank->backend;
    rank->load_start_ns = clock_now_ns();
    rank->weight_block = allocate_block(rank, manifest_bytes(&rank->model.manifest), error);
    if (!rank->weight_block)
        return error_prefix(error, "The weights do not fit on %s (a larger --tp splits them)", backend->info.name);
    manifest_bind(&rank->model.manifest, rank->weight_block);
    rank->loader = loader_start(backend, &rank->model.manifest, rank->checkpoint, rank_loading_cores(rank), error);
    return rank->loader && (!rank->checkpoint || fingerprint_checkpoint(rank->policy.topology->model_folder,
                                                                        &rank->weights_fingerprint, error));
}

bool rank_returns_hidden_states(const Rank *rank)
{
    return rank->policy.options->enable_return_hidden_states || rank->config.encoder.pooling.pooling;
}

static bool take_working_memory(Rank *rank, Error *error)
{
    Backend *backend = rank->backend;
    void *block = backend->allocate_exchanged(backend, rank->activation_bytes, error);
    const Tensor *hidden_states = rank_returns_hidden_states(rank) ? rank->model.hidden_states : NULL;
    if (!block || !step_buffers_allocate(&rank->buffers, backend, hidden_states, error))
        return error_prefix(error, "No room to work in (lower --chunked-prefill-size or --max-running-requests)");
    program_bind(rank->model.program, block);
    if (rank->model.adapters.plan && !(rank->adapters = adapter_store_create(backend, &rank->model, error)))
        return false;
    if (!speculator_allocate(&rank->speculator, backend, &rank->buffers, error))
        return false;
    if (rank->feeder && !feeder_allocate(rank->feeder, backend, &rank->buffers.batch, error))
        return error_prefix(error, "No room for the encoder to work in (lower --context-length)");
    rank->use.working_bytes += backend->info.workspace_bytes;
    backend->memory(backend, &rank->use.free_bytes, &rank->use.total_bytes);
    return true;
}

static bool prepare_backend(Rank *rank, Error *error)
{
    const Program *program = rank->model.program;
    const Program *draft = rank->speculator.drafter.draft.model.program, *tower = rank->model.inputs.tower;
    OpList parts[] = {program_head(program), draft ? program_ops(draft) : (OpList){0},
                      tower ? program_ops(tower) : (OpList){0}};
    ARRAY(Op) others = {0};
    for (const OpList *part = parts; part < parts + COUNT_OF(parts); part++)
        for (size_t i = 0; i < part->count; i++)
            array_push(&others, part->items[i]);
    bool ok = rank->backend->prepare(rank->backend, program_forward(program), (OpList){others.items, others.count},
                                     &rank->buffers.batch.limits, error);
    free(others.items);
    return ok;
}

bool rank_open(Rank *rank, const ModelConfig *config, Backend *backend, const Options *options,
               const Topology *topology, Error *error)
{
    *rank = (Rank){.config = *config, .backend = backend, .policy = {options, topology, &rank->config, &backend->info}};
    const BatchLimits *limits = &rank->buffers.batch.limits;
    backend->memory(backend, &rank->use.free_bytes, &rank->use.total_bytes);
    return rank_record(rank, error) && open_checkpoint(rank, error) &&
           model_tune_experts(&rank->model, &backend->info, topology->rank == 0, error) &&
           prepare_backend(rank, error) && start_loading(rank, error) && take_working_memory(rank, error) &&
           memory_plan_pages(&rank->policy, limits, &rank->use, &rank->page_count, error);
}

static void lay_out_pools(Tensor *const *pools, size_t count, int32_t page_count, Dealer *dealer)
{
    for (size_t i = 0; i < count; i++) {
        pools[i]->rows = page_count;
        deal_tensor(dealer, pools[i]);
    }
}

int32_t rank_window_page_count(const Rank *rank)
{
    return memory_plan_window_pages(&rank->policy, &rank->buffers.batch.limits, rank->page_count);
}

static size_t lay_out_kv(Rank *rank, void *block)
{
    Dealer dealer = {block, 0};
    const Model *model = &rank->model;
    StepBuffers *buffers = &rank->buffers;
    lay_out_pools(model->kv_pools.items, model->kv_pools.count, rank->page_count, &dealer);
    lay_out_pools(model->window_pools.items, model->window_pools.count, rank_window_page_count(rank), &dealer);
    buffers->batch.kv_tokens = buffers->second_batch.kv_tokens =
        deal(&dealer, rank->page_count, buffers->batch.limits.page_tokens * sizeof(int32_t));
    return dealer.used_bytes;
}

static bool make_pool(Rank *rank, Error *error)
{
    rank->pool_block = allocate_block(rank, lay_out_kv(rank, NULL), error);
    if (!rank->pool_block)
        return error_prefix(error, "The KV cache does not fit (lower --mem-fraction-static)");
    lay_out_kv(rank, rank->pool_block);
    return true;
}

static bool finish_loading(Rank *rank, Error *error)
{
    bool ok = loader_finish(rank->loader, error);
    rank->loader = NULL;
    if (ok && rank->policy.topology->rank == 0)
        log_info("%s the weights of %s in %.2f s", rank->checkpoint ? "Loaded" : "Made up", rank->config.architecture,
                 clock_seconds_since(rank->load_start_ns));
    checkpoint_close(rank->checkpoint);
    rank->checkpoint = NULL;
    return ok;
}

static void *refuse_allocation(Backend *backend, size_t bytes, Error *error)
{
    error_write(error, ERROR_SYSTEM, "%zu bytes of %s were asked for after start-up.", bytes, backend->info.name);
    return NULL;
}

/* The pool has all that was left, so memory taken later would run out only under load. This way any test finds it. */
static void forbid_allocation(Backend *backend)
{
    backend->allocate = backend->allocate_exchanged = backend->allocate_vacatable = refuse_allocation;
}

bool rank_complete(Rank *rank, int32_t page_count, Error *error)
{
    if (page_count < 2 || page_count > rank->page_count)
        return error_set(error, ERROR_SYSTEM, "The scheduler asks for %d pages, and there is room for %d.", page_count,
                         rank->page_count);
    rank->page_count = page_count;
    memory_plan_log(&rank->policy, &rank->buffers.batch.limits, &rank->use, page_count);
    if (!make_pool(rank, error))
        return false;
    forbid_allocation(rank->backend);
    return finish_loading(rank, error) && drafter_finish_loading(&rank->speculator.drafter, error);
}

void rank_close(Rank *rank)
{
    loader_cancel(rank->loader);
    adapter_store_destroy(rank->adapters);
    checkpoint_close(rank->checkpoint);
    speculator_release(&rank->speculator);
    feeder_destroy(rank->feeder);
    if (rank->backend)
        rank->backend->destroy(rank->backend);
    model_release(&rank->model);
}

static int32_t graph_rows(const Rank *rank)
{
    const Options *options = rank->policy.options;
    if (options->disable_cuda_graph || !rank->backend->capture)
        return 0;
    return MIN(options->cuda_graph_max_bs > 0 ? options->cuda_graph_max_bs : DEFAULT_GRAPH_ROWS,
               rank->buffers.batch.limits.slots);
}

Layout rank_layout(const Rank *rank)
{
    return layout_make(rank->policy.options, rank->policy.topology->rank_count, graph_rows(rank),
                       rank->buffers.batch.limits.rows);
}

Pb__Capacity rank_capacity(const Rank *rank)
{
    const DeviceInfo *device = &rank->backend->info;
    const BatchLimits *limits = &rank->buffers.batch.limits;
    Pb__Capacity capacity = PB__CAPACITY__INIT;
    capacity.device = (char *)device->kind;
    capacity.device_name = (char *)device->name;
    capacity.dtype = (char *)dtype_name(rank->config.dtype);
    capacity.attention_backend =
        rank->config.encoder.structure == STRUCTURE_DECODER ? (char *)device->attention_backend : "range";
    capacity.vocabulary_size = rank->config.vocabulary_size;
    capacity.context_tokens = rank->config.context_tokens;
    capacity.page_tokens = limits->page_tokens;
    capacity.page_count = rank->page_count;
    capacity.slot_count = limits->slots;
    capacity.step_tokens = limits->rows;
    capacity.graph_tokens = graph_rows(rank);
    capacity.weight_bytes = rank->use.weight_bytes;
    capacity.page_bytes = rank->use.page_bytes;
    capacity.working_bytes = rank->use.working_bytes;
    capacity.weights_fingerprint = rank->weights_fingerprint;
    capacity.has_settings_digest = true;
    capacity.settings_digest = same_model_digest(&rank->config);
    capacity.has_window_tokens = capacity.has_window_page_count = capacity.has_window_page_bytes = true;
    capacity.window_tokens = limits->window_tokens;
    capacity.window_page_count = rank_window_page_count(rank);
    capacity.window_page_bytes = rank->use.window_page_bytes;
    capacity.has_keeps_prompts_whole = capacity.keeps_prompts_whole =
        mask_looks_ahead(rank->config.mask.rule) || encoder_is_bidirectional(&rank->config.encoder);
    return capacity;
}

uint64_t rank_model_digest(const Rank *rank)
{
    const ModelConfig *config = &rank->config;
    uint64_t digest = digest_add(manifest_digest(&rank->model.manifest), config->query_heads);
    digest = drafter_add_to_digest(&rank->speculator.drafter, digest);
    return digest_add_float(digest_add_float(digest, config->norm_epsilon), (float)config->rope.amplitude);
}
