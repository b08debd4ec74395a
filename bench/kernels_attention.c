/* The attention cases of `sluice bench kernels`. A repeat is a whole op, so the norm, rotation and KV write are in the
 * time, and so are latent attention's products with its weights, though only attention's own bytes and operations are
 * counted. */
#include <math.h>

#include "bench/kernels_rig.h"
#include "common/arena.h"
#include "common/arithmetic.h"
#include "common/memory.h"

enum {
    PAGE_TOKENS = 64,
    MARKER_TOKEN = 1,
    INDEX_HEADS = 64,
    INDEX_WIDTH = 128,
};

typedef struct {
    int32_t query_heads;
    int32_t kv_heads;
    int32_t width;
    bool normed;
    LatentSpec latent;
} Heads;

/* Qwen3-0.6B, Llama-3.2-1B and Llama-3.1-8B. */
static const Heads MODELS[] = {
    {16, 8, 128, .normed = true}, {32, 8, 64, .normed = false}, {32, 8, 128, .normed = false}};
/* DeepSeek-V2-Lite and DeepSeek-V3. */
static const Heads LATENT_MODELS[] = {{16, 1, 64, .latent = {512, 128, 128}}, {128, 1, 64, .latent = {512, 128, 128}}};

/* Sequences with `rows` new tokens each, and lengths spread evenly from `shortest` to `longest`. */
typedef struct {
    int32_t count;
    int32_t rows;
    int32_t shortest;
    int32_t longest;
} Sequences;

typedef struct {
    const char *name;
    Sequences kinds[2];    /* short ones first */
    int32_t shared_tokens; /* of all the first kind's lengths */
    bool times_plan;
    DType kv_dtype;      /* if it has 8 bits */
    const char *backend; /* in place of --attention-backend */
    int32_t window_tokens;
    int32_t document_tokens; /* masks a lone prompt, as documents of this length */
    int32_t chosen_tokens;   /* by DeepSeek-V3.2's indexer, whose time counts too */
} Workload;

static const Workload WORKLOADS[] = {
    {.name = "decode 1 x 128", .kinds = {{1, 1, 128, 128}}},
    {.name = "decode 1 x 640", .kinds = {{1, 1, 640, 640}}},
    {.name = "decode 1 x 8192", .kinds = {{1, 1, 8192, 8192}}},
    {.name = "decode 8 x 400", .kinds = {{8, 1, 400, 400}}},
    {.name = "decode 32 x 400", .kinds = {{32, 1, 400, 400}}},
    {.name = "decode 256 x 128-256", .kinds = {{256, 1, 128, 256}}},
    {.name = "decode 256 x 1024", .kinds = {{256, 1, 1024, 1024}}},
    {.name = "decode 128 x 100-2048", .kinds = {{128, 1, 100, 2048}}},
    {.name = "shared 256 x 4096 + 64-320", .kinds = {{256, 1, 4160, 4416}}, .shared_tokens = 4096},
    {.name = "prefill 1 x 8192", .kinds = {{1, 8192, 8192, 8192}}},
    {.name = "prefill 1 x 1024", .kinds = {{1, 1024, 1024, 1024}}},
    {.name = "prefill 8 x 1024", .kinds = {{8, 1024, 1024, 1024}}},
    {.name = "prefill 64 x 128", .kinds = {{64, 128, 128, 128}}},
    {.name = "prefill 64 after 8192", .kinds = {{1, 64, 8256, 8256}}},
    {.name = "mixed 128 x 1024 and 1024", .kinds = {{128, 1, 1024, 1024}, {1, 1024, 1024, 1024}}},
    {.name = "mixed 128 x 1024 and 8 x 1024", .kinds = {{128, 1, 1024, 1024}, {8, 1024, 1024, 1024}}},
    {.name = "mixed 8 x 1024 and 8192", .kinds = {{8, 1, 1024, 1024}, {1, 8192, 8192, 8192}}},
    {.name = "mixed 32 x 400 and 128", .kinds = {{32, 1, 400, 400}, {1, 128, 128, 128}}},
    {.name = "plan 1 x 640", .kinds = {{1, 1, 640, 640}}, .times_plan = true},
    {.name = "plan 256 x 1024", .kinds = {{256, 1, 1024, 1024}}, .times_plan = true},
};

static const Workload BYTE_WORKLOADS[] = {
    {.name = "e4m3 decode 1 x 640", .kinds = {{1, 1, 640, 640}}, .kv_dtype = DTYPE_E4M3},
    {.name = "e4m3 decode 32 x 400", .kinds = {{32, 1, 400, 400}}, .kv_dtype = DTYPE_E4M3},
    {.name = "e4m3 decode 256 x 1024", .kinds = {{256, 1, 1024, 1024}}, .kv_dtype = DTYPE_E4M3},
    {.name = "e5m2 decode 256 x 1024", .kinds = {{256, 1, 1024, 1024}}, .kv_dtype = DTYPE_E5M2},
    {.name = "e4m3 prefill 1 x 8192", .kinds = {{1, 8192, 8192, 8192}}, .kv_dtype = DTYPE_E4M3},
    {.name = "e4m3 prefill 8 x 1024", .kinds = {{8, 1024, 1024, 1024}}, .kv_dtype = DTYPE_E4M3},
};

static const Workload LATENT_WORKLOADS[] = {
    {.name = "decode 1 x 128", .kinds = {{1, 1, 128, 128}}},
    {.name = "decode 1 x 640", .kinds = {{1, 1, 640, 640}}},
    {.name = "decode 1 x 8192", .kinds = {{1, 1, 8192, 8192}}},
    {.name = "decode 8 x 400", .kinds = {{8, 1, 400, 400}}},
    {.name = "decode 32 x 400", .kinds = {{32, 1, 400, 400}}},
    {.name = "decode 256 x 1024", .kinds = {{256, 1, 1024, 1024}}},
    {.name = "decode 128 x 100-2048", .kinds = {{128, 1, 100, 2048}}},
    {.name = "decode 128 x 4096", .kinds = {{128, 1, 4096, 4096}}},
    {.name = "4 tokens each, 64 x 4096", .kinds = {{64, 4, 4096, 4096}}},
    {.name = "prefill 1 x 8192", .kinds = {{1, 8192, 8192, 8192}}},
    {.name = "prefill 8 x 1024", .kinds = {{8, 1024, 1024, 1024}}},
    {.name = "prefill 2048 after 16384", .kinds = {{1, 2048, 18432, 18432}}},
    {.name = "plan 1 x 640", .kinds = {{1, 1, 640, 640}}, .times_plan = true},
};

/* For the last model of each list. */
static const Workload VARIANT_WORKLOADS[] = {
    {.name = "window 1024, decode 64 x 4096", .kinds = {{64, 1, 4096, 4096}}, .window_tokens = 1024},
    {.name = "window 1024, decode 64 x 32768", .kinds = {{64, 1, 32768, 32768}}, .window_tokens = 1024},
    {.name = "flex decode 256 x 1024", .kinds = {{256, 1, 1024, 1024}}, .backend = "flex_attention"},
    {.name = "flex prefill 1 x 8192", .kinds = {{1, 8192, 8192, 8192}}, .backend = "flex_attention"},
    {.name = "flex 8192 in documents of 8192", .kinds = {{1, 8192, 8192, 8192}}, .document_tokens = 8192},
    {.name = "flex 8192 in documents of 2048", .kinds = {{1, 8192, 8192, 8192}}, .document_tokens = 2048},
    {.name = "flex 8192 in documents of 512", .kinds = {{1, 8192, 8192, 8192}}, .document_tokens = 512},
};

static const Workload SPARSE_WORKLOADS[] = {
    {.name = "at 64k, dense decode 32", .kinds = {{32, 1, 65536, 65536}}},
    {.name = "at 64k, sparse decode 32", .kinds = {{32, 1, 65536, 65536}}, .chosen_tokens = 2048},
    {.name = "at 64k, dense prefill 1024", .kinds = {{1, 1024, 65536, 65536}}},
    {.name = "at 64k, sparse prefill 1024", .kinds = {{1, 1024, 65536, 65536}}, .chosen_tokens = 2048},
};

/* A workload laid out as one step. */
typedef struct {
    BatchCounts counts;
    BatchLimits limits;
    Shape shape;
    SequenceInput *sequences;
    int32_t *page_table;
    int32_t pages;
    double kv_tokens;     /* that must be read */
    double visible_pairs; /* of a row and a key */
} Step;

static void add_sequence(Step *step, const Workload *workload, int32_t rows, int32_t length, int32_t shared_tokens)
{
    int32_t slot = step->counts.sequences++;
    step->sequences[slot] = (SequenceInput){slot, step->counts.rows, rows, length - rows};
    step->counts.rows += rows;
    step->counts.short_sequences += rows == 1;
    int32_t *table = step->page_table + (size_t)slot * step->limits.pages_per_slot;
    int32_t first_key = workload->window_tokens ? MAX(length - rows + 1 - workload->window_tokens, 0) : 0;
    for (int32_t i = first_key / PAGE_TOKENS; i * PAGE_TOKENS < length; i++)
        table[i] = i * PAGE_TOKENS < shared_tokens ? 1 + i : step->pages++;
    if (rows > 1) {
        step->shape.long_pages += DIVIDE_UP(length, PAGE_TOKENS);
        step->shape.long_pairs += (int64_t)rows * length;
    }
    double pairs = rows * (length - first_key - (rows - 1) / 2.0),
           chosen_pairs = (double)rows * workload->chosen_tokens;
    if (workload->document_tokens)
        pairs = rows * (workload->document_tokens + 1) / 2.0;
    step->kv_tokens += workload->chosen_tokens ? MIN(chosen_pairs, length) : length - first_key - shared_tokens;
    step->visible_pairs += workload->chosen_tokens ? chosen_pairs : pairs;
}

static Step lay_out(const Workload *workload, Arena *arena)
{
    const Sequences *kinds = workload->kinds;
    Step step = {
        .counts.prefix_groups = workload->shared_tokens > 0,
        .limits.rows = kinds[0].count * kinds[0].rows + kinds[1].count * kinds[1].rows,
        .limits.slots = kinds[0].count + kinds[1].count,
        .limits.page_tokens = PAGE_TOKENS,
        .limits.pages_per_slot = DIVIDE_UP(MAX(kinds[0].longest, kinds[1].longest), PAGE_TOKENS),
        .pages = 1 + workload->shared_tokens / PAGE_TOKENS,
        .kv_tokens = workload->shared_tokens,
    };
    step.sequences = ARENA_ARRAY(arena, SequenceInput, step.limits.slots);
    step.page_table = ARENA_ARRAY(arena, int32_t, (size_t)step.limits.slots * step.limits.pages_per_slot);
    for (const Sequences *kind = kinds; kind < kinds + COUNT_OF(workload->kinds); kind++)
        for (int32_t i = 0; i < kind->count; i++)
            add_sequence(&step, workload, kind->rows,
                         kind->shortest + (kind->longest - kind->shortest) * i / kind->count,
                         kind == kinds ? workload->shared_tokens : 0);
    step.shape.rows = step.counts.rows;
    step.shape.has_short = step.counts.short_sequences > 0;
    step.shape.has_long = step.shape.long_pages > 0;
    step.shape.has_prefix_groups = step.counts.prefix_groups > 0;
    return step;
}

static const StepInput *store_input(KernelRig *rig, const Step *step, const Workload *workload, Arena *arena)
{
    const BatchCounts *counts = &step->counts;
    size_t bytes = sizeof(StepInput) + counts->sequences * sizeof(SequenceInput) + sizeof(PrefixGroup) +
                   counts->rows * sizeof(int32_t);
    StepInput *input = arena_allocate(arena, 1, bytes);
    input->counts = *counts;
    SequenceInput *sequences = (SequenceInput *)(input + 1);
    for (int32_t i = 0; i < counts->sequences; i++)
        sequences[i] = step->sequences[i];
    if (counts->prefix_groups)
        *(PrefixGroup *)(sequences + counts->sequences) =
            (PrefixGroup){0, workload->kinds[0].count, workload->shared_tokens / PAGE_TOKENS};
    int32_t *tokens = (int32_t *)((PrefixGroup *)(sequences + counts->sequences) + counts->prefix_groups);
    for (int32_t row = 0; workload->document_tokens && row < counts->rows; row += workload->document_tokens)
        tokens[row + workload->document_tokens - 1] = MARKER_TOKEN;
    return kernel_rig_memory(rig, input, bytes);
}

static Batch store_batch(KernelRig *rig, const Step *step, const StepInput *input)
{
    size_t slot_bytes = step->limits.slots * sizeof(int32_t), row_bytes = step->limits.rows * sizeof(int32_t);
    return (Batch){
        .limits = step->limits,
        .input = input,
        .page_table = kernel_rig_memory(rig, step->page_table, slot_bytes * step->limits.pages_per_slot),
        .slot_length = kernel_rig_memory(rig, NULL, slot_bytes),
        .slot_token = kernel_rig_memory(rig, NULL, slot_bytes),
        .kv_tokens = kernel_rig_memory(rig, NULL, sizeof(int32_t) * step->pages * PAGE_TOKENS),
        .counts = kernel_rig_memory(rig, NULL, sizeof(BatchCounts)),
        .sequences = kernel_rig_memory(rig, NULL, step->limits.slots * sizeof(Sequence)),
        .prefix_groups = kernel_rig_memory(rig, NULL, PREFIX_GROUPS_MAX * sizeof(PrefixGroup)),
        .row_token = kernel_rig_memory(rig, NULL, row_bytes),
        .row_position = kernel_rig_memory(rig, NULL, row_bytes),
        .row_kv_index = kernel_rig_memory(rig, NULL, row_bytes),
    };
}

/* These two leave out what each repeat has to itself: the KV pool, and latent attention's weights. */
static Op describe_grouped(KernelRig *rig, AttentionSpec spec, DType dtype, bool normed, const Tensor *angles)
{
    DType activation = kernel_rig_activation_dtype(rig);
    int32_t rows = angles->rows, width = spec.head_width;
    AttentionOp op = {
        .spec = spec,
        .qkv = kernel_rig_tensor(rig, activation, rows, (spec.query_heads + 2 * spec.kv_heads) * width, 2),
        .query_norm = normed ? kernel_rig_tensor(rig, dtype, 1, width, 2) : NULL,
        .key_norm = normed ? kernel_rig_tensor(rig, dtype, 1, width, 2) : NULL,
        .norm_epsilon = 1e-6F,
        .rope_angles = angles,
        .out = kernel_rig_tensor(rig, activation, rows, spec.query_heads * width, 0),
    };
    return (Op){OP_ATTENTION, "attention", .attention = op};
}

static Op describe_latent(KernelRig *rig, AttentionSpec spec, const Tensor *angles)
{
    DType activation = kernel_rig_activation_dtype(rig);
    int32_t rows = angles->rows;
    LatentAttentionOp op = {
        .spec = spec,
        .queries = kernel_rig_tensor(rig, activation, rows, spec.query_heads * latent_query_width(&spec), 2),
        .latents = kernel_rig_tensor(rig, activation, rows, latent_entry_width(&spec), 2),
        .latent_norm = kernel_rig_tensor(rig, spec.kv_dtype, 1, spec.latent.width, 2),
        .norm_epsilon = 1e-6F,
        .rope_angles = angles,
        .out = kernel_rig_tensor(rig, activation, rows, spec.query_heads * spec.latent.value_width, 0),
    };
    return (Op){OP_LATENT_ATTENTION, "attention", .latent_attention = op};
}

static Op describe_mask(KernelRig *rig, const Step *step)
{
    BlockMaskOp op = {MASK_DOCUMENT, MARKER_TOKEN, kernel_rig_tensor(rig, DTYPE_F32, step->pages, PAGE_TOKENS, 0),
                      kernel_rig_tensor(rig, DTYPE_F32, step->counts.rows, 2 * step->limits.pages_per_slot, 0)};
    return (Op){OP_BLOCK_MASK, "mask", .block_mask = op};
}

static Op describe_indexer(KernelRig *rig, const Step *step, int32_t chosen_tokens, DType dtype, const Tensor *angles)
{
    DType activation = kernel_rig_activation_dtype(rig);
    int32_t rows = step->counts.rows;
    IndexTokensOp op = {
        .queries = kernel_rig_tensor(rig, activation, rows, INDEX_HEADS * INDEX_WIDTH, 1),
        .keys = kernel_rig_tensor(rig, activation, rows, INDEX_WIDTH, 1),
        .head_weights = kernel_rig_tensor(rig, DTYPE_F32, rows, INDEX_HEADS, 1),
        .key_norm = kernel_rig_tensor(rig, DTYPE_F32, 1, INDEX_WIDTH, 1),
        .key_bias = kernel_rig_tensor(rig, DTYPE_F32, 1, INDEX_WIDTH, 1),
        .norm_epsilon = 1e-6F,
        .rope_angles = angles,
        .pool = kernel_rig_tensor(rig, dtype, step->pages, PAGE_TOKENS * INDEX_WIDTH, 1),
        .out = kernel_rig_tensor(rig, DTYPE_F32, rows, chosen_tokens, 0),
    };
    return (Op){OP_INDEX_TOKENS, "indexer", .index_tokens = op};
}

static int32_t token_values(const AttentionSpec *spec)
{
    return spec->latent.width ? latent_entry_width(spec) : 2 * spec->kv_heads * spec->head_width;
}

static Op with_own_memory(KernelRig *rig, Op op, const AttentionSpec *spec, int32_t pages)
{
    const Tensor *kv = kernel_rig_tensor(rig, spec->kv_dtype, pages, PAGE_TOKENS * token_values(spec), 2);
    if (op.kind == OP_ATTENTION) {
        op.attention.kv = kv;
        return op;
    }
    int32_t outputs = spec->query_heads * (spec->latent.key_width + spec->latent.value_width);
    op.latent_attention.kv = kv;
    op.latent_attention.expansion = kernel_rig_tensor(rig, spec->kv_dtype, outputs, spec->latent.width, 0.0625F);
    return op;
}

/* As is usual for latent attention, decode is counted in its absorbed form and prefill in its expanded one. */
static KernelWork count_work(const AttentionSpec *spec, const Step *step)
{
    int32_t pair_products = 2 * spec->head_width;
    if (spec->latent.width)
        pair_products = step->counts.rows >= PAGE_TOKENS * step->counts.sequences
                            ? latent_query_width(spec) + spec->latent.value_width
                            : latent_entry_width(spec) + spec->latent.width;
    return (KernelWork){step->kv_tokens * token_values(spec) * (double)dtype_bytes(spec->kv_dtype),
                        step->visible_pairs * 2 * spec->query_heads * pair_products};
}

static void measure(KernelRig *rig, const Heads *heads, const Workload *workload, DType dtype, Arena *arena)
{
    Step step = lay_out(workload, arena);
    Batch batch = store_batch(rig, &step, store_input(rig, &step, workload, arena));
    float scale = 1 / sqrtf((float)(heads->width + heads->latent.key_width));
    AttentionSpec spec = {heads->query_heads, heads->kv_heads, heads->width, scale, dtype, .latent = heads->latent};
    spec.kv_dtype = dtype_is_fp8(workload->kv_dtype) ? workload->kv_dtype : dtype;
    spec.window_tokens = workload->window_tokens;
    spec.mask = workload->document_tokens ? MASK_DOCUMENT : MASK_CAUSAL;
    const Tensor *angles = kernel_rig_tensor(rig, DTYPE_F32, step.counts.rows, heads->width, 0);
    const Tensor *frequencies = kernel_rig_tensor(rig, DTYPE_F32, 1, heads->width / 2, 1);
    Op attention = spec.latent.width ? describe_latent(rig, spec, angles)
                                     : describe_grouped(rig, spec, dtype, heads->normed, angles);
    const Op plan = {OP_PLAN_ATTENTION, "plan", .plan_attention = spec};
    Op setup[4] = {
        {.kind = OP_BEGIN_STEP, .label = "begin"},
        plan,
        {OP_ROPE_ANGLES, "angles", .rope_angles = {frequencies, 1, .out = angles}},
    };
    size_t setup_count = 3;
    if (workload->document_tokens) {
        setup[setup_count] = describe_mask(rig, &step);
        attention.attention.block_mask = setup[setup_count++].block_mask.out;
    } else if (workload->times_plan) {
        /* A plan is for the backend that a layer has picked. */
        setup[setup_count++] = with_own_memory(rig, attention, &spec, step.pages);
    }

    KernelWork work = workload->times_plan ? (KernelWork){0} : count_work(&spec, &step);
    const Tensor *queries = spec.latent.width ? attention.latent_attention.queries : attention.attention.qkv;
    double pool_bytes = (double)step.pages * PAGE_TOKENS * token_values(&spec) * (double)dtype_bytes(spec.kv_dtype);
    int32_t repeats =
        kernel_rig_repeats((workload->chosen_tokens ? pool_bytes : work.bytes) + (double)tensor_bytes(queries));
    Op *timed = ARENA_ARRAY(arena, Op, 2 * (size_t)repeats);
    size_t timed_count = 0;
    for (int32_t i = 0; i < repeats; i++) {
        if (workload->chosen_tokens) {
            timed[timed_count] = describe_indexer(rig, &step, workload->chosen_tokens, dtype, angles);
            attention.latent_attention.chosen_tokens = timed[timed_count++].index_tokens.out;
        }
        timed[timed_count++] = workload->times_plan ? plan : with_own_memory(rig, attention, &spec, step.pages);
    }
    kernel_rig_measure(rig, (OpList){setup, setup_count}, (OpList){timed, timed_count}, repeats,
                       &(Launch){.batch = &batch, .shape = step.shape}, work);
}

static bool run_case(const KernelSettings *settings, const Heads *heads, const Workload *workload, Error *error)
{
    Arena arena = {0};
    const char *name = heads->latent.width
                           ? arena_format(&arena, "latent %d heads %s", heads->query_heads, workload->name)
                           : arena_format(&arena, "attention %d/%dx%d %s", heads->query_heads, heads->kv_heads,
                                          heads->width, workload->name);
    KernelSettings own = *settings;
    if (workload->backend)
        own.backend.attention_backend = workload->backend;
    KernelRig *rig = kernel_rig_open(&own, name);
    if (rig)
        measure(rig, heads, workload, settings->backend.dtype, &arena);
    arena_release(&arena);
    return !rig || kernel_rig_close(rig, error);
}

static bool run_cases(const KernelSettings *settings, const Heads *heads, const Workload *workloads, size_t count,
                      Error *error)
{
    for (size_t i = 0; i < count; i++)
        if (!run_case(settings, heads, &workloads[i], error))
            return false;
    return true;
}

static bool insists_on(const KernelSettings *settings, const char *backend)
{
    return settings->backend.attention_backend && strcmp(settings->backend.attention_backend, backend) == 0;
}

bool bench_attention_kernels(const KernelSettings *settings, Error *error)
{
    bool takes_bytes = settings->backend.dtype != DTYPE_F32 && !insists_on(settings, "ampere");
    for (size_t model = 0; model < COUNT_OF(MODELS); model++)
        if (!run_cases(settings, &MODELS[model], WORKLOADS, COUNT_OF(WORKLOADS), error) ||
            (takes_bytes && !run_cases(settings, &MODELS[model], BYTE_WORKLOADS, COUNT_OF(BYTE_WORKLOADS), error)))
            return false;
    for (size_t model = 0; model < COUNT_OF(LATENT_MODELS); model++)
        if (!run_cases(settings, &LATENT_MODELS[model], LATENT_WORKLOADS, COUNT_OF(LATENT_WORKLOADS), error))
            return false;
    /* The tuned backends, if one is insisted on, lack the variants. */
    return insists_on(settings, "hopper") || insists_on(settings, "ampere") ||
           (run_cases(settings, &MODELS[COUNT_OF(MODELS) - 1], VARIANT_WORKLOADS, COUNT_OF(VARIANT_WORKLOADS), error) &&
            run_cases(settings, &LATENT_MODELS[COUNT_OF(LATENT_MODELS) - 1], SPARSE_WORKLOADS,
                      COUNT_OF(SPARSE_WORKLOADS), error));
}
