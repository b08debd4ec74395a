/* The kernels of one layer, which hopper.cu puts in order. */
#pragma once

#include "kernels/cuda/latent/layer.cuh"
#include "kernels/cuda/latent/plan.cuh"

struct LatentStep {
    const Context &context;
    const LatentAttentionOp &op;
    const Batch &batch;
    LatentPlan plan;
    int rows;
    int absorbed_rows; /* all absorbed rows come before this one */

    /* Whether the products on either side of decode have so many rows and heads that large blocks fill the GPU. */
    bool has_many_queries(int block_rows) const
    {
        return 2 * plan.heads * (absorbed_rows / block_rows) >= context.sm_count;
    }
};

/* It also caches the absorbed rows' entries. */
bool run_absorb(const LatentStep &step, Error *error);
bool run_latent_decode(const LatentStep &step, Error *error);
bool run_finish(const LatentStep &step, Error *error);

/* Caches the long sequences' entries, and rotates their queries in place. */
bool run_prepare_prompts(const LatentStep &step, Error *error);
/* Tokens past the end of a sequence get keys and values of zero. */
bool run_expand(const LatentStep &step, Chunk chunk, Linear *linear, Error *error);
/* Chunks go in order. Each is merged into the output of those before it. */
bool run_latent_prefill(const LatentStep &step, Chunk chunk, Error *error);

inline bool describe_entries(CUtensorMap *map, const LatentAttentionOp &op, Error *error)
{
    return describe_tiles(map, op.kv->data, uint64_t(op.kv->rows) * PAGE_TOKENS, ENTRY_WIDTH, PAGE_TOKENS, error);
}
