#include "tp_worker/models/encoder_layers.h"

#include <math.h>

static void add_scoped_op(Builder *b, Op op)
{
    op.label = builder_name(b, op.label, "");
    add_op(b, op);
}

static IndexTable *new_notes(Builder *b, size_t note_bytes)
{
    IndexTable *table = ARENA_NEW(&b->model->manifest.arena, IndexTable);
    table->stride = (int32_t)(note_bytes / sizeof(int32_t));
    return table;
}

void declare_row_notes(Builder *b)
{
    b->model->inputs.notes = new_notes(b, sizeof(RowNote));
}

const Tensor *declare_table(Builder *b, const char *name, int32_t rows, int32_t width)
{
    const Tensor *table = declare_tensor(b, b->dtype, rows, width);
    declare_slice(b, name, share_all(rows), share_all(width), table, 0);
    return table;
}

static Share padded(int32_t width)
{
    return share_part(width, 0, 1);
}

Linear declare_dense(Builder *b, const char *name, int32_t outputs, int32_t inputs, bool has_bias)
{
    if (padded(inputs).padded == inputs)
        return declare_stacked(b, name, &(Projection){.name = name, .outputs = padded(outputs)}, 1, inputs, has_bias);
    CHECK(padded(outputs).padded == outputs);
    return declare_partial(b, name, outputs, padded(inputs), has_bias);
}

Linear declare_convolution(Builder *b, const char *name, int32_t outputs, int32_t inputs, bool has_bias)
{
    size_t slice = b->model->manifest.slices.count;
    Linear linear = declare_dense(b, name, outputs, inputs, has_bias);
    b->model->manifest.slices.items[slice].is_convolution = true;
    return linear;
}

static void swap_programs(Model *model)
{
    Program *program = model->program;
    model->program = model->inputs.tower;
    model->inputs.tower = program;
}

void enter_tower(Builder *tower, const Builder *b, int32_t rows, int32_t input_width)
{
    ModelInputs *inputs = &b->model->inputs;
    *tower = (Builder){.model = b->model,
                       .dtype = b->dtype,
                       .placement = {.rank_count = 1,
                                     .activation_dtype = b->placement.activation_dtype,
                                     .limits = b->placement.limits}};
    inputs->tower = program_create(rows);
    inputs->tower_notes = new_notes(tower, sizeof(TowerNote));
    inputs->tower_input =
        program_tensor(inputs->tower, b->placement.activation_dtype, rows, padded(input_width).padded);
    swap_programs(b->model);
    builder_start(tower);
}

void leave_tower(Builder *tower)
{
    swap_programs(tower->model);
}

const Tensor *dense(Builder *b, const Tensor *in, Linear linear)
{
    return project(b, (Normed){.values = in}, linear);
}

const Tensor *activate(Builder *b, const Tensor *values, Nonlinearity function)
{
    add_scoped_op(b, (Op){OP_ACTIVATE, "activate", .activate = {values, function}});
    return values;
}

const Tensor *take_rows(Builder *b, const Tensor *from, Indices indices, int32_t count, bool interleaves)
{
    const Tensor *out = new_rows(b, count * from->columns);
    add_scoped_op(b, (Op){OP_TAKE_ROWS, "take_rows", .take_rows = {from, indices, interleaves, TAKE_STORE, out}});
    return out;
}

void add_rows(Builder *b, Stream stream, const Tensor *table, Indices indices)
{
    add_scoped_op(
        b, (Op){OP_TAKE_ROWS, "add_rows", .take_rows = {table, indices, .mode = TAKE_ADD, .out = stream.residual}});
}

const Tensor *norm_rows(Builder *b, const StackConfig *stack, const char *name, Stream stream, bool replaces_stream)
{
    Arena *arena = &b->model->manifest.arena;
    const Tensor *weight = declare_wide_vector(b, arena_format(arena, "%s.weight", name), share_all(stack->width));
    const Tensor *bias = declare_wide_vector(b, arena_format(arena, "%s.bias", name), share_all(stack->width));
    LayerNormOp norm = {stream.residual, weight, bias, stack->norm_epsilon, replaces_stream, new_rows(b, stack->width)};
    add_scoped_op(b, (Op){OP_LAYER_NORM, name, .layer_norm = norm});
    return norm.out;
}

const Tensor *pool_rows(Builder *b, Stream stream, Pooling pooling, DType dtype)
{
    program_begin_head(b->model->program, b->placement.limits.logit_rows);
    const Tensor *out = program_activation(b->model->program, dtype, stream.residual->columns);
    add_scoped_op(b, (Op){OP_POOL, "pool", .pool = {stream.residual, pooling, ROW_NOTE(b, keys), out}});
    return out;
}

const Tensor *project_qkv(Builder *b, const StackConfig *stack, const LayerNames *names, const Tensor *in)
{
    Share all = share_all(stack->width);
    Projection parts[] = {{names->query, all}, {names->key, all}, {names->value, all}};
    size_t first = names->query ? 0 : 1, count = COUNT_OF(parts) - first;
    Linear linear = declare_stacked(b, "qkv", parts + first, count, stack->width, false);
    linear.bias = declare_tensor(b, b->dtype, 1, linear.weight->rows);
    for (size_t i = 0; i < count; i++)
        if (parts[first + i].name != names->key || !names->key_lacks_bias)
            declare_bias(b, parts[first + i].name, all, linear.bias, (int32_t)i * stack->width);
    return dense(b, in, linear);
}

const Tensor *attend_range(Builder *b, const StackConfig *stack, RangeAttentionOp attention)
{
    attention.heads = stack->heads;
    attention.head_width = stack->width / stack->heads;
    attention.scale = 1 / sqrtf((float)attention.head_width);
    attention.out = new_rows(b, stack->width);
    add_scoped_op(b, (Op){OP_RANGE_ATTENTION, "attention", .range_attention = attention});
    return attention.out;
}

void add_attention(Builder *b, const StackConfig *stack, const char *output, Stream stream, RangeAttentionOp attention)
{
    const Tensor *mixed = attend_range(b, stack, attention);
    project_into(b, &stream, mixed, declare_dense(b, output, stack->width, stack->width, true), (Norm){0});
}

void add_mlp(Builder *b, const StackConfig *stack, const LayerNames *names, Stream stream, const Tensor *in)
{
    const Tensor *inner = dense(b, in, declare_dense(b, names->up, stack->mlp_width, stack->width, true));
    activate(b, inner, stack->nonlinearity);
    project_into(b, &stream, inner, declare_dense(b, names->down, stack->width, stack->mlp_width, true), (Norm){0});
}

void add_tower_layer(Builder *b, const StackConfig *stack, const LayerNames *names, Stream stream)
{
    const Tensor *qkv = project_qkv(b, stack, names, norm_rows(b, stack, names->attention_norm, stream, false));
    add_attention(b, stack, names->output, stream, (RangeAttentionOp){.in = qkv, .ranges = TOWER_NOTE(b, whole)});
    add_mlp(b, stack, names, stream, norm_rows(b, stack, names->mlp_norm, stream, false));
}
