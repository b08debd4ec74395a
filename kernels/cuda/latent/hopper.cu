#include <algorithm>

#include "kernels/cuda/attention/carver.cuh"
#include "kernels/cuda/attention/tensor_cores.cuh"
#include "kernels/cuda/latent/kernels.cuh"
#include "kernels/cuda/latent/latent.cuh"

namespace
{

constexpr int EXPANDED_WIDTH = PLAIN_KEY_WIDTH + VALUE_WIDTH;

/* The two ways differ in multiply-adds by so much for each pair of a query and a key, and for each cached token. A step
 * whose lengths the host does not know, such as a captured one, is absorbed. */
bool expansion_pays(const Shape &shape)
{
    constexpr double SAVED_PER_PAIR = ENTRY_WIDTH + LATENT_WIDTH - EXPANDED_WIDTH - ROTATED_WIDTH;
    constexpr double SPENT_PER_TOKEN = LATENT_WIDTH * EXPANDED_WIDTH;
    const double cached_tokens = double(shape.long_pages) * PAGE_TOKENS - shape.rows;
    return shape.long_pages > 0 && double(shape.long_pairs) * SAVED_PER_PAIR > cached_tokens * SPENT_PER_TOKEN;
}

/* The arrays lie in the same places whatever the shape is. */
LatentPlan lay_out(const Context &context, const AttentionSpec &spec, const Shape &shape, Carver &workspace)
{
    const size_t rows = context.limits.rows, heads = spec.query_heads;
    LatentPlan plan = {};
    plan.heads = spec.query_heads;
    plan.splits_keys = !context.deterministic;
    plan.expands = shape.has_long && !context.deterministic && expansion_pays(shape);
    plan.absorbed = {shape.has_short, shape.has_long && !plan.expands};
    plan.item_rows = std::max(BLOCK_QUERIES / plan.heads, 1);
    plan.team_blocks = DIVIDE_UP(plan.heads, BLOCK_QUERIES);
    plan.teams = std::max(context.sm_count / plan.team_blocks, 1);
    /* Twice a step's rows take about the room that the absorbed queries need anyway. */
    plan.chunk_pages = DIVIDE_UP(2 * context.limits.rows, PAGE_TOKENS);

    /* Only a run's first and last stretches can be parts. */
    const size_t parts = size_t(2) * plan.teams * plan.team_blocks * BLOCK_QUERIES;
    workspace.carve(plan.counts, 1);
    workspace.carve(plan.stretches, 1 + plan.teams + rows);
    workspace.carve(plan.row_parts, rows);
    workspace.carve(plan.split_rows, rows);
    workspace.carve(plan.part_columns, parts * LATENT_WIDTH);
    workspace.carve(plan.part_log_sums, parts);
    workspace.carve(plan.prompts, context.limits.slots + 1);
    workspace.carve(plan.log_sums, rows * heads);

    /* One way ends before the other begins, so their large buffers overlap. */
    const size_t chunk_tokens = size_t(plan.chunk_pages) * PAGE_TOKENS;
    uint16_t *values;
    workspace.carve(values,
                    std::max(rows * heads * ENTRY_WIDTH, chunk_tokens * (LATENT_WIDTH + heads * EXPANDED_WIDTH)));
    plan.queries = plan.chunk_latents = values;
    plan.keys_and_values = values + chunk_tokens * LATENT_WIDTH;
    return plan;
}

bool supports(const Context &context, const AttentionSpec &spec, Error *error)
{
    const LatentSpec &latent = spec.latent;
    if (latent.width != LATENT_WIDTH || spec.head_width != ROTATED_WIDTH || latent.key_width != PLAIN_KEY_WIDTH ||
        latent.value_width != VALUE_WIDTH)
        return error_set(error, ERROR_UNSUPPORTED,
                         "Tensor-core latent attention needs a kv_lora_rank, qk_rope_head_dim, qk_nope_head_dim and "
                         "v_head_dim of %d, %d, %d and %d, not %d, %d, %d and %d.",
                         LATENT_WIDTH, ROTATED_WIDTH, PLAIN_KEY_WIDTH, VALUE_WIDTH, latent.width, spec.head_width,
                         latent.key_width, latent.value_width);
    return check_hopper(context, error) && check_narrow_type(spec, error);
}

size_t workspace_bytes(const Context &context, const AttentionSpec &spec)
{
    Carver measure = {0};
    lay_out(context, spec, Shape{}, measure);
    return measure.next;
}

bool plan(const Context &context, const AttentionSpec &spec, const Launch &step, void *workspace, Error *error)
{
    Carver carver = {reinterpret_cast<uintptr_t>(workspace)};
    return plan_latent_step(context, lay_out(context, spec, step.shape, carver), *step.batch, error);
}

bool run_expanded(const LatentStep &step, int pages, Linear *linear, Error *error)
{
    if (!run_prepare_prompts(step, error))
        return false;
    for (int first = 0; first < pages; first += step.plan.chunk_pages) {
        const Chunk chunk = {first, std::min(step.plan.chunk_pages, pages - first)};
        if (!run_expand(step, chunk, linear, error) || !run_latent_prefill(step, chunk, error))
            return false;
    }
    return true;
}

bool run_planned(const Context &context, const LatentAttentionOp &op, const Launch &step, const LatentPlan &plan,
                 Linear *linear, Error *error)
{
    const int rows = step.shape.rows,
              absorbed_rows = plan.absorbed.has_long ? rows : std::min(rows, context.limits.slots);
    const LatentStep layer = {context, op, *step.batch, plan, rows, absorbed_rows};
    return (!plan.expands || run_expanded(layer, step.shape.long_pages, linear, error)) &&
           (!plan.absorbed.any() ||
            (run_absorb(layer, error) && run_latent_decode(layer, error) && run_finish(layer, error)));
}

bool run(const Context &context, const LatentAttentionOp &op, const Launch &step, void *workspace, Linear *linear,
         Error *error)
{
    Carver carver = {reinterpret_cast<uintptr_t>(workspace)};
    return run_planned(context, op, step, lay_out(context, op.spec, step.shape, carver), linear, error);
}

} // namespace

bool run_hopper_over_chosen(const Context &context, const LatentAttentionOp &op, const Launch &step, void *workspace,
                            Error *error)
{
    Carver carver = {reinterpret_cast<uintptr_t>(workspace)};
    Shape unexpanded = step.shape;
    unexpanded.long_pages = 0;
    LatentPlan plan = lay_out(context, op.spec, unexpanded, carver);
    plan.chosen_count = op.chosen_tokens->columns;
    plan.item_rows = 1;
    return plan_latent_step(context, plan, *step.batch, error) && run_planned(context, op, step, plan, nullptr, error);
}

const AttentionBackend HOPPER_LATENT_ATTENTION = {"hopper", supports, workspace_bytes, plan, nullptr, run};
