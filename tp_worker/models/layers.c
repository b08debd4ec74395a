#include "tp_worker/models/layers.h"

#include "common/arithmetic.h"
#include "tp_worker/models/quantizing.h"

/* Adapters read finished norms, and change a product before it joins the residual. */
static bool has_adapters(const Builder *b)
{
    return b->model->adapters.plan != NULL;
}

static bool is_split(const Builder *b)
{
    return b->rank_count > 1;
}

const Tensor *rope_angles(Builder *b, int32_t head_width, const float *frequencies, float amplitude)
{
    RopeAnglesOp angles = {add_constant(b, frequencies, head_width / 2), amplitude,
                           .out = new_wide_rows(b, head_width)};
    add_op(b, (Op){OP_ROPE_ANGLES, "rope_angles", .rope_angles = angles});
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
        add_op(b, (Op){.kind = OP_BEGIN_STEP, .label = "begin_step"});
    adapter_sites_begin(&b->model->adapters, b->placement.adapters, b->placement.activation_dtype,
                        b->placement.limits.slots, builder_has_shards(b), b->model->program);
    if (b->placement.guess_table)
        add_op(b, (Op){OP_GUESS, "place_guesses", .guess = {GUESS_PLACE, .table = b->placement.guess_table}});
    const Tensor *angles = rope_angles(b, spec.head_width, frequencies, amplitude);
    add_op(b, (Op){OP_PLAN_ATTENTION, "plan_attention", .plan_attention = with_kv_dtype(b, spec)});
    return angles;
}

static ResidualUpdate advance(Builder *b, Stream *stream, Norm norm)
{
    stream->normed = (Normed){0};
    /* Without squares, a backend must finish the norm, which can then be sent to other shards as it is. */
    if (norm.weight)
        stream->normed =
            (Normed){new_rows(b, stream->residual->columns),
                     builder_has_shards(b) || has_adapters(b) ? NULL : new_wide_rows(b, NORM_PARTS), norm.epsilon};
    return (ResidualUpdate){stream->residual, norm.weight, stream->normed};
}

const Tensor *look_up_tokens(Builder *b, Vocabulary vocabulary)
{
    const Tensor *rows = new_rows(b, vocabulary.table->columns);
    add_op(b, (Op){OP_EMBED, "embed", .embed = {vocabulary.table, vocabulary.tokens.span.first, rows}});
    if (builder_splits_vocabulary(b))
        add_op(b, (Op){OP_ALL_REDUCE, "embed", .all_reduce = rows});
    if (vocabulary.scale > 0)
        add_op(b,
               (Op){OP_POINTWISE, "embedding_scale", .pointwise = {{POINTWISE_SCALE, vocabulary.scale}, rows, rows}});
    return rows;
}

Stream embed(Builder *b, Vocabulary vocabulary, Norm next_norm)
{
    const Tensor *rows = look_up_tokens(b, vocabulary);
    const Tensor *images = b->model->inputs.media_rows;
    if (images)
        add_op(b, (Op){OP_TAKE_ROWS, "place_images",
                       .take_rows = {images, ROW_NOTE(b, media_row), .mode = TAKE_OVERLAY, .out = rows}});
    Stream stream = {.residual = new_wide_rows(b, rows->columns)};
    add_op(b, (Op){OP_ADD_NORM, "embed",
                   .add_norm = {rows, .starts_residual = true, .update = advance(b, &stream, next_norm)}});
    return stream;
}

Stream start_stream(Builder *b, const Tensor *rows, Norm next_norm)
{
    Normed normed = {next_norm.weight ? new_rows(b, rows->columns) : NULL, .epsilon = next_norm.epsilon};
    ResidualUpdate update = {new_wide_rows(b, rows->columns), next_norm.weight, normed};
    add_op(b, (Op){OP_ADD_NORM, builder_name(b, "start", ""),
                   .add_norm = {rows, .starts_residual = true, .update = update}});
    return (Stream){update.residual, next_norm.weight ? normed : (Normed){.values = rows}};
}

void tap_stream(Builder *b, Stream stream, int32_t layer)
{
    const LayerTaps *taps = &b->placement.taps;
    int32_t width = stream.residual->columns;
    for (int32_t i = 0; i < taps->count; i++) {
        if (taps->layers[i] != layer)
            continue;
        if (!b->model->tapped)
            b->model->tapped = new_rows(b, taps->count * width);
        add_op(b,
               (Op){OP_COPY_ROWS, "tap", .copy_rows = {stream.residual, b->model->tapped, .first_column = i * width}});
        program_keep(b->model->program, b->model->tapped);
    }
}

/* `product` has all but the weights. */
static const Tensor *multiply(Builder *b, Linear linear, LinearOp product)
{
    CHECK(product.in.values->columns == linear.weight->columns);
    product.weight = linear.weight;
    product.bias = linear.bias;
    Op op = {OP_LINEAR, linear.label, .linear = product};
    if (!adapter_sites_record(&b->model->adapters, &b->model->manifest, b->model->program, op,
                              b->is_in_mlp && builder_has_shards(b)))
        add_op(b, op);
    return product.out;
}

const Tensor *project(Builder *b, Normed in, Linear linear)
{
    return multiply(b, linear, (LinearOp){in, .out = new_rows(b, linear.weight->rows)});
}

const Tensor *project_wide(Builder *b, Normed in, Linear linear)
{
    return multiply(b, linear, (LinearOp){in, .out = new_wide_rows(b, linear.weight->rows)});
}

const Tensor *project_swiglu(Builder *b, Normed in, Linear gate_and_up)
{
    return multiply(b, gate_and_up,
                    (LinearOp){in, .epilogue = LINEAR_SWIGLU, .out = new_rows(b, gate_and_up.weight->rows / 2),
                               .feeds_products = !has_adapters(b)});
}

const Tensor *project_geglu(Builder *b, Normed in, Linear gate_and_up)
{
    PointwiseOp gate = {.function.kind = POINTWISE_GEGLU, .in = project(b, in, gate_and_up)};
    gate.out = new_rows(b, gate.in->columns / 2);
    add_op(b, (Op){OP_POINTWISE, builder_name(b, "act_fn", ""), .pointwise = gate});
    return gate.out;
}

void enter_mlp(Builder *b, Stream *stream)
{
    CHECK(!b->is_in_mlp);
    builder_begin_half(b, true);
    if (!builder_has_shards(b))
        return;
    ExchangeOp gather = {stream->normed.values, new_rows(b, stream->residual->columns)};
    add_op(b, (Op){OP_GATHER_ROWS, builder_name(b, "gather_rows", ""), .exchange = gather});
    stream->normed.values = gather.all;
    adapter_sites_span_shards(&b->model->adapters, b->model->program);
}

static const Tensor *scatter_rows(Builder *b, const char *label, const Tensor *all)
{
    program_span_shards(b->model->program, 1);
    const Tensor *own = new_rows(b, all->columns);
    program_span_shards(b->model->program, b->placement.shard_count);
    add_op(b, (Op){OP_SCATTER_ROWS, label, .exchange = {own, all}});
    return own;
}

static const Tensor *sum_over_ranks(Builder *b, const char *label, const Tensor *partial_sum)
{
    const Tensor *sum = partial_sum;
    if (b->is_in_mlp && builder_has_shards(b))
        sum = scatter_rows(b, label, partial_sum);
    else if (is_split(b))
        add_op(b, (Op){OP_ALL_REDUCE, label, .all_reduce = partial_sum});
    builder_begin_half(b, false);
    return sum;
}

static void sum_into(Builder *b, Stream *stream, const char *label, const Tensor *partial_sum, Norm next_norm)
{
    const Tensor *sum = sum_over_ranks(b, label, partial_sum);
    add_op(b, (Op){OP_ADD_NORM, label, .add_norm = {sum, .update = advance(b, stream, next_norm)}});
}

void project_into(Builder *b, Stream *stream, const Tensor *in, Linear partial, Norm next_norm)
{
    Normed plain = {.values = in};
    if (b->placement.rank_count > 1 || has_adapters(b)) {
        sum_into(b, stream, partial.label, project(b, plain, partial), next_norm);
        return;
    }
    builder_begin_half(b, false);
    add_op(b, (Op){OP_LINEAR, partial.label,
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
    const Tensor *normed = start_stream(b, sum, own_norm).normed.values;
    add_op(b, (Op){OP_ADD_NORM, partial.label, .add_norm = {normed, .update = advance(b, stream, next_norm)}});
}

void mix_into(Builder *b, Stream *stream, ExpertsOp experts, Norm next_norm)
{
    const char *label = builder_name(b, "experts", "");
    if (is_split(b) || has_adapters(b)) {
        experts.out = new_rows(b, stream->residual->columns);
        add_op(b, (Op){OP_EXPERTS, label, .experts = experts});
        sum_into(b, stream, label, experts.out, next_norm);
        return;
    }
    builder_begin_half(b, false);
    experts.update = advance(b, stream, next_norm);
    add_op(b, (Op){OP_EXPERTS, label, .experts = experts});
}

Normed normalize(Builder *b, const char *name, const Tensor *in, float epsilon)
{
    Stream copy = {.residual = new_wide_rows(b, in->columns)};
    ResidualUpdate update = advance(b, &copy, declare_norm(b, name, in->columns, epsilon));
    add_op(b,
           (Op){OP_ADD_NORM, builder_name(b, name, ""), .add_norm = {in, .starts_residual = true, .update = update}});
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
                      new_wide_rows(b, words * (int32_t)(sizeof(uint64_t) / sizeof(float)))};
    add_op(b, (Op){OP_BLOCK_MASK, "block_mask", .block_mask = op});
    return op.out;
}

const Tensor *attend(Builder *b, AttentionOp attention)
{
    attention.spec = with_kv_dtype(b, attention.spec);
    attention.kv_scales = declare_kv_scales(b->model, b->scope);
    const AttentionSpec *spec = &attention.spec;
    attention.kv = add_pool_of(b, spec->kv_dtype, 2 * spec->kv_heads * spec->head_width, spec->has_window_pages);
    attention.out = new_rows(b, spec->query_heads * spec->head_width);
    add_op(b, (Op){OP_ATTENTION, builder_name(b, "self_attn", ""), .attention = attention});
    return attention.out;
}

const Tensor *attend_latent(Builder *b, LatentAttentionOp attention)
{
    attention.spec = with_kv_dtype(b, attention.spec);
    attention.kv_scales = declare_kv_scales(b->model, b->scope);
    const AttentionSpec *spec = &attention.spec;
    attention.kv = add_pool(b, spec->kv_dtype, latent_entry_width(spec));
    attention.out = new_rows(b, spec->query_heads * spec->latent.value_width);
    add_op(b, (Op){OP_LATENT_ATTENTION, builder_name(b, "self_attn", ""), .latent_attention = attention});
    return attention.out;
}

const Tensor *index_tokens(Builder *b, IndexTokensOp indexer, int32_t chosen_tokens)
{
    indexer.pool = add_pool(b, b->dtype, indexer.keys->columns);
    indexer.out = new_wide_rows(b, chosen_tokens);
    add_op(b, (Op){OP_INDEX_TOKENS, builder_name(b, "self_attn.indexer", ""), .index_tokens = indexer});
    return indexer.out;
}

static const Tensor *record_logits(Builder *b, const Tensor *hidden, Vocabulary vocabulary, bool are_sampled)
{
    bool goes_straight = are_sampled && vocabulary.logit_cap <= 0 && !builder_splits_vocabulary(b);
    const Tensor *logits = multiply(b, (Linear){.label = "lm_head", .weight = vocabulary.table},
                                    (LinearOp){.in.values = hidden,
                                               .out = new_wide_rows(b, vocabulary.tokens.padded),
                                               .vocabulary_size = goes_straight ? vocabulary.tokens.whole : 0});
    if (vocabulary.logit_cap > 0)
        add_op(b, (Op){OP_POINTWISE, "logit_cap",
                       .pointwise = {{POINTWISE_SOFT_CAP, vocabulary.logit_cap}, logits, logits}});
    if (builder_splits_vocabulary(b)) {
        AllGatherOp gather = {logits, new_wide_rows(b, logits->columns * b->rank_count)};
        add_op(b, (Op){OP_ALL_GATHER, "lm_head", .all_gather = gather});
        logits = gather.out;
    }
    return logits;
}

const Tensor *project_logits(Builder *b, const Tensor *hidden, Vocabulary vocabulary)
{
    return record_logits(b, hidden, vocabulary, false);
}

const Tensor *select_rows(Builder *b, Stream stream, Norm final_norm)
{
    program_begin_head(b->model->program, b->placement.limits.logit_rows);
    const Tensor *hidden = new_rows(b, stream.residual->columns);
    add_op(b, (Op){OP_SELECT_ROWS, "select_rows",
                   .select_rows = {stream.residual, final_norm.weight, final_norm.epsilon, hidden}});
    program_keep(b->model->program, hidden);
    b->model->hidden_states = hidden;
    return hidden;
}

void predict(Builder *b, Stream stream, Norm final_norm, Vocabulary vocabulary)
{
    const Tensor *logits = record_logits(b, select_rows(b, stream, final_norm), vocabulary, true);
    add_op(b, (Op){OP_SAMPLE, "sample", .sample = {logits, vocabulary.tokens.whole}});
}
