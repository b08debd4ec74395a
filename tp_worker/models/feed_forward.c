#include "tp_worker/models/feed_forward.h"

typedef struct {
    const char *block;
    const char *gate;
    const char *up;
    const char *down;
} Names;

static const Names USUAL_NAMES = {"mlp", "gate_proj", "up_proj", "down_proj"};
static const Names MIXTRAL_NAMES = {"block_sparse_moe", "w1", "w3", "w2"};

typedef struct {
    Linear gate_up;
    Linear down;
} Mlp;

/* From the block's scope. */
static Mlp declare_mlp(Builder *b, const ModelConfig *config, int32_t whole_width)
{
    Share width = share_width(b, whole_width);
    Projection parts[] = {{USUAL_NAMES.gate, width}, {USUAL_NAMES.up, width}};
    Linear gate_up =
        declare_stacked(b, "gate_up_proj", parts, COUNT_OF(parts), config->hidden_width, config->has_mlp_bias);
    return (Mlp){gate_up, declare_partial(b, USUAL_NAMES.down, config->hidden_width, width, config->has_mlp_bias)};
}

/* From the expert's scope. An empty share names the tensors, so that they are checked, and loads nothing. */
static void declare_expert(Builder *b, const Names *names, const ExpertsOp *op, int32_t place, Share width)
{
    Share hidden = share_all(op->gate_up->columns);
    declare_slice(b, names->gate, width, hidden, op->gate_up, 2 * place * width.padded);
    declare_slice(b, names->up, width, hidden, op->gate_up, (2 * place + 1) * width.padded);
    declare_slice(b, names->down, hidden, width, op->down, place * hidden.whole);
}

/* From the scope of a tensor that stacks all the experts. It interleaves each one's gate and up rows. */
static void declare_stacked_expert(Builder *b, const ExpertsOp *op, int32_t place, Share width, bool holds_down_bias)
{
    Share hidden = share_all(op->gate_up->columns), one = share_all(1);
    size_t first_slice = b->model->manifest.slices.count;
    for (int32_t half = 0; half < 2; half++) {
        Share rows = {2 * width.whole, {2 * width.span.first + half, width.span.count}, width.padded};
        int32_t row = (2 * place + half) * width.padded;
        declare_stacked_slice(b, "gate_up_proj", rows, hidden, op->gate_up, row)->row_step = 2;
        WeightSlice *bias = declare_stacked_slice(b, "gate_up_proj_bias", rows, one, op->gate_up_bias, row);
        bias->row_step = 2;
        bias->is_vector = true;
    }
    declare_stacked_slice(b, "down_proj", hidden, width, op->down, place * hidden.whole);
    hidden.span.count = holds_down_bias ? hidden.whole : 0;
    declare_stacked_slice(b, "down_proj_bias", hidden, one, op->down_bias, place * hidden.whole)->is_vector = true;
    for (size_t i = first_slice; i < b->model->manifest.slices.count; i++) {
        b->model->manifest.slices.items[i].stacked_experts = op->routing.experts;
        b->model->manifest.slices.items[i].expert = op->first_expert + place;
    }
}

/* The ranks form --ep runs. A run holds its part of the experts, and its ranks split the width of each. */
static void declare_experts(Builder *b, const ModelConfig *config, const Names *names, int32_t layer, ExpertsOp *op)
{
    const ExpertConfig *experts = &config->experts;
    int32_t run_ranks = b->rank_count / config->expert_parts;
    Share width = share_part(experts->width, b->rank % run_ranks, run_ranks);
    op->held_experts = experts->routing.experts / config->expert_parts;
    op->first_expert = b->rank / run_ranks * op->held_experts;
    int32_t places = op->held_experts + op->shared_experts;
    op->gate_up = declare_tensor(b, b->dtype, places * 2 * width.padded, config->hidden_width);
    op->down = declare_tensor(b, b->dtype, places * config->hidden_width, width.padded);
    if (experts->style == EXPERTS_GPT_OSS) {
        op->gate_limit = (float)experts->gate_limit;
        op->gate_up_bias = declare_tensor(b, b->dtype, places, 2 * width.padded);
        op->down_bias = declare_tensor(b, b->dtype, places, config->hidden_width);
        builder_enter(b, "model.layers.%d.%s.experts.", layer, names->block);
        /* The sum over a run's ranks must hold each bias once. */
        for (int32_t place = 0; place < places; place++)
            declare_stacked_expert(b, op, place, width, b->rank % run_ranks == 0);
        return;
    }

    for (int32_t expert = 0; expert < experts->routing.experts; expert++) {
        builder_enter(b, "model.layers.%d.%s.experts.%d.", layer, names->block, expert);
        int32_t place = expert - op->first_expert;
        bool is_held = place >= 0 && place < op->held_experts;
        declare_expert(b, names, op, is_held ? place : 0, is_held ? width : (Share){width.whole, {0, 0}, width.padded});
    }
    /* The shared experts are stored as one wide MLP. */
    builder_enter(b, "model.layers.%d.%s.shared_experts.", layer, names->block);
    for (int32_t i = 0; i < op->shared_experts; i++) {
        Span span = {i * width.whole + width.span.first, width.span.count};
        declare_expert(b, names, op, op->held_experts + i,
                       (Share){op->shared_experts * width.whole, span, width.padded});
    }
}

static const ExpertTuning *shared_tuning(Model *model, const ExpertsOp *op)
{
    model->expert_shape = (ExpertShape){op->held_experts, op->down->columns, .dtype = op->down->dtype};
    if (!model->expert_tuning)
        model->expert_tuning = ARENA_NEW(&model->manifest.arena, ExpertTuning);
    return model->expert_tuning;
}

static void mixture(Builder *b, const ModelConfig *config, int32_t layer, Stream *stream, Norm next_norm)
{
    const ExpertConfig *experts = &config->experts;
    const Names *names = experts->style == EXPERTS_MIXTRAL ? &MIXTRAL_NAMES : &USUAL_NAMES;
    /* Shared experts ride along with the routed ones, unless they have biases or --ep would have every run repeat them.
     */
    bool is_shared_apart = experts->shared_count > 0 && (config->has_mlp_bias || config->expert_parts > 1);
    ExpertsOp op = {.routing = experts->routing, .shared_experts = is_shared_apart ? 0 : experts->shared_count};
    declare_experts(b, config, names, layer, &op);
    op.tuning = shared_tuning(b->model, &op);

    op.in = stream->normed;
    if (is_shared_apart) {
        Mlp shared = declare_mlp(b, config, experts->shared_count * experts->width);
        op.addend = project(b, (Normed){.values = project_swiglu(b, op.in, shared.gate_up)}, shared.down);
    }
    builder_enter(b, "model.layers.%d.%s.", layer, names->block);
    bool is_gpt_oss = experts->style == EXPERTS_GPT_OSS;
    Projection router = {is_gpt_oss ? "router" : "gate", share_part(experts->routing.experts, 0, 1)};
    op.logits = project_wide(b, op.in, declare_stacked(b, router.name, &router, 1, config->hidden_width, is_gpt_oss));
    if (experts->has_correction_bias)
        op.correction_bias =
            declare_wide_vector(b, "gate.e_score_correction_bias", share_all(experts->routing.experts));
    mix_into(b, stream, op, next_norm);
}

void feed_forward(Builder *b, const ModelConfig *config, int32_t layer, Stream *stream, Norm own_norm, Norm next_norm)
{
    if (config->experts.is_in_layer[layer]) {
        mixture(b, config, layer, stream, next_norm);
        return;
    }
    builder_enter(b, "model.layers.%d.mlp.", layer);
    Mlp mlp = declare_mlp(b, config, config->mlp_width);
    const Tensor *inner = (config->uses_gelu ? project_geglu : project_swiglu)(b, stream->normed, mlp.gate_up);
    project_normed_into(b, stream, inner, mlp.down, own_norm, next_norm);
}
