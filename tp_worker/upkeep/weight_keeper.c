#include "tp_worker/upkeep/weight_keeper.h"

#include "common/file.h"
#include "common/fingerprint.h"
#include "tp_worker/upkeep/same_model.h"

WeightKeeper weight_keeper_make(const Rank *rank)
{
    bool is_dummy = strcmp(rank->policy.options->load_format, "dummy") == 0;
    char *folder = is_dummy ? NULL : string_copy(rank->policy.topology->model_folder);
    return (WeightKeeper){rank, .source = {folder, rank->weights_fingerprint}};
}

void weight_keeper_discard(WeightKeeper *keeper)
{
    weight_image_release(&keeper->staged);
    free(keeper->staged_source.folder);
    keeper->staged_source = (WeightSource){0};
}

void weight_keeper_release(WeightKeeper *keeper)
{
    weight_keeper_discard(keeper);
    weight_image_release(&keeper->backup);
    free(keeper->source.folder);
}

/* Updating */

static bool check_unchanged(const WeightSource *source, Error *error)
{
    uint64_t fingerprint;
    return fingerprint_checkpoint(source->folder, &fingerprint, error) &&
           (fingerprint == source->fingerprint ||
            error_set(error, ERROR_BAD_REQUEST,
                      "The weight files in %s have changed since the server first read them, or differ between hosts.",
                      source->folder));
}

/* A folder of weights alone is taken to be the same model's, as far as their names and shapes bear that out. */
static bool check_config(const Rank *rank, const char *folder, Error *error)
{
    char *path = string_format("%s/config.json", folder);
    bool ok = !file_exists(path) || same_model_check(&rank->config, folder, rank->policy.options, error);
    free(path);
    return ok;
}

void weight_keeper_expect(WeightKeeper *keeper, const Pb__Upkeep *order)
{
    weight_keeper_discard(keeper);
    keeper->staged_source = (WeightSource){string_copy(order->folder ? order->folder : ""), order->fingerprint};
}

bool weight_keeper_stage(void *context, Error *error)
{
    WeightKeeper *keeper = context;
    const Rank *rank = keeper->rank;
    const WeightSource *source = &keeper->staged_source;
    Checkpoint *checkpoint = checkpoint_open(source->folder, &rank->model.manifest, error);
    bool ok = checkpoint && check_config(rank, source->folder, error) &&
              weight_image_allocate(&keeper->staged, rank, error) &&
              weight_image_load(&keeper->staged, rank, checkpoint, error) && check_unchanged(source, error);
    checkpoint_close(checkpoint);
    if (!ok)
        weight_image_release(&keeper->staged);
    return ok;
}

static UpkeepOutcome upload_backup(WeightKeeper *keeper, Error *error)
{
    if (!weight_image_upload(&keeper->backup, keeper->rank, error))
        return UPKEEP_FAILED;
    weight_image_release(&keeper->backup);
    keeper->are_weights_blank = false;
    return UPKEEP_DONE;
}

/* Other ranks may have the new weights already, so this one cannot refuse. */
UpkeepOutcome weight_keeper_commit(WeightKeeper *keeper, const Pb__Upkeep *order, Error *error)
{
    if (!keeper->staged.bytes) {
        weight_keeper_expect(keeper, order);
        if (!weight_keeper_stage(keeper, error))
            return UPKEEP_FAILED;
    }
    weight_image_release(&keeper->backup);
    free(keeper->source.folder);
    keeper->backup = keeper->staged;
    keeper->source = keeper->staged_source;
    keeper->staged = (WeightImage){0};
    keeper->staged_source = (WeightSource){0};
    return keeper->are_weights_released ? UPKEEP_DONE : upload_backup(keeper, error);
}

/* Memory */

static UpkeepOutcome back_up(WeightKeeper *keeper, Error *error)
{
    if (!keeper->rank->policy.options->enable_weights_cpu_backup || keeper->are_weights_blank)
        return UPKEEP_DONE;
    if (!weight_image_allocate(&keeper->backup, keeper->rank, error))
        return UPKEEP_REFUSED;
    return weight_image_download(&keeper->backup, keeper->rank, error) ? UPKEEP_DONE : UPKEEP_FAILED;
}

UpkeepOutcome weight_keeper_release_memory(WeightKeeper *keeper, const Pb__Upkeep *order, Error *error)
{
    const Rank *rank = keeper->rank;
    Backend *backend = rank->backend;
    if (order->weights && !keeper->are_weights_released) {
        UpkeepOutcome outcome = back_up(keeper, error);
        if (outcome != UPKEEP_DONE)
            return outcome;
        if (!backend->vacate(backend, rank->weight_block, error))
            return UPKEEP_FAILED;
        keeper->are_weights_released = keeper->are_weights_blank = true;
    }
    if (order->kv_cache && !keeper->is_pool_released) {
        if (!backend->vacate(backend, rank->pool_block, error))
            return UPKEEP_FAILED;
        keeper->is_pool_released = true;
    }
    return UPKEEP_DONE;
}

static bool occupy(Backend *backend, void *block, bool *is_released, Error *error)
{
    if (*is_released && !backend->occupy(backend, block, error))
        return false;
    *is_released = false;
    return true;
}

UpkeepOutcome weight_keeper_resume_memory(WeightKeeper *keeper, const Pb__Upkeep *order, Error *error)
{
    const Rank *rank = keeper->rank;
    bool ok = (!order->weights || occupy(rank->backend, rank->weight_block, &keeper->are_weights_released, error)) &&
              (!order->kv_cache || occupy(rank->backend, rank->pool_block, &keeper->is_pool_released, error));
    return ok ? UPKEEP_DONE : UPKEEP_REFUSED;
}

static bool reload(const Rank *rank, const WeightSource *source, Error *error)
{
    const Manifest *manifest = &rank->model.manifest;
    Checkpoint *checkpoint = NULL;
    if (source->folder &&
        (!check_unchanged(source, error) || !(checkpoint = checkpoint_open(source->folder, manifest, error))))
        return false;
    Loader *loader = loader_start(rank->backend, manifest, checkpoint, rank_loading_cores(rank), error);
    bool ok = loader && loader_finish(loader, error) && (!source->folder || check_unchanged(source, error));
    checkpoint_close(checkpoint);
    return ok;
}

UpkeepOutcome weight_keeper_refill(WeightKeeper *keeper, Error *error)
{
    if (keeper->are_weights_released) {
        error_write(error, ERROR_SYSTEM, "The scheduler had the weights refilled before their memory was resumed.");
        return UPKEEP_FAILED;
    }
    if (keeper->backup.bytes)
        return upload_backup(keeper, error);
    if (keeper->are_weights_blank && !reload(keeper->rank, &keeper->source, error))
        return UPKEEP_REFUSED;
    keeper->are_weights_blank = false;
    return UPKEEP_DONE;
}
