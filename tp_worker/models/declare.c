#include "tp_worker/models/declare.h"

#include "common/arithmetic.h"

enum {
    WIDTH_MULTIPLE = 8,
};

Share share_all(int32_t width)
{
    return (Share){width, {0, width}, width};
}

Share share_part(int32_t width, int32_t part, int32_t parts)
{
    int32_t padded = ROUND_UP(DIVIDE_UP(width, parts), WIDTH_MULTIPLE);
    int32_t first = part * padded;
    return (Share){width, {first, MAX(MIN(padded, width - first), 0)}, padded};
}

Share share_width(const Builder *b, int32_t width)
{
    return share_part(width, b->rank, b->rank_count);
}

Share share_heads(const Builder *b, int32_t heads, int32_t head_width)
{
    int32_t first = b->rank * heads / b->rank_count;
    int32_t width = MAX(heads / b->rank_count, 1) * head_width;
    return (Share){heads * head_width, {first * head_width, width}, width};
}

const Tensor *declare_tensor(Builder *b, DType dtype, int32_t rows, int32_t columns)
{
    Tensor *tensor = program_tensor(b->model->program, dtype, rows, columns);
    array_push(&b->model->manifest.weights, (Weight){.tensor = tensor});
    return tensor;
}

static const Tensor *add_weight(Builder *b, int32_t rows, int32_t columns)
{
    return declare_tensor(b, b->dtype, rows, columns);
}

static WeightSlice *add_slice(Builder *b, const char *name, Share rows, Share columns, const Tensor *target,
                              int32_t target_row)
{
    Manifest *manifest = &b->model->manifest;
    array_push(&manifest->slices, (WeightSlice){.name = name,
                                                .stored_rows = rows.whole,
                                                .stored_columns = columns.whole,
                                                .rows = rows.span,
                                                .columns = columns.span,
                                                .target = target,
                                                .target_row = target_row,
                                                .target_columns = columns.padded});
    return &manifest->slices.items[manifest->slices.count - 1];
}

static WeightSlice *add_vector_slice(Builder *b, const char *name, Share values, const Tensor *target, int32_t offset)
{
    WeightSlice *slice = add_slice(b, name, values, share_all(1), target, offset);
    slice->is_vector = true;
    return slice;
}

void declare_slice(Builder *b, const char *name, Share rows, Share columns, const Tensor *target, int32_t target_row)
{
    add_slice(b, builder_name(b, name, ".weight"), rows, columns, target, target_row);
}

WeightSlice *declare_stacked_slice(Builder *b, const char *name, Share rows, Share columns, const Tensor *target,
                                   int32_t target_row)
{
    WeightSlice *slice = add_slice(b, builder_name(b, name, ""), rows, columns, target, target_row);
    slice->row_step = 1;
    return slice;
}

void declare_bias(Builder *b, const char *name, Share values, const Tensor *target, int32_t offset)
{
    add_vector_slice(b, builder_name(b, name, ".bias"), values, target, offset);
}

const Tensor *declare_wide_vector(Builder *b, const char *name, Share values)
{
    const Tensor *vector = declare_tensor(b, DTYPE_F32, 1, values.padded);
    add_vector_slice(b, builder_name(b, name, ""), values, vector, 0);
    return vector;
}

void declare_alias(Builder *b, const char *part, const char *stored)
{
    array_push(&b->model->manifest.aliases, (NameAlias){part, stored});
}

void declare_unused_prefix(Builder *b, const char *prefix)
{
    array_push(&b->model->manifest.unused_prefixes, prefix);
}

void declare_unused(Builder *b)
{
    declare_unused_prefix(b, builder_name(b, "", ""));
}

Norm declare_norm(Builder *b, const char *name, int32_t width, float epsilon)
{
    Norm norm = {add_weight(b, 1, width), epsilon};
    add_vector_slice(b, builder_name(b, name, ".weight"), share_all(width), norm.weight, 0);
    return norm;
}

/* The sum has more digits than the stored weight, so it is kept as finely as the activations that it scales. */
Norm declare_offset_norm(Builder *b, const char *name, int32_t width, float epsilon)
{
    Norm norm = {declare_tensor(b, b->placement.activation_dtype, 1, width), epsilon};
    add_vector_slice(b, builder_name(b, name, ".weight"), share_all(width), norm.weight, 0)->adds_one = true;
    return norm;
}

static Linear add_linear(Builder *b, const char *label, int32_t outputs, int32_t inputs, bool has_bias)
{
    Linear linear = {.label = builder_name(b, label, ""), .weight = add_weight(b, outputs, inputs)};
    if (has_bias)
        linear.bias = add_weight(b, 1, outputs);
    return linear;
}

Linear declare_stacked(Builder *b, const char *label, const Projection *projections, size_t count, int32_t inputs,
                       bool has_bias)
{
    int32_t outputs = 0;
    for (size_t i = 0; i < count; i++)
        outputs += projections[i].outputs.padded;
    Linear linear = add_linear(b, label, outputs, inputs, has_bias);

    int32_t row = 0;
    for (const Projection *part = projections; part < projections + count; part++) {
        add_slice(b, builder_name(b, part->name, ".weight"), part->outputs, share_all(inputs), linear.weight, row);
        if (has_bias)
            declare_bias(b, part->name, part->outputs, linear.bias, row);
        row += part->outputs.padded;
    }
    return linear;
}

Linear declare_partial(Builder *b, const char *name, int32_t outputs, Share inputs, bool has_bias)
{
    Linear linear = add_linear(b, name, outputs, inputs.padded, has_bias);
    add_slice(b, builder_name(b, name, ".weight"), share_all(outputs), inputs, linear.weight, 0);
    if (has_bias) {
        /* The sum over the ranks must hold the bias once. */
        Share values = {outputs, {0, b->rank == 0 ? outputs : 0}, outputs};
        declare_bias(b, name, values, linear.bias, 0);
    }
    return linear;
}

Vocabulary declare_vocabulary(Builder *b, const char *name, const char *tied_name, int32_t size, int32_t width)
{
    Share tokens =
        builder_splits_vocabulary(b) ? share_width(b, size) : (Share){size, {0, size}, ROUND_UP(size, WIDTH_MULTIPLE)};
    Vocabulary vocabulary = {add_weight(b, tokens.padded, width), .tokens = tokens};
    WeightSlice *slice = add_slice(b, builder_name(b, name, ".weight"), tokens, share_all(width), vocabulary.table, 0);
    slice->tied_name = tied_name ? builder_name(b, tied_name, ".weight") : NULL;
    return vocabulary;
}

const Tensor *add_constant(Builder *b, const float *values, int32_t count)
{
    Manifest *manifest = &b->model->manifest;
    Tensor *tensor = program_tensor(b->model->program, DTYPE_F32, 1, count);
    array_push(&manifest->weights,
               (Weight){tensor, .constant = arena_copy(&manifest->arena, values, tensor_bytes(tensor))});
    return tensor;
}
