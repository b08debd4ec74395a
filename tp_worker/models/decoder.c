#include "tp_worker/models/decoder.h"

#include <math.h>

#include "tp_worker/models/feed_forward.h"
#include "tp_worker/models/latent_attention.h"
#include "tp_worker/models/vision.h"

static AttentionSpec attention_spec(const Builder *b, const ModelConfig *config, bool slides)
{
    if (config->latent.width)
        return latent_attention_spec(b, config);
    return (AttentionSpec){
        .query_heads = share_heads(b, config->query_heads, 1).padded,
        .kv_heads = share_heads(b, config->kv_heads, 1).padded,
        .head_width = config->head_width,
        .scale = 1 / sqrtf((float)(config->score_divisor > 0 ? config->score_divisor : config->head_width)),
        .kv_dtype = config->dtype,
        .mask = config->mask.rule,
        .window_tokens = slides ? config->window.tokens : 0,
        .has_window_pages = slides && b->placement.limits.window_tokens > 0,
        .soft_cap = (float)config->score_cap};
}

static void enter_layer(Builder *b, int32_t layer)
{
    builder_enter(b, "model.layers.%d.", layer);
}

static Norm any_norm(Builder *b, const ModelConfig *config, const char *name, int32_t width)
{
    return (config->has_offset_norms ? declare_offset_norm : declare_norm)(b, name, width, config->norm_epsilon);
}

static Norm layer_norm(Builder *b, const ModelConfig *config, const char *name)
{
    return any_norm(b, config, name, config->hidden_width);
}

/* A norm is computed by the op before it, so each layer ends with the next one's. The head computes the last. */
static Norm input_norm(Builder *b, const ModelConfig *config, int32_t layer)
{
    if (layer == config->layer_count)
        return (Norm){0};
    enter_layer(b, layer);
    return layer_norm(b, config, "input_layernorm");
}

static Norm post_norm(Builder *b, const ModelConfig *config, const char *name)
{
    return config->has_post_norms ? layer_norm(b, config, name) : (Norm){0};
}

static const Tensor *grouped_attention(Builder *b, const ModelConfig *config, bool slides, Normed in,
                                       const Positions *positions)
{
    Share queries = share_heads(b, config->query_heads, config->head_width);
    Share keys = share_heads(b, config->kv_heads, config->head_width);
    Projection parts[] = {{"self_attn.q_proj", queries}, {"self_attn.k_proj", keys}, {"self_attn.v_proj", keys}};
    Linear qkv =
        declare_stacked(b, "self_attn.qkv_proj", parts, COUNT_OF(parts), in.values->columns, config->has_qkv_bias);
    AttentionOp op = {.spec = attention_spec(b, config, slides),
                      .qkv = project(b, in, qkv),
                      .rope_angles = slides ? positions->window_angles : positions->angles,
                      .block_mask = positions->block_mask};
    if (config->has_head_norms) {
        op.query_norm = any_norm(b, config, "self_attn.q_norm", config->head_width).weight;
        op.key_norm = any_norm(b, config, "self_attn.k_norm", config->head_width).weight;
        op.norm_epsilon = config->norm_epsilon;
    }
    if (config->has_sinks)
        op.sinks = declare_wide_vector(b, "self_attn.sinks", share_heads(b, config->query_heads, 1));
    return attend(b, op);
}

static void self_attention(Builder *b, const ModelConfig *config, int32_t layer, Stream *stream,
                           const Positions *positions)
{
    const Tensor *mixed =
        config->latent.width
            ? latent_attention(b, config, stream->normed, positions->angles, positions->block_mask)
            : grouped_attention(b, config, config->window.is_in_layer[layer], stream->normed, positions);
    Share values =
        share_heads(b, config->query_heads, config->latent.width ? config->latent.value_width : config->head_width);
    Linear output = declare_partial(b, "self_attn.o_proj", config->hidden_width, values, config->has_output_bias);
    Norm own_norm = post_norm(b, config, "post_attention_layernorm");
    Norm next_norm = layer_norm(b, config, own_norm.weight ? "pre_feedforward_layernorm" : "post_attention_layernorm");
    project_normed_into(b, stream, mixed, output, own_norm, next_norm);
}

static void decoder_layer(Builder *b, const ModelConfig *config, int32_t layer, Stream *stream,
                          const Positions *positions)
{
    enter_layer(b, layer);
    self_attention(b, config, layer, stream, positions);
    enter_mlp(b, stream);
    Norm own_norm = post_norm(b, config, "post_feedforward_layernorm");
    feed_forward(b, config, layer, stream, own_norm, input_norm(b, config, layer + 1));
}

Positions decoder_positions(Builder *b, const ModelConfig *config)
{
    float frequencies[HEAD_WIDTH_MAX / 2];
    Positions positions;
    rope_frequencies(&config->rope, config->head_width, config->context_tokens, frequencies);
    positions.angles = positions.window_angles =
        begin_step(b, attention_spec(b, config, false), frequencies, (float)config->rope.amplitude);
    if (config->encoder.tower_kind == TOWER_QWEN)
        vision_rotate_by_axes(b, config, frequencies, positions.angles);
    if (config->window_rope.theta > 0) {
        rope_frequencies(&config->window_rope, config->head_width, config->context_tokens, frequencies);
        positions.window_angles = rope_angles(b, config->head_width, frequencies, (float)config->window_rope.amplitude);
    }
    positions.block_mask = mask_needs_bits(config->mask.rule) ? block_mask(b, config->mask) : NULL;
    return positions;
}

/* The model was trained with the factor rounded to its own type. */
static float embedding_scale(const ModelConfig *config)
{
    float scale = config->scales_embeddings ? sqrtf((float)config->hidden_width) : 0, rounded;
    dtype_convert(&rounded, config->dtype, &scale, DTYPE_F32, 1);
    dtype_convert(&scale, DTYPE_F32, &rounded, config->dtype, 1);
    return scale;
}

void decoder_layers(Builder *b, const ModelConfig *config, int32_t first_layer, Stream *stream, Positions positions)
{
    for (int32_t layer = first_layer; layer < config->layer_count; layer++)
        decoder_layer(b, config, layer, stream, &positions);
}

ModelEnds decoder_forward(Builder *b, const ModelConfig *config)
{
    Positions positions = decoder_positions(b, config);
    Vocabulary vocabulary = declare_vocabulary(b, "model.embed_tokens", config->ties_embeddings ? "lm_head" : NULL,
                                               config->vocabulary_size, config->hidden_width);
    vocabulary.scale = embedding_scale(config);
    Stream stream = embed(b, vocabulary, input_norm(b, config, 0));
    ModelEnds ends = {.embedding = vocabulary, .residual = stream.residual};
    tap_stream(b, stream, 0);
    for (int32_t layer = 0; layer < config->layer_count; layer++) {
        decoder_layer(b, config, layer, &stream, &positions);
        tap_stream(b, stream, layer + 1);
    }
    for (int32_t layer = 0; layer < config->draft_layer_count; layer++) {
        enter_layer(b, config->layer_count + layer);
        declare_unused(b);
    }
    builder_leave(b);

    if (!config->ties_embeddings && !config->encoder.pooling.pooling)
        vocabulary = declare_vocabulary(b, "lm_head", NULL, config->vocabulary_size, config->hidden_width);
    vocabulary.logit_cap = (float)config->logit_cap;
    ends.head = vocabulary;
    ends.final_norm = layer_norm(b, config, "model.norm");
    return ends;
}

/* Transformers has stored Gemma 3's parts under two sets of names. */
static void skip_tower(Builder *b)
{
    static const char *const TOWER[] = {"vision_tower.", "multi_modal_projector.", "model.vision_tower.",
                                        "model.multi_modal_projector."};
    for (size_t i = 0; i < COUNT_OF(TOWER); i++)
        declare_unused_prefix(b, TOWER[i]);
    declare_alias(b, "model.", "language_model.model.");
    declare_alias(b, "model.", "model.language_model.");
    declare_alias(b, "lm_head.", "language_model.lm_head.");
}

void decoder_record(Builder *b, const ModelConfig *config)
{
    if (config->encoder.has_unused_tower)
        skip_tower(b);
    ModelEnds ends = decoder_forward(b, config);
    b->model->ends = arena_copy(&b->model->manifest.arena, &ends, sizeof ends);
    Stream last = {.residual = ends.residual};
    if (!config->encoder.pooling.pooling) {
        predict(b, last, ends.final_norm, ends.head);
        return;
    }
    /* An embedder may be stored with its head, or else without the name of its body. */
    declare_unused_prefix(b, "lm_head.");
    declare_alias(b, "model.", "");
    select_rows(b, last, ends.final_norm);
}
