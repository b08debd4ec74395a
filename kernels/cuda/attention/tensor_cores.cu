#include "kernels/cuda/attention/tensor_cores.cuh"

#include <numeric>

#include "kernels/cuda/attention/carver.cuh"
#include "kernels/cuda/attention/kernels.cuh"

namespace
{

/* Well under L2's size, since each SM reads through only half of it and queries and outputs pass through it too. */
constexpr int CACHE_BYTES_FOR_KV = 8 << 20;

/* See Plan.page_work. It was found by trial, with both kernels at work. */
constexpr float PAGE_WORK_AT_128 = 0.26f;

struct Kernels {
    int (*tile_rows)(int head_width);
    bool (*prefill)(const LayerStep &step, Error *error);
    bool (*decode)(const LayerStep &step, Error *error);
    bool fuses;
};

constexpr Kernels HOPPER = {prefill_hopper_tile_rows, run_prefill_hopper, run_decode_hopper, true};
constexpr Kernels AMPERE = {prefill_ampere_tile_rows, run_prefill_ampere, run_decode_ampere, false};

Route choose_route(const Context &context, const Kernels &kernels, const Shape &shape)
{
    Route route = {};
    route.decodes = shape.has_short && !context.deterministic;
    route.shares_prefixes = route.decodes && shape.has_prefix_groups;
    route.prefills = shape.has_long || route.shares_prefixes || context.deterministic;
    route.prefilled = {context.deterministic, shape.has_long};
    route.splits_keys = !context.deterministic;
    /* Decode reads what prefill makes of a shared prefix. */
    route.is_fused = kernels.fuses && route.decodes && shape.has_long && !route.shares_prefixes;
    return route;
}

/* The arrays lie in the same places whatever the shape is. */
Plan lay_out(const Context &context, const AttentionSpec &spec, const Kernels &kernels, const Shape &shape,
             Carver &workspace)
{
    const int group = spec.query_heads / spec.kv_heads, tile_rows = kernels.tile_rows(spec.head_width);
    Plan plan = {};
    plan.query_heads = spec.query_heads;
    plan.kv_heads = spec.kv_heads;
    plan.bundles_per_kv_head = DIVIDE_UP(group, BUNDLE_HEADS);
    const int bundles = spec.kv_heads * plan.bundles_per_kv_head;
    const DecodeSize decode =
        decode_size(context, spec, MIN(shape.rows, context.limits.slots) * bundles, shape.has_prefix_groups);
    plan.decode_blocks = decode.blocks;
    plan.decode_stages = decode.stages;
    plan.prefill_blocks = context.sm_count;
    plan.page_work = PAGE_WORK_AT_128 * spec.head_width / 128;
    plan.tile_heads = std::gcd(group, 8);
    plan.tile_tokens = tile_rows / plan.tile_heads;
    plan.cache_tokens = CACHE_BYTES_FOR_KV / (2 * spec.head_width * int(dtype_bytes(spec.kv_dtype)));

    const size_t sequences = MIN(context.limits.slots, context.limits.rows), sources = sequences + PREFIX_GROUPS_MAX;
    const size_t row_tiles = context.limits.rows / plan.tile_tokens + sources;
    const size_t parts = sequences * spec.query_heads + size_t(plan.prefill_blocks) * tile_rows;
    const size_t decode_blocks_max = decode_size(context, spec, context.limits.slots * bundles, true).blocks;
    workspace.carve(plan.segments, 1 + decode_blocks_max + sequences * bundles);
    workspace.carve(plan.letters, decode_blocks_max * BUNDLE_HEADS * spec.head_width / 4);
    workspace.carve(plan.counts, 1);
    workspace.carve(plan.sources, sources);
    workspace.carve(plan.split_sequences, plan.prefill_blocks);
    workspace.carve(plan.tiles, row_tiles * (spec.query_heads / plan.tile_heads) + plan.prefill_blocks);
    workspace.carve(plan.part_columns, parts * spec.head_width);
    workspace.carve(plan.part_log_sums, parts);
    return plan;
}

bool check_heads(const AttentionSpec &spec, Error *error)
{
    if (spec.head_width != 64 && spec.head_width != 128)
        return error_set(error, ERROR_UNSUPPORTED, "Tensor-core attention needs heads of 64 or 128 values, not %d.",
                         spec.head_width);
    return check_narrow_type(spec, error);
}

bool supports_ampere(const Context &, const AttentionSpec &spec, Error *error)
{
    if (dtype_is_fp8(spec.kv_dtype))
        return error_set(error, ERROR_UNSUPPORTED, "It lacks an 8-bit KV cache, which hopper and flex_attention have.");
    return check_heads(spec, error);
}

bool supports_hopper(const Context &context, const AttentionSpec &spec, Error *error)
{
    return check_hopper(context, error) && check_heads(spec, error);
}

template <const Kernels &KERNELS>
size_t workspace_bytes(const Context &context, const AttentionSpec &spec)
{
    Carver measure = {0};
    lay_out(context, spec, KERNELS, Shape{}, measure);
    return measure.next;
}

template <const Kernels &KERNELS>
bool plan(const Context &context, const AttentionSpec &spec, const Launch &step, void *workspace, Error *error)
{
    Carver carver = {reinterpret_cast<uintptr_t>(workspace)};
    return plan_step(context, lay_out(context, spec, KERNELS, step.shape, carver), *step.batch,
                     choose_route(context, KERNELS, step.shape), error);
}

template <const Kernels &KERNELS>
bool run(const Context &context, const AttentionOp &op, const Launch &step, void *workspace, Error *error)
{
    Carver carver = {reinterpret_cast<uintptr_t>(workspace)};
    const Route route = choose_route(context, KERNELS, step.shape);
    const LayerStep layer = {
        context, op, *step.batch, step.shape.rows, lay_out(context, op.spec, KERNELS, step.shape, carver), route};
    const bool prefills_sequences = step.shape.has_long || context.deterministic;
    return (!prefills_sequences || run_store_kv(layer, error)) && (!route.prefills || KERNELS.prefill(layer, error)) &&
           (!route.decodes || KERNELS.decode(layer, error)) &&
           (!prefills_sequences || !route.splits_keys || run_merge(layer, error));
}

} // namespace

bool check_narrow_type(const AttentionSpec &spec, Error *error)
{
    return spec.kv_dtype != DTYPE_F32 ||
           error_set(error, ERROR_UNSUPPORTED, "Tensor-core attention needs bfloat16 or float16, not float32.");
}

bool check_hopper(const Context &context, Error *error)
{
    return runs_hopper_code(context) ||
           error_set(error, ERROR_UNSUPPORTED,
                     "It needs a GPU of compute capability 9.0 (this one has %d.%d) and a build for sm_90a.",
                     context.generation / 10, context.generation % 10);
}

const AttentionBackend HOPPER_ATTENTION = {
    "hopper", supports_hopper, workspace_bytes<HOPPER>, plan<HOPPER>, run<HOPPER>, nullptr, true};
const AttentionBackend AMPERE_ATTENTION = {
    "ampere", supports_ampere, workspace_bytes<AMPERE>, plan<AMPERE>, run<AMPERE>, nullptr, true};
