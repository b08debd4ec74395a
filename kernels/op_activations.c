#include "kernels/op_activations.h"

static void visit(ActivationVisitor visitor, const Tensor **field)
{
    if (*field)
        *field = visitor.visit(visitor.context, *field);
}

static void visit_normed(ActivationVisitor visitor, Normed *normed)
{
    visit(visitor, &normed->values);
    visit(visitor, &normed->squares);
}

static void visit_update(ActivationVisitor visitor, ResidualUpdate *update)
{
    visit(visitor, &update->residual);
    visit_normed(visitor, &update->out);
}

void op_visit_activations(Op *op, ActivationVisitor visitor)
{
    switch (op->kind) {
    case OP_ROPE_ANGLES:
        visit(visitor, &op->rope_angles.out);
        break;
    case OP_EMBED:
        visit(visitor, &op->embed.out);
        break;
    case OP_ADD_NORM:
        visit(visitor, &op->add_norm.addend);
        visit_update(visitor, &op->add_norm.update);
        break;
    case OP_LINEAR:
        visit_normed(visitor, &op->linear.in);
        visit(visitor, &op->linear.out);
        visit_update(visitor, &op->linear.update);
        break;
    case OP_PLAN_ADAPTERS:
        visit(visitor, &op->plan_adapters.plan);
        visit(visitor, &op->plan_adapters.marks);
        break;
    case OP_LOW_RANK:
        visit(visitor, &op->low_rank.plan);
        visit(visitor, &op->low_rank.in);
        visit(visitor, &op->low_rank.narrow);
        visit(visitor, &op->low_rank.sums);
        visit(visitor, &op->low_rank.out);
        break;
    case OP_EXPERTS:
        visit_normed(visitor, &op->experts.in);
        visit(visitor, &op->experts.logits);
        visit(visitor, &op->experts.addend);
        visit(visitor, &op->experts.out);
        visit_update(visitor, &op->experts.update);
        break;
    case OP_POINTWISE:
        visit(visitor, &op->pointwise.in);
        visit(visitor, &op->pointwise.out);
        break;
    case OP_BLOCK_MASK:
        visit(visitor, &op->block_mask.out);
        break;
    case OP_INDEX_TOKENS:
        visit(visitor, &op->index_tokens.queries);
        visit(visitor, &op->index_tokens.keys);
        visit(visitor, &op->index_tokens.head_weights);
        visit(visitor, &op->index_tokens.rope_angles);
        visit(visitor, &op->index_tokens.out);
        break;
    case OP_ATTENTION:
        visit(visitor, &op->attention.block_mask);
        visit(visitor, &op->attention.qkv);
        visit(visitor, &op->attention.rope_angles);
        visit(visitor, &op->attention.out);
        break;
    case OP_LATENT_ATTENTION:
        visit(visitor, &op->latent_attention.chosen_tokens);
        visit(visitor, &op->latent_attention.block_mask);
        visit(visitor, &op->latent_attention.queries);
        visit(visitor, &op->latent_attention.latents);
        visit(visitor, &op->latent_attention.rope_angles);
        visit(visitor, &op->latent_attention.out);
        break;
    case OP_SELECT_ROWS:
        visit(visitor, &op->select_rows.residual);
        visit(visitor, &op->select_rows.out);
        break;
    case OP_SAMPLE:
        visit(visitor, &op->sample.logits);
        break;
    case OP_ALL_REDUCE:
        visit(visitor, &op->all_reduce);
        break;
    case OP_ALL_GATHER:
        visit(visitor, &op->all_gather.in);
        visit(visitor, &op->all_gather.out);
        break;
    case OP_GATHER_ROWS:
    case OP_SCATTER_ROWS:
        visit(visitor, &op->exchange.own);
        visit(visitor, &op->exchange.all);
        break;
    case OP_COPY_ROWS:
        visit(visitor, &op->copy_rows.in);
        visit(visitor, &op->copy_rows.out);
        break;
    case OP_TAKE_ROWS:
        visit(visitor, &op->take_rows.from);
        visit(visitor, &op->take_rows.out);
        break;
    case OP_LAYER_NORM:
        visit(visitor, &op->layer_norm.residual);
        visit(visitor, &op->layer_norm.out);
        break;
    case OP_ACTIVATE:
        visit(visitor, &op->activate.values);
        break;
    case OP_AXIS_ANGLES:
        visit(visitor, &op->axis_angles.out);
        break;
    case OP_STORE_KV:
        visit(visitor, &op->store_kv.in);
        break;
    case OP_RANGE_ATTENTION:
        visit(visitor, &op->range_attention.in);
        visit(visitor, &op->range_attention.rope_angles);
        visit(visitor, &op->range_attention.out);
        break;
    case OP_POOL:
        visit(visitor, &op->pool.residual);
        visit(visitor, &op->pool.out);
        break;
    case OP_GUESS:
    case OP_BEGIN_STEP:
    case OP_PLAN_ATTENTION:
    case OP_KIND_COUNT:
        break;
    }
}
