#include "tp_worker/models/latent_attention.h"

#include <math.h>

/* Transformers does not give rms_norm_eps to the two norms inside this layer. */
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
                           .latent = {latent->width, latent->key_width, latent->value_width}};
}

static const Tensor *project_one(Builder *b, Normed in, Projection projection, bool has_bias)
{
    return project(b, in, declare_stacked(b, projection.name, &projection, 1, in.values->columns, has_bias));
}

static const Tensor *low_rank_queries(Builder *b, const ModelConfig *config, Normed in, Share queries)
{
    int32_t rank = config->latent.query_rank;
    const Tensor *narrow =
        project_one(b, in, (Projection){"self_attn.q_a_proj", share_all(rank)}, config->has_qkv_bias);
    Normed normed = normalize(b, "self_attn.q_a_layernorm", narrow, INNER_EPSILON);
    return project_one(b, normed, (Projection){"self_attn.q_b_proj", queries}, false);
}

const Tensor *latent_attention(Builder *b, const ModelConfig *config, Normed in, const Tensor *angles)
{
    AttentionSpec spec = latent_attention_spec(b, config);
    Share query_heads = share_heads(b, config->query_heads, latent_query_width(&spec));
    Projection entry = {"self_attn.kv_a_proj_with_mqa", share_all(latent_entry_width(&spec))};
    Projection whole_queries = {"self_attn.q_proj", query_heads};

    const Tensor *queries, *latents;
    if (config->latent.query_rank || config->has_qkv_bias) {
        queries = config->latent.query_rank ? low_rank_queries(b, config, in, query_heads)
                                            : project_one(b, in, whole_queries, false);
        latents = project_one(b, in, entry, config->has_qkv_bias);
    } else {
        Projection parts[] = {whole_queries, entry};
        queries = latents =
            project(b, in, declare_stacked(b, "self_attn.qkv_proj", parts, COUNT_OF(parts), in.values->columns, false));
    }

    Norm norm = declare_norm(b, "self_attn.kv_a_layernorm", spec.latent.width, INNER_EPSILON);
    Projection heads = {"self_attn.kv_b_proj",
                        share_heads(b, config->query_heads, spec.latent.key_width + spec.latent.value_width)};
    Linear expansion = declare_stacked(b, heads.name, &heads, 1, spec.latent.width, false);
    return attend_latent(b, spec, queries, latents, norm, expansion, angles);
}
