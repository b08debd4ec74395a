#include "tp_worker/models/builder.h"

#include <stdarg.h>
#include <stdio.h>

#include "common/arithmetic.h"
#include "tp_worker/models/quantizing.h"

enum {
    WIDTH_MULTIPLE = 8,
};

static bool has_shards(const Builder *b)
{
    return b->placement.shard_count > 1;
}

/* Adapters read finished norms, and change a product before it joins the residual. */
static bool has_adapters(const Builder *b)
{
    return b->model->adapters.plan != NULL;
}

static void begin_half(Builder *b, bool is_mlp)
{
    const ModelPlacement *placement = &b->placement;
    b->is_in_mlp = is_mlp;
    b->rank_count = is_mlp ? placement->rank_count : placement->rank_count / placement->shard_count;
    b->rank = placement->rank % b->rank_count;
    program_span_shards(b->model->program, is_mlp ? placement->shard_count : 1);
}

void builder_start(Builder *b)
{
    b->placement.shard_count = MAX(b->placement.shard_count, 1);
    begin_half(b, false);
}

void builder_enter(Builder *b, const char *format, ...)
{
    va_list arguments;
    va_start(arguments, format);
    int length = vsnprintf(b->scope, sizeof b->scope, format, arguments);
    va_end(arguments);
    CHECK(length < (int)sizeof b->scope);
}

void builder_leave(Builder *b)
{
    b->scope[0] = '\0';
}

static const char *scoped(Builder *b, const char *name, const char *suffix)
{
    return arena_format(&b->model->manifest.arena, "%s%s%s", b->scope, name, suffix);
}

static bool is_split(const Builder *b)
{
    return b->rank_count > 1;
}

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
    add_slice(b, scoped(b, name, ".weight"), rows, columns, target, target_row);
}

WeightSlice *declare_stacked_slice(Builder *b, const char *name, Share rows, Share columns, const Tensor *target,
                                   int32_t target_row)
{
    WeightSlice *slice = add_slice(b, scoped(b, name, ""), rows, columns, target, target_row);
    slice->row_step = 1;
    return slice;
}

void declare_bias(Builder *b, const char *name, Share values, const Tensor *target, int32_t offset)
{
    add_vector_slice(b, scoped(b, name, ".bias"), values, target, offset);
}

const Tensor *declare_wide_vector(Builder *b, const char *name, Share values)
{
    const Tensor *vector = declare_tensor(b, DTYPE_F32, 1, values.padded);
    add_vector_slice(b, scoped(b, name, ""), values, vector, 0);
    return vector;
}

void declare_unused(Builder *b)
{
    array_push(&b->model->manifest.unused_prefixes, scoped(b, "", ""));
}

Norm declare_norm(Builder *b, const char *name, int32_t width, float epsilon)
{
    Norm norm = {add_weight(b, 1, width), epsilon};
    add_vector_slice(b, scoped(b, name, ".weight"), share_all(width), norm.weight, 0);
    return norm;
}

/* The sum has more digits than the stored weight, so it is kept as finely as the activations that it scales. */
Norm declare_offset_norm(Builder *b, const char *name, int32_t width, float epsilon)
{
    Norm norm = {declare_tensor(b, b->placement.activation_dtype, 1, width), epsilon};
    add_vector_slice(b, scoped(b, name, ".weight"), share_all(width), norm.weight, 0)->adds_one = true;
    return norm;
}

static Linear add_linear(Builder *b, const char *label, int32_t outputs, int32_t inputs, bool has_bias)
{
    Linear linear = {.label = scoped(b, label, ""), .weight = add_weight(b, outputs, inputs)};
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
        add_slice(b, scoped(b, part->name, ".weight"), part->outputs, share_all(inputs), linear.weight, row);
        if (has_bias)
            declare_bias(b, part->name, part->outputs, linear.bias, row);
        row += part->outputs.padded;
    }
    return linear;
}

Linear declare_partial(Builder *b, const char *name, int32_t outputs, Share inputs, bool has_bias)
{
    Linear linear = add_linear(b, name, outputs, inputs.padded, has_bias);
    add_slice(b, scoped(b, name, ".weight"), share_all(outputs), inputs, linear.weight, 0);
    if (has_bias) {
        /* The sum over the ranks must hold the bias once. */
        Share values = {outputs, {0, b->rank == 0 ? outputs : 0}, outputs};
        declare_bias(b, name, values, linear.bias, 0);
    }
    return linear;
}

/* Shards run their heads when and as often as they need to, so there the head must be free of collectives. */
static bool splits_vocabulary(const Builder *b)
{
    return is_split(b) && !has_shards(b);
}

Vocabulary declare_vocabulary(Builder *b, const char *name, const char *tied_name, int32_t size, int32_t width)
{
    Share tokens =
        splits_vocabulary(b) ? share_width(b, size) : (Share){size, {0, size}, ROUND_UP(size, WIDTH_MULTIPLE)};
    Vocabulary vocabulary = {add_weight(b, tokens.padded, width), .tokens = tokens};
    WeightSlice *slice = add_slice(b, scoped(b, name, ".weight"), tokens, share_all(width), vocabulary.table, 0);
    slice->tied_name = tied_name ? scoped(b, tied_name, ".weight") : NULL;
    return vocabulary;
}

static void add(Builder *b, Op op)
{
    op.is_draft = b->placement.is_draft;
    program_add(b->model->program, op);
}

static const Tensor *activation(Builder *b, int32_t width)
{
    return program_activation(b->model->program, b->placement.activation_dtype, width);
}

static const Tensor *wide_activation(Builder *b, int32_t width)
{
    return program_activation(b->model->program, DTYPE_F32, width);
}

const Tensor *add_constant(Builder *b, const float *values, int32_t count)
{
    Manifest *manifest = &b->model->manifest;
    Tensor *tensor = program_tensor(b->model->program, DTYPE_F32, 1, count);
    array_push(&manifest->weights,
               (Weight){tensor, .constant = arena_copy(&manifest->arena, values, tensor_bytes(tensor))});
    return tensor;
}

const Tensor *rope_angles(Builder *b, int32_t head_width, const float *frequencies, float amplitude)
{
    RopeAnglesOp angles = {add_constant(b, frequencies, head_width / 2), amplitude,
                           .out = wide_activation(b, head_width)};
    add(b, (Op){OP_ROPE_ANGLES, "rope_angles", .rope_angles = angles});
    return angles.out;
}

static AttentionSpec with_kv_dtype(const Builder *b, AttentionSpec spec)
{
    DType asked = b->model->manifest.quantization.kv_dtype;
    spec.kv_dtype = dtype_is_fp8(asked) ? asked : spec.kv_dtype;
    return spec;
}

const Tensor *begin_step(Builder *b, AttentionSpec spec, const float *frequencies, float amplitude)
{
    if (!b->placement.is_draft)
        add(b, (Op){.kind = OP_BEGIN_STEP, .label = "begin_step"});
    adapter_sites_begin(&b->model->adapters, b->placement.adapters, b->placement.activation_dtype,
                        b->placement.limits.slots, has_shards(b), b->model->program);
    if (b->placement.guess_table)
        add(b, (Op){OP_GUESS, "place_guesses", .guess = {GUESS_PLACE, .table = b->placement.guess_table}});
    const Tensor *angles = rope_angles(b, spec.head_width, frequencies, amplitude);
    add(b, (Op){OP_PLAN_ATTENTION, "plan_attention", .plan_attention = with_kv_dtype(b, spec)});
    return angles;
}

static ResidualUpdate advance(Builder *b, Stream *stream, Norm norm)
{
    stream->normed = (Normed){0};
    /* Without squares, a backend must finish the norm, which can then be sent to other shards as it is. */
    if (norm.weight)
        stream->normed =
            (Normed){activation(b, stream->residual->columns),
                     has_shards(b) || has_adapters(b) ? NULL : wide_activation(b, NORM_PARTS), norm.epsilon};
    return (ResidualUpdate){stream->residual, norm.weight, stream->normed};
}

const Tensor *look_up_tokens(Builder *b, Vocabulary vocabulary)
{
    const Tensor *rows = activation(b, vocabulary.table->columns);
    add(b, (Op){OP_EMBED, "embed", .embed = {vocabulary.table, vocabulary.tokens.span.first, rows}});
    if (splits_vocabulary(b))
        add(b, (Op){OP_ALL_REDUCE, "embed", .all_reduce = rows});
    if (vocabulary.scale > 0)
        add(b, (Op){OP_POINTWISE, "embedding_scale", .pointwise = {{POINTWISE_SCALE, vocabulary.scale}, rows, rows}});
    return rows;
}

Stream embed(Builder *b, Vocabulary vocabulary, Norm next_norm)
{
    const Tensor *rows = look_up_tokens(b, vocabulary);
    const Tensor *images = b->model->inputs.media_rows;
    if (images)
        add(b, (Op){OP_TAKE_ROWS, "place_images",
                    .take_rows = {images, ROW_NOTE(b, media_row), .mode = TAKE_OVERLAY, .out = rows}});
    Stream stream = {.residual = wide_activation(b, rows->columns)};
    add(b, (Op){OP_ADD_NORM, "embed",
                .add_norm = {rows, .starts_residual = true, .update = advance(b, &stream, next_norm)}});
    return stream;
}

void tap_stream(Builder *b, Stream stream, int32_t layer)
{
    const LayerTaps *taps = &b->placement.taps;
    int32_t width = stream.residual->columns;
    for (int32_t i = 0; i < taps->count; i++) {
        if (taps->layers[i] != layer)
            continue;
        if (!b->model->tapped)
            b->model->tapped = activation(b, taps->count * width);
        add(b, (Op){OP_COPY_ROWS, "tap", .copy_rows = {stream.residual, b->model->tapped, .first_column = i * width}});
        program_keep(b->model->program, b->model->tapped);
    }
}

static const Tensor *multiply(Builder *b, Normed in, Linear linear, LinearEpilogue epilogue, const Tensor *out)
{
    CHECK(in.values->columns == linear.weight->columns);
    Op product = {OP_LINEAR, linear.label, .linear = {in, linear.weight, linear.bias, epilogue, .out = out}};
    if (!adapter_sites_record(&b->model->adapters, &b->model->manifest, b->model->program, product,
                              b->is_in_mlp && has_shards(b)))
        add(b, product);
    return out;
}

const Tensor *project(Builder *b, Normed in, Linear linear)
{
    return multiply(b, in, linear, LINEAR_STORE, activation(b, linear.weight->rows));
}

const Tensor *project_wide(Builder *b, Normed in, Linear linear)
{
    return multiply(b, in, linear, LINEAR_STORE, wide_activation(b, linear.weight->rows));
}

const Tensor *project_swiglu(Builder *b, Normed in, Linear gate_and_up)
{
    return multiply(b, in, gate_and_up, LINEAR_SWIGLU, activation(b, gate_and_up.weight->rows / 2));
}

const Tensor *project_geglu(Builder *b, Normed in, Linear gate_and_up)
{
    PointwiseOp gate = {.function.kind = POINTWISE_GEGLU, .in = project(b, in, gate_and_up)};
    gate.out = activation(b, gate.in->columns / 2);
    add(b, (Op){OP_POINTWISE, scoped(b, "act_fn", ""), .pointwise = gate});
    return gate.out;
}

void enter_mlp(Builder *b, Stream *stream)
{
    CHECK(!b->is_in_mlp);
    begin_half(b, true);
    if (!has_shards(b))
        return;
    ExchangeOp gather = {stream->normed.values, activation(b, stream->residual->columns)};
    add(b, (Op){OP_GATHER_ROWS, scoped(b, "gather_rows", ""), .exchange = gather});
    stream->normed.values = gather.all;
    adapter_sites_span_shards(&b->model->adapters, b->model->program);
}

static const Tensor *scatter_rows(Builder *b, const char *label, const Tensor *all)
{
    program_span_shards(b->model->program, 1);
    const Tensor *own = activation(b, all->columns);
    program_span_shards(b->model->program, b->placement.shard_count);
    add(b, (Op){OP_SCATTER_ROWS, label, .exchange = {own, all}});
    return own;
}

static const Tensor *sum_over_ranks(Builder *b, const char *label, const Tensor *partial_sum)
{
    const Tensor *sum = partial_sum;
    if (b->is_in_mlp && has_shards(b))
        sum = scatter_rows(b, label, partial_sum);
    else if (is_split(b))
        add(b, (Op){OP_ALL_REDUCE, label, .all_reduce = partial_sum});
    begin_half(b, false);
    return sum;
}

void sum_into(Builder *b, Stream *stream, const char *label, const Tensor *partial_sum, Norm next_norm)
{
    const Tensor *sum = sum_over_ranks(b, label, partial_sum);
    add(b, (Op){OP_ADD_NORM, label, .add_norm = {sum, .update = advance(b, stream, next_norm)}});
}

void project_into(Builder *b, Stream *stream, const Tensor *in, Linear partial, Norm next_norm)
{
    Normed plain = {.values = in};
    if (b->placement.rank_count > 1 || has_adapters(b)) {
        sum_into(b, stream, partial.label, project(b, plain, partial), next_norm);
        return;
    }
    begin_half(b, false);
    add(b, (Op){OP_LINEAR, partial.label,
                .linear = {plain, partial.weight, partial.bias, LINEAR_RESIDUAL,
                           .update = advance(b, stream, next_norm)}});
}

void project_normed_into(Builder *b, Stream *stream, const Tensor *in, Linear partial, Norm own_norm, Norm next_norm)
{
    if (!own_norm.weight) {
        project_into(b, stream, in, partial, next_norm);
        return;
    }
    const Tensor *sum = sum_over_ranks(b, partial.label, project(b, (Normed){.values = in}, partial));
    Normed finished = {activation(b, sum->columns), .epsilon = own_norm.epsilon};
    ResidualUpdate apart = {wide_activation(b, sum->columns), own_norm.weight, .out = finished};
    add(b, (Op){OP_ADD_NORM, partial.label, .add_norm = {sum, .starts_residual = true, .update = apart}});
    add(b, (Op){OP_ADD_NORM, partial.label, .add_norm = {finished.values, .update = advance(b, stream, next_norm)}});
}

void mix_into(Builder *b, Stream *stream, ExpertsOp experts, Norm next_norm)
{
    const char *label = scoped(b, "experts", "");
    if (is_split(b) || has_adapters(b)) {
        experts.out = activation(b, stream->residual->columns);
        add(b, (Op){OP_EXPERTS, label, .experts = experts});
        sum_into(b, stream, label, experts.out, next_norm);
        return;
    }
    begin_half(b, false);
    experts.update = advance(b, stream, next_norm);
    add(b, (Op){OP_EXPERTS, label, .experts = experts});
}

Normed normalize(Builder *b, const char *name, const Tensor *in, float epsilon)
{
    Stream copy = {.residual = wide_activation(b, in->columns)};
    ResidualUpdate update = advance(b, &copy, declare_norm(b, name, in->columns, epsilon));
    add(b, (Op){OP_ADD_NORM, scoped(b, name, ""), .add_norm = {in, .starts_residual = true, .update = update}});
    return copy.normed;
}

static const Tensor *add_pool_of(Builder *b, DType dtype, int32_t token_values, bool has_window_pages)
{
    Tensor *pool = program_tensor(b->model->program, dtype, 0, b->placement.limits.page_tokens * token_values);
    if (has_window_pages)
        array_push(&b->model->window_pools, pool);
    else
        array_push(&b->model->kv_pools, pool);
    return pool;
}

const Tensor *add_pool(Builder *b, DType dtype, int32_t token_values)
{
    return add_pool_of(b, dtype, token_values, false);
}

const Tensor *block_mask(Builder *b, MaskConfig mask)
{
    const BatchLimits *limits = &b->placement.limits;
    int32_t words = DIVIDE_UP(limits->pages_per_slot * limits->page_tokens, MASK_WORD_TOKENS);
    BlockMaskOp op = {mask.rule, mask.marker_token, add_pool(b, DTYPE_F32, 1),
                      wide_activation(b, words * (int32_t)(sizeof(uint64_t) / sizeof(float)))};
    add(b, (Op){OP_BLOCK_MASK, "block_mask", .block_mask = op});
    return op.out;
}

const Tensor *attend(Builder *b, AttentionOp attention)
{
    attention.spec = with_kv_dtype(b, attention.spec);
    attention.kv_scales = declare_kv_scales(b->model, b->scope);
    const AttentionSpec *spec = &attention.spec;
    attention.kv = add_pool_of(b, spec->kv_dtype, 2 * spec->kv_heads * spec->head_width, spec->has_window_pages);
    attention.out = activation(b, spec->query_heads * spec->head_width);
    add(b, (Op){OP_ATTENTION, scoped(b, "self_attn", ""), .attention = attention});
    return attention.out;
}

const Tensor *attend_latent(Builder *b, LatentAttentionOp attention)
{
    attention.spec = with_kv_dtype(b, attention.spec);
    attention.kv_scales = declare_kv_scales(b->model, b->scope);
    const AttentionSpec *spec = &attention.spec;
    attention.kv = add_pool(b, spec->kv_dtype, latent_entry_width(spec));
    attention.out = activation(b, spec->query_heads * spec->latent.value_width);
    add(b, (Op){OP_LATENT_ATTENTION, scoped(b, "self_attn", ""), .latent_attention = attention});
    return attention.out;
}

const Tensor *index_tokens(Builder *b, IndexTokensOp indexer, int32_t chosen_tokens)
{
    indexer.pool = add_pool(b, b->dtype, indexer.keys->columns);
    indexer.out = wide_activation(b, chosen_tokens);
    add(b, (Op){OP_INDEX_TOKENS, scoped(b, "self_attn.indexer", ""), .index_tokens = indexer});
    return indexer.out;
}

const Tensor *project_logits(Builder *b, const Tensor *hidden, Vocabulary vocabulary)
{
    Linear head = {.label = "lm_head", .weight = vocabulary.table};
    const Tensor *logits =
        multiply(b, (Normed){.values = hidden}, head, LINEAR_STORE, wide_activation(b, vocabulary.tokens.padded));
    if (vocabulary.logit_cap > 0)
        add(b,
            (Op){OP_POINTWISE, "logit_cap", .pointwise = {{POINTWISE_SOFT_CAP, vocabulary.logit_cap}, logits, logits}});
    if (splits_vocabulary(b)) {
        AllGatherOp gather = {logits, wide_activation(b, logits->columns * b->rank_count)};
        add(b, (Op){OP_ALL_GATHER, "lm_head", .all_gather = gather});
        logits = gather.out;
    }
    return logits;
}

const Tensor *select_rows(Builder *b, Stream stream, Norm final_norm)
{
    program_begin_head(b->model->program, b->placement.limits.logit_rows);
    const Tensor *hidden = activation(b, stream.residual->columns);
    add(b, (Op){OP_SELECT_ROWS, "select_rows",
                .select_rows = {stream.residual, final_norm.weight, final_norm.epsilon, hidden}});
    program_keep(b->model->program, hidden);
    b->model->hidden_states = hidden;
    return hidden;
}

void predict(Builder *b, Stream stream, Norm final_norm, Vocabulary vocabulary)
{
    const Tensor *logits = project_logits(b, select_rows(b, stream, final_norm), vocabulary);
    add(b, (Op){OP_SAMPLE, "sample", .sample = {logits, vocabulary.tokens.whole}});
}
