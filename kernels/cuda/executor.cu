#include "kernels/cuda/executor.cuh"

#include <algorithm>

#include "kernels/cuda/attention/tree.cuh"
#include "kernels/cuda/encoder/encoder.cuh"
#include "kernels/cuda/flex/flex.cuh"
#include "kernels/cuda/guess.cuh"
#include "kernels/cuda/low_rank/low_rank.cuh"
#include "kernels/cuda/ops.cuh"
#include "kernels/cuda/quantized/quantized.cuh"
#include "kernels/cuda/sample.cuh"

struct WorkspaceNeeds {
    size_t attention_bytes;
    size_t draft_attention_bytes;
    size_t tree_bytes;
    size_t sample_bytes;
    size_t scratch_bytes;
};

static void raise_to(size_t &need, size_t bytes)
{
    need = std::max(need, ROUND_UP(bytes, TENSOR_ALIGNMENT));
}

static bool admit_attention(Executor &executor, const BackendConfig &config, const Op &op, const AttentionSpec &spec,
                            WorkspaceNeeds &needs, Error *error)
{
    if (dtype_is_fp8(spec.kv_dtype) && config.dtype == DTYPE_F32)
        return error_set(error, ERROR_UNSUPPORTED, "On a GPU, an 8-bit KV cache needs a 16-bit --dtype.");
    Attention &attention = op.is_draft ? executor.draft_attention : executor.attention;
    if (!attention_admit(attention, executor.context, config, op, error))
        return false;
    raise_to(op.is_draft ? needs.draft_attention_bytes : needs.attention_bytes, attention_workspace_bytes(attention));
    if (!executor.has_trees)
        return true;
    raise_to(needs.tree_bytes, tree_attention_workspace_bytes(op));
    return tree_attention_supports(executor.context, op, error);
}

static bool admit_norm(const Tensor *residual, Error *error)
{
    return (residual->columns % 8 == 0 && residual->columns <= NORM_WIDTH_MAX) ||
           error_set(error, ERROR_UNSUPPORTED,
                     "The CUDA backend needs a hidden size that is a multiple of 8 up to %d, not %d.", NORM_WIDTH_MAX,
                     residual->columns);
}

static bool admit(Executor &executor, const BackendConfig &config, const Op &op, WorkspaceNeeds &needs, Error *error)
{
    switch (op.kind) {
    case OP_ATTENTION:
        return admit_attention(executor, config, op, op.attention.spec, needs, error);
    case OP_INDEX_TOKENS:
        raise_to(needs.scratch_bytes, index_scratch_bytes(executor.context));
        return true;
    case OP_LATENT_ATTENTION:
        return admit_attention(executor, config, op, op.latent_attention.spec, needs, error);
    case OP_ADD_NORM:
        return admit_norm(op.add_norm.update.residual, error);
    case OP_SELECT_ROWS:
        return admit_norm(op.select_rows.residual, error);
    case OP_LINEAR:
        raise_to(needs.scratch_bytes, linear_scratch_bytes(executor.context, op.linear));
        return linear_supports(executor.context, op.linear, error);
    case OP_LOW_RANK:
        return low_rank_supports(op.low_rank, error);
    case OP_EXPERTS:
        raise_to(needs.scratch_bytes, experts_scratch_bytes(op.experts));
        return (executor.experts || (executor.experts = experts_create(executor.context, error))) &&
               experts_supports(op.experts, error);
    case OP_SAMPLE:
        raise_to(needs.sample_bytes, sample_workspace_bytes(executor.context, op.sample));
        return op.sample.vocabulary_size <= VOCABULARY_SIZE_MAX ||
               error_set(error, ERROR_UNSUPPORTED, "The CUDA backend takes a vocabulary of up to %d tokens, not %d.",
                         VOCABULARY_SIZE_MAX, op.sample.vocabulary_size);
    case OP_ALL_GATHER:
        raise_to(needs.scratch_bytes, tensor_bytes(op.all_gather.out));
        return true;
    case OP_GUESS:
        executor.has_trees = op.guess.table->branches > 1;
        return true;
    default:
        return true;
    }
}

bool executor_prepare(Executor &executor, const BackendConfig &config, OpList forward, OpList head, Error *error)
{
    WorkspaceNeeds needs = {};
    for (OpList ops : {forward, head})
        for (size_t i = 0; i < ops.count; i++)
            if (!admit(executor, config, ops.items[i], needs, error))
                return false;

    const Context &context = executor.context;
    if (config.peers && !(executor.collectives = collectives_join(context, config, error)))
        return false;
    if (config.splits_steps && !overlap_create(executor.overlap, error))
        return false;

    const size_t attention_bytes = needs.attention_bytes * (config.splits_steps ? 1 + HALF_COUNT : 1);
    size_t bytes = attention_bytes + needs.sample_bytes + needs.scratch_bytes + needs.draft_attention_bytes +
                   needs.tree_bytes + LINEAR_WORKSPACE_BYTES;
    if (!cuda_check(cudaMalloc(&executor.workspace, bytes), "allocate the kernels' working memory", error) ||
        !cuda_check(cudaMemsetAsync(executor.workspace, 0, bytes, context.stream), "clear memory", error))
        return false;
    executor.workspace_bytes = bytes;
    executor.attention_workspaces = executor.workspace;
    executor.attention_bytes = needs.attention_bytes;
    executor.sample_workspace = executor.workspace + attention_bytes;
    executor.scratch = executor.workspace + attention_bytes + needs.sample_bytes;
    executor.draft_attention_workspace = static_cast<char *>(executor.scratch) + needs.scratch_bytes;
    executor.tree_workspace = executor.draft_attention_workspace + needs.draft_attention_bytes;
    executor.linear = linear_create(executor.workspace + bytes - LINEAR_WORKSPACE_BYTES, executor.scratch, error);
    if (!executor.linear)
        return false;
    for (OpList ops : {forward, head})
        linear_note_readers(executor.linear, context, ops);
    return true;
}

static bool attend(Executor &executor, const Context &context, const Op &op, const Launch &step, void *workspace,
                   Error *error)
{
    const Attention &attention = op.is_draft ? executor.draft_attention : executor.attention;
    const bool mends_trees = executor.has_trees && step.shape.has_long && op.kind != OP_PLAN_ATTENTION &&
                             !attention.plain.prefill->follows_paths;
    return (!mends_trees || save_tree_queries(context, op, step, executor.tree_workspace, error)) &&
           run_attention(attention, context, op, step, op.is_draft ? executor.draft_attention_workspace : workspace,
                         executor.linear, error) &&
           (!mends_trees || run_tree_attention(context, op, step, executor.tree_workspace, error));
}

static bool multiply(Executor &executor, const Context &context, const LinearOp &op, const Launch &step, Error *error)
{
    executor.has_best_tokens = op.vocabulary_size && step.logits->is_greedy && linear_can_rank(context, op);
    if (!executor.has_best_tokens)
        return run_linear(executor.linear, context, op, step.shape.rows, error);
    return run_linear_for_best(executor.linear, context, op, step.shape.rows,
                               sample_best_tokens(executor.sample_workspace), error);
}

static bool run_op(Executor &executor, const Context &context, const Op &op, const Launch &step,
                   void *attention_workspace, Error *error)
{
    const int rows = step.shape.rows;
    if (rows == 0 && op.kind != OP_BEGIN_STEP)
        return true;
    switch (op.kind) {
    case OP_BEGIN_STEP:
        return run_begin_step(context, step, error);
    case OP_ROPE_ANGLES:
        return run_rope_angles(context, op.rope_angles, step, error);
    case OP_EMBED:
        return (op.embed.table->format.code ? run_coded_embed : run_embed)(context, op.embed, step, error);
    case OP_ADD_NORM:
        return run_norm_for_products(executor.linear, context, op.add_norm, rows, error);
    case OP_LINEAR:
        return multiply(executor, context, op.linear, step, error);
    case OP_PLAN_ADAPTERS:
        return run_plan_adapters(context, op.plan_adapters, step, error);
    case OP_LOW_RANK:
        return run_low_rank(context, op.low_rank, rows, error);
    case OP_EXPERTS:
        return run_experts(executor.experts, executor.linear, context, op.experts, rows, executor.scratch, error);
    case OP_PLAN_ATTENTION:
    case OP_ATTENTION:
    case OP_LATENT_ATTENTION:
        return attend(executor, context, op, step, attention_workspace, error);
    case OP_SELECT_ROWS:
        return run_select_rows(context, op.select_rows, step, error);
    case OP_SAMPLE:
        return (executor.has_best_tokens ? commit_best_tokens : run_sample)(context, op.sample, step,
                                                                            executor.sample_workspace, error);
    case OP_ALL_REDUCE:
        return !executor.collectives || run_all_reduce(executor.collectives, context, *op.all_reduce, rows, error);
    case OP_ALL_GATHER:
        if (executor.collectives)
            return run_all_gather(executor.collectives, context, op.all_gather, rows, executor.scratch, error);
        return copy_words(context, op.all_gather.out->data, op.all_gather.in->data,
                          rows * tensor_row_bytes(op.all_gather.in), error);
    case OP_GATHER_ROWS:
        return run_gather_rows(executor.collectives, context, op.exchange, step.shards, error);
    case OP_SCATTER_ROWS:
        return run_scatter_rows(executor.collectives, context, op.exchange, step.shards, error);
    case OP_GUESS:
        return run_guess(context, op.guess, step, error);
    case OP_COPY_ROWS:
        return run_copy_rows(context, op.copy_rows, rows, error);
    case OP_TAKE_ROWS:
        return run_take_rows(context, op.take_rows, rows, error);
    case OP_LAYER_NORM:
        return run_layer_norm(context, op.layer_norm, rows, error);
    case OP_ACTIVATE:
        return run_activate(context, op.activate, rows, error);
    case OP_AXIS_ANGLES:
        return run_axis_angles(context, op.axis_angles, rows, error);
    case OP_STORE_KV:
        return run_store_kv(context, op.store_kv, rows, error);
    case OP_RANGE_ATTENTION:
        return run_range_attention(context, op.range_attention, step, error);
    case OP_POOL:
        return run_pool(context, op.pool, step, error);
    case OP_POINTWISE:
        return run_pointwise(context, op.pointwise, rows, error);
    case OP_BLOCK_MASK:
        return run_block_mask(context, op.block_mask, step, error);
    case OP_INDEX_TOKENS:
        return run_index_tokens(context, op.index_tokens, step, executor.scratch, error);
    case OP_KIND_COUNT:
        break;
    }
    check_failed(__FILE__, __LINE__, "an op has a known kind");
}

/* An adapter's first kernel reads its product's input and not its sums, so it need not wait for the product. It writes
 * memory that was planned for the later op, so the product may use no activation that the later op does not. */
static bool runs_beside_product(const Executor &executor, const Op &op, const Op &before, const Launch &step)
{
    if (op.kind != OP_LOW_RANK || before.kind != OP_LINEAR)
        return false;
    const LinearOp &product = before.linear;
    return product.in.values == op.low_rank.in && !product.in.squares && product.out == op.low_rank.sums &&
           linear_can_lead(executor.linear, executor.context, product, launch_of_op(&step, &before).shape.rows);
}

bool executor_run(Executor &executor, OpList ops, const Launch &step, Error *error)
{
    const bool is_split = step.second_half != nullptr;
    bool leads = false;
    for (const Op *op = ops.items, *end = op + ops.count; op < end; op++) {
        Context context = executor.context;
        context.is_led = leads;
        context.leads = leads = op + 1 < end && runs_beside_product(executor, op[1], *op, step);
        char *attention_workspace =
            executor.attention_workspaces + (is_split ? 1 + op->half : 0) * executor.attention_bytes;
        if ((is_split && !overlap_place(executor.overlap, *op, context, error)) ||
            !run_op(executor, context, *op, launch_of_op(&step, op), attention_workspace, error))
            return error_prefix(error, "%s", op->label);
    }
    return true;
}

void executor_release(Executor &executor)
{
    if (executor.collectives)
        collectives_leave(executor.collectives);
    overlap_release(executor.overlap);
    if (executor.experts)
        experts_destroy(executor.experts);
    if (executor.linear)
        linear_destroy(executor.linear);
    cudaFree(executor.workspace);
}
