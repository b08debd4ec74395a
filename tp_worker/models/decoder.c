#include "tp_worker/models/decoder.h"

#include <math.h>

#include "tp_worker/models/feed_forward.h"
#include "tp_worker/models/latent_attention.h"

static AttentionSpec attention_spec(const Builder *b, const ModelConfig *config)
{
    if (config->latent.width)
        return latent_attention_spec(b, config);
    return (AttentionSpec){.query_heads = share_heads(b, config->query_heads, 1).padded,
                           .kv_heads = share_heads(b, config->kv_heads, 1).padded,
                           .head_width = config->head_width,
                           .scale = 1 / sqrtf((float)config->head_width),
                           .kv_dtype = config->dtype};
}

static void enter_layer(Builder *b, int32_t layer)
{
    builder_enter(b, "model.layers.%d.", layer);
}

static Norm layer_norm(Builder *b, const ModelConfig *config, const char *name)
{
    return declare_norm(b, name, config->hidden_width, config->norm_epsilon);
}

/* A norm is computed by the op before it, so each layer ends with the next one's. The head computes the last. */
static Norm input_norm(Builder *b, const ModelConfig *config, int32_t layer)
{
    if (layer == config->layer_count)
        return (Norm){0};
    enter_layer(b, layer);
    return layer_norm(b, config, "input_layernorm");
}

static Norm head_norm(Builder *b, const ModelConfig *config, const char *name)
{
    return config->has_head_norms ? declare_norm(b, name, config->head_width, config->norm_epsilon) : (Norm){0};
}

static const Tensor *grouped_attention(Builder *b, const ModelConfig *config, Normed in, const Tensor *angles)
{
    Share queries = share_heads(b, config->query_heads, config->head_width);
    Share keys = share_heads(b, config->kv_heads, config->head_width);
    Projection parts[] = {{"self_attn.q_proj", queries}, {"self_attn.k_proj", keys}, {"self_attn.v_proj", keys}};
    Linear qkv =
        declare_stacked(b, "self_attn.qkv_proj", parts, COUNT_OF(parts), config->hidden_width, config->has_qkv_bias);
    Norm query_norm = head_norm(b, config, "self_attn.q_norm");
    Norm key_norm = head_norm(b, config, "self_attn.k_norm");
    return attend(b, attention_spec(b, config), project(b, in, qkv), query_norm, key_norm, angles);
}

static void self_attention(Builder *b, const ModelConfig *config, Stream *stream, const Tensor *angles)
{
    const Tensor *mixed = config->latent.width ? latent_attention(b, config, stream->normed, angles)
                                               : grouped_attention(b, config, stream->normed, angles);
    Share values =
        share_heads(b, config->query_heads, config->latent.width ? config->latent.value_width : config->head_width);
    Linear output = declare_partial(b, "self_attn.o_proj", config->hidden_width, values, config->has_output_bias);
    project_into(b, stream, mixed, output, layer_norm(b, config, "post_attention_layernorm"));
}

void decoder_record(Builder *b, const ModelConfig *config)
{
    float frequencies[HEAD_WIDTH_MAX / 2];
    rope_frequencies(&config->rope, config->head_width, config->context_tokens, frequencies);
    const Tensor *angles = begin_step(b, attention_spec(b, config), frequencies, (float)config->rope.amplitude);

    Vocabulary vocabulary = declare_vocabulary(b, "model.embed_tokens", config->ties_embeddings ? "lm_head" : NULL,
                                               config->vocabulary_size, config->hidden_width);
    Stream stream = embed(b, vocabulary, input_norm(b, config, 0));
    for (int32_t layer = 0; layer < config->layer_count; layer++) {
        enter_layer(b, layer);
        self_attention(b, config, &stream, angles);
        enter_mlp(b, &stream);
        feed_forward(b, config, layer, &stream, input_norm(b, config, layer + 1));
    }
    for (int32_t layer = 0; layer < config->draft_layer_count; layer++) {
        enter_layer(b, config->layer_count + layer);
        declare_unused(b);
    }
    builder_leave(b);

    if (!config->ties_embeddings)
        vocabulary = declare_vocabulary(b, "lm_head", NULL, config->vocabulary_size, config->hidden_width);
    predict(b, stream, layer_norm(b, config, "model.norm"), vocabulary);
}
