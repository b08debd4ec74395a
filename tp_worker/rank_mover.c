#include "tp_worker/rank_mover.h"

#include <inttypes.h>

#include "common/arithmetic.h"

static bool is_same_on_all_ranks(const Op *op, const Tensor *pool)
{
    return (op->kind == OP_LATENT_ATTENTION && op->latent_attention.kv == pool) ||
           (op->kind == OP_INDEX_TOKENS && op->index_tokens.pool == pool) ||
           (op->kind == OP_BLOCK_MASK && op->block_mask.segments == pool);
}

static void explain(KvPlane *plane, const Tensor *pool, const Program *program, int32_t kv_heads, int32_t shard_ranks)
{
    int32_t held_heads = MAX(kv_heads / shard_ranks, 1);
    OpList ops = program_forward(program);
    for (const Op *op = ops.items; op < ops.items + ops.count; op++) {
        if (is_same_on_all_ranks(op, pool))
            plane->all_heads = 1;
        if (op->kind == OP_ATTENTION && op->attention.kv == pool && op->attention.spec.kv_heads == held_heads) {
            plane->parts = 2;
            plane->all_heads = kv_heads;
            plane->head_bytes = tensor_row_bytes(pool) / plane->parts / held_heads;
        }
    }
}

/* A pool that no op explains is taken to differ from rank to rank. It passes between shards of one size alone, because
 * its description then holds that size. */
static KvPlane plane_of(const Rank *rank, const Tensor *pool, int32_t shard_ranks)
{
    const Drafter *drafter = &rank->speculator.drafter;
    KvPlane plane = {pool->data, dtype_name(pool->dtype), 1, shard_ranks, tensor_row_bytes(pool)};
    explain(&plane, pool, rank->model.program, rank->config.kv_heads, shard_ranks);
    if (drafter->draft.model.program)
        explain(&plane, pool, drafter->draft.model.program, drafter->config.model.kv_heads, shard_ranks);
    return plane;
}

static KvMap map_pages(const Rank *rank)
{
    const Model *model = &rank->model;
    const Batch *batch = &rank->buffers.batch;
    int32_t shard_ranks = rank_layout(rank).shard_ranks;
    KvMap map = {
        {rank->policy.topology->rank % shard_ranks, shard_ranks}, rank->page_count, .allocation = rank->pool_block};
    for (size_t i = 0; i < model->kv_pools.count; i++)
        array_push(&map.planes, plane_of(rank, model->kv_pools.items[i], shard_ranks));
    array_push(&map.planes, (KvPlane){(char *)batch->kv_tokens, "tokens", 1, 1,
                                      batch->limits.page_tokens * sizeof *batch->kv_tokens});
    return map;
}

/* The plainest come first, since the first difference is the one that is named. */
static void add_facts(FactList *facts, const Rank *rank, const KvMap *map)
{
    TextBuffer layout = {0};
    kv_map_describe(map, &layout);
    fact_list_add(facts, "--dtype", dtype_name(rank->config.dtype));
    fact_list_add(facts, "--kv-cache-dtype", map->planes.items[0].type_name);
    fact_list_add(facts, "--page-size", arena_format(facts->arena, "%d", rank->buffers.batch.limits.page_tokens));
    fact_list_add(facts, "The layout of a KV page (with any draft model's)", layout.bytes);
    fact_list_add(facts, "The digest of the weights' shapes and RoPE's frequencies (see --context-length)",
                  arena_format(facts->arena, "%016" PRIx64, rank_model_digest(rank)));
    text_buffer_release(&layout);
}

Mover *rank_start_mover(const Rank *rank, Error *error)
{
    Arena arena = {0};
    FactList facts = {.arena = &arena};
    KvMap map = map_pages(rank);
    add_facts(&facts, rank, &map);
    Mover *mover = mover_start(rank->policy.options, rank->policy.topology, rank->backend, map, &facts, error);
    arena_release(&arena);
    return mover;
}
