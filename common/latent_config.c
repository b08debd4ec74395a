#include "common/latent_config.h"

#include "common/rope_config.h"

enum {
    RANK_MAX = 1 << 14,
    CHOSEN_TOKENS_MAX = 1 << 16,
};

static bool read_width(const Json *model, const char *key, int32_t highest, int32_t *width, Error *error)
{
    if (!json_field_int32(model, key, 1, highest, width, error))
        return false;
    return *width % 8 == 0 || error_set(error, ERROR_UNSUPPORTED, "%s must be a multiple of 8, got %d.", key, *width);
}

bool latent_config_read(LatentConfig *latent, int32_t *rotated_width, const Json *model, Error *error)
{
    /* A q_lora_rank of null is not the same as none at all. */
    *latent = (LatentConfig){512, json_has(model, "q_lora_rank") ? 0 : 1536, 128, 128};
    *rotated_width = 64;
    bool pairs_neighbours = true;
    if (!read_width(model, "kv_lora_rank", RANK_MAX, &latent->width, error) ||
        !read_width(model, "q_lora_rank", RANK_MAX, &latent->query_rank, error) ||
        !read_width(model, "qk_nope_head_dim", HEAD_WIDTH_MAX, &latent->key_width, error) ||
        !read_width(model, "v_head_dim", HEAD_WIDTH_MAX, &latent->value_width, error) ||
        !read_width(model, "qk_rope_head_dim", HEAD_WIDTH_MAX, rotated_width, error) ||
        !json_field_bool(model, "rope_interleave", &pairs_neighbours, error))
        return false;
    return pairs_neighbours ||
           error_set(error, ERROR_UNSUPPORTED, "Latent attention with a rope_interleave of false is not supported.");
}

bool indexer_config_read(IndexerConfig *indexer, const LatentConfig *latent, int32_t rotated_width, const Json *model,
                         Error *error)
{
    if (indexer->heads == 0)
        return true;
    if (!read_width(model, "index_n_heads", INDEXER_HEADS_MAX, &indexer->heads, error) ||
        !read_width(model, "index_head_dim", INDEXER_WIDTH_MAX, &indexer->width, error) ||
        !json_field_int32(model, "index_topk", 1, CHOSEN_TOKENS_MAX, &indexer->chosen_tokens, error))
        return false;
    if (indexer->width < rotated_width)
        return error_set(error, ERROR_BAD_REQUEST, "index_head_dim (%d) must be at least qk_rope_head_dim (%d).",
                         indexer->width, rotated_width);
    return latent->query_rank > 0 ||
           error_set(error, ERROR_BAD_REQUEST,
                     "The indexer reads the low-rank queries, so q_lora_rank cannot be null.");
}
