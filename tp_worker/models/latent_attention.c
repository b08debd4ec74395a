#include "tp_worker/models/latent_attention.h"

#include <math.h>

/* Transformers does not give rms_norm_eps to the norms inside this layer. */
static const float INNER_EPSILON = 1e-6F;

AttentionSpec latent_attention_spec(const Builder *b, const ModelConfig *config)
{
    const LatentConfig *latent = &config->latent;
    double amplitude = config->rope.all_dimensions_amplitude;
    return (AttentionSpec){.query_heads = share_heads(b, config->query_heads, 1).padded,
                           .kv_heads = 1,
                           .head_width = config->head_width,
                           .scale = (float)(amplitude * amplitude / sqrt(latent->key_width + config->head_width)),
                           .kv_dtype = config->dtype,
                           .latent = {latent->width, latent->key_width, latent->value_width},
                           .mask = config->mask.rule};
}

static const Tensor *project_one(Builder *b, Normed in, Projection projection, bool has_bias)
{
    return project(b, in, declare_stacked(b, projection.name, &projection, 1, in.values->columns, has_bias));
}

static Normed low_rank_queries(Builder *b, const ModelConfig *config, Normed in)
{
    Projection narrow = {"self_attn.q_a_proj", share_all(config->latent.query_rank)};
    return normalize(b, "self_attn.q_a_layernorm", project_one(b, in, narrow, config->has_qkv_bias), INNER_EPSILON);
}

/* Every rank has the whole indexer, and chooses the same tokens. Its scales are positive, and so change no choice. */
static const Tensor *choose_tokens(Builder *b, const IndexerConfig *indexer, Normed in, Normed low_rank,
                                   const Tensor *angles)
{
    Projection queries = {"self_attn.indexer.wq_b", share_all(indexer->heads * indexer->width)};
    Projection key = {"self_attn.indexer.wk", share_all(indexer->width)};
    Projection weights = {"self_attn.indexer.weights_proj", share_all(indexer->heads)};
    IndexTokensOp op = {.norm_epsilon = INNER_EPSILON, .rope_angles = angles};
    op.queries = project_one(b, low_rank, queries, false);
    op.keys = project_one(b, in, key, false);
    op.head_weights = project_wide(b, in, declare_stacked(b, weights.name, &weights, 1, in.values->columns, false));
    op.key_norm = declare_wide_vector(b, "self_attn.indexer.k_norm.weight", key.outputs);
    op.key_bias = declare_wide_vector(b, "self_attn.indexer.k_norm.bias", key.outputs);
    return index_tokens(b, op, indexer->chosen_tokens);
}

const Tensor *latent_attention(Builder *b, const ModelConfig *config, Normed in, const Tensor *angles,
                               const Tensor *mask_bits)
{
    AttentionSpec spec = latent_attention_spec(b, config);
    Share query_heads = share_heads(b, config->query_heads, latent_query_width(&spec));
    Projection entry = {"self_attn.kv_a_proj_with_mqa", share_all(latent_entry_width(&spec))};
    Projection whole_queries = {"self_attn.q_proj", query_heads};

    LatentAttentionOp op = {
        .spec = spec, .norm_epsilon = INNER_EPSILON, .rope_angles = angles, .block_mask = mask_bits};
    if (config->latent.query_rank) {
        Normed low_rank = low_rank_queries(b, config, in);
        op.queries = project_one(b, low_rank, (Projection){"self_attn.q_b_proj", query_heads}, false);
        if (config->indexer.heads)
            op.chosen_tokens = choose_tokens(b, &config->indexer, in, low_rank, angles);
    } else if (config->has_qkv_bias) {
        op.queries = project_one(b, in, whole_queries, false);
    } else {
        Projection parts[] = {whole_queries, entry};
        op.queries = op.latents =
            project(b, in, declare_stacked(b, "self_attn.qkv_proj", parts, COUNT_OF(parts), in.values->columns, false));
    }
    if (!op.latents)
        op.latents = project_one(b, in, entry, config->has_qkv_bias);

    op.latent_norm = declare_norm(b, "self_attn.kv_a_layernorm", spec.latent.width, INNER_EPSILON).weight;
    Projection heads = {"self_attn.kv_b_proj",
                        share_heads(b, config->query_heads, spec.latent.key_width + spec.latent.value_width)};
    op.expansion = declare_stacked(b, heads.name, &heads, 1, spec.latent.width, false).weight;
    return attend_latent(b, op);
}
