#include "tp_worker/models/model.h"

#include "common/limits.h"
#include "common/log.h"
#include "dp_attention/overlap.h"
#include "tp_worker/models/bert.h"
#include "tp_worker/models/decoder.h"
#include "tp_worker/models/quantizing.h"
#include "tp_worker/models/vision.h"
#include "tp_worker/models/whisper.h"

/* Widths can be padded, so only whole heads restrict a split. KV heads are divided, or else replicated. */
static bool can_split(const ModelConfig *config, int32_t rank_count)
{
    return config->query_heads % rank_count == 0 &&
           (config->kv_heads % rank_count == 0 || rank_count % config->kv_heads == 0);
}

bool model_check_split(const ModelConfig *config, int32_t rank_count, int32_t shard_count, Error *error)
{
    if (can_split(config, rank_count / shard_count))
        return expert_config_check_parts(&config->experts, config->expert_parts, rank_count, error);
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

static void record_structure(Builder *b, const ModelConfig *config)
{
    if (encoder_reads_images(&config->encoder))
        vision_record(b, config);
    if (encoder_is_bidirectional(&config->encoder))
        bert_record(b, config);
    else if (config->encoder.structure == STRUCTURE_WHISPER)
        whisper_record(b, config);
    else
        decoder_record(b, config);
}

void model_record(Model *model, const ModelConfig *config, const ModelPlacement *placement)
{
    *model = (Model){.program = program_create(placement->limits.rows), .manifest.quantization = config->quantization};
    Builder builder = {.model = model, .placement = *placement, .dtype = config->dtype};
    builder_start(&builder);
    CHECK(can_split(config, builder.rank_count));
    record_structure(&builder, config);
    model_quantize(model);
    if (placement->splits_steps) {
        model->second_half_row = program_split(model->program);
        model->split_ops = overlap_weave(program_half(model->program, 0), program_half(model->program, 1));
    }
}

void model_release(Model *model)
{
    program_destroy(model->program);
    program_destroy(model->inputs.tower);
    manifest_release(&model->manifest);
    free(model->kv_pools.items);
    free(model->window_pools.items);
    free(model->adapters.sites.items);
    free((Op *)model->split_ops.items);
}

bool model_tune_experts(Model *model, const DeviceInfo *device, bool is_announced, Error *error)
{
    WeightFormat format = model->manifest.quantization.format;
    if (!model->expert_tuning || !device->tunes_experts || !has_tiles(format))
        return true;
    ExpertShape shape = model->expert_shape;
    shape.device = device->name;
    shape.code = format.code;
    if (!expert_tuning_load(model->expert_tuning, &shape, error))
        return false;
    if (is_announced && model->expert_tuning->count == 0)
        log_info("No tiles are tuned for %d experts of width %d in %s on %s, so the defaults serve. "
                 "`sluice bench tune-moe` tunes them.",
                 shape.experts, shape.width, expert_shape_precision(&shape), shape.device);
    return true;
}

static size_t page_bytes(Tensor *const *pools, size_t count)
{
    size_t bytes = 0;
    for (size_t i = 0; i < count; i++)
        bytes += tensor_row_bytes(pools[i]);
    return bytes;
}

size_t model_page_bytes(const Model *model)
{
    return page_bytes(model->kv_pools.items, model->kv_pools.count);
}

size_t model_window_page_bytes(const Model *model)
{
    return page_bytes(model->window_pools.items, model->window_pools.count);
}
