#include "tp_worker/models/model.h"

#include "common/limits.h"
#include "dp_attention/overlap.h"
#include "tp_worker/models/decoder.h"

/* Widths can be padded, so only whole heads restrict a split. KV heads are divided, or else replicated. */
static bool can_split(const ModelConfig *config, int32_t rank_count)
{
    return config->query_heads % rank_count == 0 &&
           (config->kv_heads % rank_count == 0 || rank_count % config->kv_heads == 0);
}

static bool check_expert_parts(const ModelConfig *config, int32_t rank_count, Error *error)
{
    int32_t parts = config->expert_parts, experts = config->experts.routing.experts;
    if (parts <= 1)
        return true;
    if (experts == 0)
        return error_set(error, ERROR_BAD_REQUEST, "--ep %d spreads experts over ranks, and %s has none.", parts,
                         config->architecture);
    if (rank_count % parts != 0 || experts % parts != 0)
        return error_set(error, ERROR_BAD_REQUEST, "--ep %d must divide both --tp (%d) and the model's %d experts.",
                         parts, rank_count, experts);
    return true;
}

bool model_check_split(const ModelConfig *config, int32_t rank_count, int32_t shard_count, Error *error)
{
    if (can_split(config, rank_count / shard_count))
        return check_expert_parts(config, rank_count, error);
    TextBuffer sizes = {0};
    for (int32_t count = 1; count <= RANKS_MAX / shard_count; count++)
        if (can_split(config, count))
            text_buffer_format(&sizes, "%s%d", count > 1 ? ", " : "", count * shard_count);
    error_write(error, ERROR_BAD_REQUEST,
                "--tp %d cannot split this model's %d attention heads and %d KV heads%s. The sizes that work: %s.",
                rank_count, config->query_heads, config->kv_heads,
                shard_count > 1 ? " within each of the --dp shards" : "", sizes.bytes);
    text_buffer_release(&sizes);
    return false;
}

void model_record(Model *model, const ModelConfig *config, const ModelPlacement *placement)
{
    *model = (Model){.program = program_create(placement->limits.rows)};
    Builder builder = {.model = model, .placement = *placement, .dtype = config->dtype};
    builder_start(&builder);
    CHECK(can_split(config, builder.rank_count));
    decoder_record(&builder, config);
    if (placement->splits_steps) {
        model->second_half_row = program_split(model->program);
        model->split_ops = overlap_weave(program_half(model->program, 0), program_half(model->program, 1));
    }
}

void model_release(Model *model)
{
    program_destroy(model->program);
    manifest_release(&model->manifest);
    free(model->kv_pools.items);
    free((Op *)model->split_ops.items);
}

size_t model_page_bytes(const Model *model)
{
    size_t bytes = 0;
    for (size_t i = 0; i < model->kv_pools.count; i++)
        bytes += tensor_row_bytes(model->kv_pools.items[i]);
    return bytes;
}
