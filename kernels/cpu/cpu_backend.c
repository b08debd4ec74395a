#include "kernels/cpu/cpu_backend.h"

#include <omp.h>
#include <stdio.h>
#include <string.h>

#include "common/arithmetic.h"
#include "common/cgroup.h"
#include "common/clock.h"
#include "kernels/cpu/collectives.h"
#include "kernels/cpu/cpu_copier.h"
#include "kernels/cpu/cpu_ops.h"
#include "kernels/cpu/host_memory.h"

typedef struct {
    Backend base;
    CpuContext context;
    HostMemory memory;
    Peers *peers;
    int32_t shard_count;
    int64_t fence_ns[FENCE_COUNT];
} CpuBackend;

static CpuBackend *cpu_of(Backend *backend)
{
    return (CpuBackend *)backend;
}

static void destroy(Backend *backend)
{
    host_memory_release_all(&cpu_of(backend)->memory);
    free(backend);
}

static void measure_memory(Backend *backend, size_t *free_bytes, size_t *total_bytes)
{
    MemoryBudget budget = cgroup_memory_budget("");
    size_t promised_bytes = host_memory_untouched_bytes(&cpu_of(backend)->memory);
    *free_bytes = budget.free_bytes - MIN(budget.free_bytes, promised_bytes);
    *total_bytes = budget.total_bytes;
}

static void *allocate(Backend *backend, size_t bytes, Error *error)
{
    return host_memory_allocate(&cpu_of(backend)->memory, bytes, error);
}

static void release(Backend *backend, void *memory)
{
    host_memory_release(&cpu_of(backend)->memory, memory);
}

static bool vacate(Backend *backend, void *memory, Error *error)
{
    return host_memory_vacate(&cpu_of(backend)->memory, memory, error);
}

/* Its pages come back as they are touched. */
static bool occupy(Backend *backend, void *memory, Error *error)
{
    (void)backend, (void)memory, (void)error;
    return true;
}

static bool copy(Backend *backend, void *to, const void *from, size_t bytes, Error *error)
{
    (void)backend, (void)error;
    if (bytes > 0)
        memcpy(to, from, bytes);
    return true;
}

static bool check_op(const Op *op, Error *error)
{
    if (op->kind == OP_LATENT_ATTENTION && latent_entry_width(&op->latent_attention.spec) > ATTEND_WIDTH_MAX)
        return error_set(error, ERROR_UNSUPPORTED,
                         "The CPU backend takes a kv_lora_rank and qk_rope_head_dim of up to %d together, not %d.",
                         ATTEND_WIDTH_MAX, latent_entry_width(&op->latent_attention.spec));
    if (op->kind != OP_ATTENTION)
        return true;
    int32_t width = op->attention.spec.head_width;
    if (width > ATTEND_WIDTH_MAX || width % 2 != 0)
        return error_set(error, ERROR_UNSUPPORTED, "The CPU backend takes heads of an even width up to %d, not %d.",
                         ATTEND_WIDTH_MAX, width);
    return true;
}

static size_t workspace_bytes(const CpuBackend *cpu, const Op *op, const BatchLimits *limits)
{
    switch (op->kind) {
    case OP_LINEAR:
        return cpu_linear_workspace_bytes(&op->linear);
    case OP_LOW_RANK:
        return cpu_low_rank_workspace_bytes(&cpu->context, &op->low_rank);
    case OP_EXPERTS:
        return cpu_experts_workspace_bytes(&op->experts);
    case OP_ATTENTION:
        return cpu_attention_workspace_bytes(&cpu->context);
    case OP_LATENT_ATTENTION:
        return cpu_latent_attention_workspace_bytes(&cpu->context);
    case OP_RANGE_ATTENTION:
        return cpu_range_attention_workspace_bytes(&cpu->context, &op->range_attention);
    case OP_INDEX_TOKENS:
        return cpu_index_workspace_bytes(&cpu->context, limits);
    case OP_SAMPLE:
        return cpu_sample_workspace_bytes(&cpu->context, &op->sample);
    default:
        return op_is_collective(op) ? cpu_collective_workspace_bytes(op, cpu->shard_count) : 0;
    }
}

static bool prepare(Backend *backend, OpList forward, OpList head, const BatchLimits *limits, Error *error)
{
    CpuBackend *cpu = cpu_of(backend);
    CHECK(__builtin_popcount(limits->page_tokens) == 1);
    for (size_t i = 0; i < forward.count + head.count; i++) {
        const Op *op = i < forward.count ? &forward.items[i] : &head.items[i - forward.count];
        if (!check_op(op, error))
            return false;
        size_t bytes = workspace_bytes(cpu, op, limits);
        backend->info.workspace_bytes = MAX(backend->info.workspace_bytes, bytes);
    }
    backend->info.attention_backend = "cpu";
    cpu->context.workspace = allocate(backend, backend->info.workspace_bytes, error);
    return cpu->context.workspace != NULL;
}

static bool run_op(const CpuBackend *cpu, const Op *op, const Launch *launch, Error *error)
{
    const CpuContext *context = &cpu->context;
    int32_t rows = launch->shape.rows;
    if (rows == 0 && op->kind != OP_BEGIN_STEP && !op_is_collective(op))
        return true;
    switch (op->kind) {
    case OP_BEGIN_STEP:
        cpu_begin_step(launch->batch, rows);
        break;
    case OP_ROPE_ANGLES:
        cpu_rope_angles(context, &op->rope_angles, launch);
        break;
    case OP_EMBED:
        cpu_embed(context, &op->embed, launch);
        break;
    case OP_ADD_NORM:
        cpu_add_norm(context, &op->add_norm, rows);
        break;
    case OP_LINEAR:
        cpu_linear(context, &op->linear, rows);
        break;
    case OP_PLAN_ADAPTERS:
        cpu_plan_adapters(&op->plan_adapters, launch);
        break;
    case OP_LOW_RANK:
        cpu_low_rank(context, &op->low_rank, rows);
        break;
    case OP_EXPERTS:
        cpu_experts(context, &op->experts, rows);
        break;
    case OP_POINTWISE:
        cpu_pointwise(context, &op->pointwise, rows);
        break;
    case OP_BLOCK_MASK:
        cpu_block_mask(context, &op->block_mask, launch->batch);
        break;
    case OP_INDEX_TOKENS:
        cpu_index_tokens(context, &op->index_tokens, launch->batch);
        break;
    case OP_ATTENTION:
        cpu_attention(context, &op->attention, launch->batch);
        break;
    case OP_LATENT_ATTENTION:
        cpu_latent_attention(context, &op->latent_attention, launch->batch);
        break;
    case OP_SELECT_ROWS:
        cpu_select_rows(context, &op->select_rows, launch->logits);
        break;
    case OP_SAMPLE:
        cpu_sample(context, &op->sample, launch);
        break;
    case OP_GUESS:
        cpu_guess(context, &op->guess, launch);
        break;
    case OP_COPY_ROWS:
        cpu_copy_rows(&op->copy_rows, rows);
        break;
    case OP_TAKE_ROWS:
        cpu_take_rows(context, &op->take_rows, rows);
        break;
    case OP_LAYER_NORM:
        cpu_layer_norm(context, &op->layer_norm, rows);
        break;
    case OP_ACTIVATE:
        cpu_activate(context, &op->activate, rows);
        break;
    case OP_AXIS_ANGLES:
        cpu_axis_angles(context, &op->axis_angles, rows);
        break;
    case OP_STORE_KV:
        cpu_store_kv(context, &op->store_kv, launch->batch, rows);
        break;
    case OP_RANGE_ATTENTION:
        cpu_range_attention(context, &op->range_attention, launch->batch, rows);
        break;
    case OP_POOL:
        cpu_pool(context, &op->pool, launch->logits);
        break;
    case OP_ALL_REDUCE:
    case OP_ALL_GATHER:
    case OP_GATHER_ROWS:
    case OP_SCATTER_ROWS:
        return cpu_collective(cpu->peers, op, launch, context->workspace, error);
    case OP_PLAN_ATTENTION: /* threads take tasks as they come free */
    case OP_KIND_COUNT:
        break;
    }
    return true;
}

static bool run(Backend *backend, OpList ops, const Launch *launch, Error *error)
{
    for (const Op *op = ops.items; op < ops.items + ops.count; op++) {
        Launch own = launch_of_op(launch, op);
        if (!run_op(cpu_of(backend), op, &own, error))
            return false;
    }
    return true;
}

static bool place_fence(Backend *backend, int32_t fence, Error *error)
{
    (void)error;
    cpu_of(backend)->fence_ns[fence] = clock_now_ns();
    return true;
}

static FenceStatus poll_fence(Backend *backend, int32_t fence, Error *error)
{
    (void)backend, (void)fence, (void)error;
    return FENCE_PASSED;
}

static double seconds_between(Backend *backend, int32_t earlier_fence, int32_t later_fence)
{
    const int64_t *fence_ns = cpu_of(backend)->fence_ns;
    return (double)(fence_ns[later_fence] - fence_ns[earlier_fence]) / NS_PER_SECOND;
}

/* NULL if the host lacks the level. */
static const Routines *routines_at(CpuLevel level)
{
#ifdef __x86_64__
    /* Every processor with these two has F16C. */
    if (level == CPU_LEVEL_AVX2 && __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma"))
        return &avx2_routines;
    if (level == CPU_LEVEL_AVX512 && __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
        __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl"))
        return &avx512_routines;
#endif
    return level == CPU_LEVEL_PORTABLE ? &portable_routines : NULL;
}

/* The CPU has one way to attend, which serves every model and every mask rule. */
static bool check_attention_backend(const char *name, Error *error)
{
    return !name || strcmp(name, "cpu") == 0 || strcmp(name, "flex_attention") == 0 ||
           error_set(error, ERROR_BAD_REQUEST, "The attention backend %s needs a GPU; the CPU has one of its own.",
                     name);
}

Backend *cpu_backend_create_at(CpuLevel level, const BackendConfig *config, Error *error)
{
    if (!check_attention_backend(config->attention_backend, error) ||
        !check_attention_backend(config->prefill_attention_backend, error) ||
        !check_attention_backend(config->decode_attention_backend, error))
        return NULL;
    const Routines *routines = routines_at(level);
    if (!routines) {
        error_write(error, ERROR_UNAVAILABLE, "This processor lacks the instructions of CPU level %d.", level);
        return NULL;
    }
    CpuBackend *cpu = NEW(CpuBackend);
    cpu->base = (Backend){
        .info = {.kind = "cpu", .activation_dtype = DTYPE_F32},
        .destroy = destroy,
        .memory = measure_memory,
        .allocate = allocate,
        .allocate_staging = allocate,
        .allocate_exchanged = allocate,
        .release = release,
        .allocate_vacatable = allocate,
        .vacate = vacate,
        .occupy = occupy,
        .store = copy,
        .open_copier = cpu_copier_open,
        .prepare = prepare,
        .upload = copy,
        .download = copy,
        .run = run,
        .place_fence = place_fence,
        .poll_fence = poll_fence,
        .seconds_between = seconds_between,
    };
    int32_t threads = config->thread_count > 0 ? config->thread_count : omp_get_num_procs();
    cpu->context = (CpuContext){.routines = routines, .thread_count = threads};
    cpu->peers = config->peers;
    cpu->shard_count = config->shard_count;
    snprintf(cpu->base.info.name, sizeof cpu->base.info.name, "CPU (%s, %d thread%s)", routines->name, threads,
             threads == 1 ? "" : "s");
    return &cpu->base;
}

Backend *cpu_backend_create(const BackendConfig *config, Error *error)
{
    CpuLevel level = CPU_LEVEL_COUNT - 1;
    while (!routines_at(level))
        level--;
    return cpu_backend_create_at(level, config, error);
}
