#include "tp_worker/speculate/drafter.h"

#include "tp_worker/dealer.h"
#include "tp_worker/digest.h"

enum {
    LOADING_CORES = 4,
};

/* Setting up */

bool drafter_start(Drafter *drafter, const DraftSource *source, GuessTable *table, ModelPlacement *placement,
                   Error *error)
{
    drafter->table = table;
    if (!draft_config_load(&drafter->config, source, error))
        return false;
    placement->taps = drafter->config.taps;
    return true;
}

static size_t lay_out(Drafter *drafter, void *block)
{
    Dealer dealer = {block, 0};
    Batch *batch = &drafter->batch;
    const BatchLimits *limits = &batch->limits;
    batch->counts = deal(&dealer, 1, sizeof(BatchCounts));
    batch->sequences = deal(&dealer, limits->slots, sizeof(Sequence));
    batch->prefix_groups = deal(&dealer, PREFIX_GROUPS_MAX, sizeof(PrefixGroup));
    batch->row_token = deal(&dealer, limits->rows, sizeof(int32_t));
    batch->row_position = deal(&dealer, limits->rows, sizeof(int32_t));
    batch->row_kv_index = deal(&dealer, limits->rows, sizeof(int32_t));
    batch->row_path = drafter->table->branches > 1 ? deal(&dealer, limits->rows, sizeof(uint64_t)) : NULL;
    deal_tensor(&dealer, drafter->draft.output.saved);
    for (int32_t i = 0; drafter->draft.features && i < DRAFT_PAUSED_STATES; i++)
        deal_tensor(&dealer, drafter->draft.paused[i].saved);
    size_t mapped_tokens = drafter->config.token_map.count;
    drafter->table->token_map = mapped_tokens ? deal(&dealer, mapped_tokens, sizeof(int32_t)) : NULL;
    return dealer.used_bytes;
}

void drafter_record(Drafter *drafter, Model *target, const ModelPlacement *placement)
{
    draft_record(&drafter->draft, &drafter->config, target, placement);
    const Model *model = &drafter->draft.model;
    for (size_t i = 0; i < model->kv_pools.count; i++)
        array_push(&target->kv_pools, model->kv_pools.items[i]);
    drafter->batch.limits = placement->limits;
    drafter->activation_bytes = program_plan(model->program);
    drafter->buffer_bytes = lay_out(drafter, NULL);
}

bool drafter_open_checkpoint(Drafter *drafter, Error *error)
{
    Model *model = &drafter->draft.model;
    if (!model->program || drafter->config.is_dummy)
        return true;
    drafter->checkpoint = checkpoint_open_and_adopt(drafter->config.folder, &model->manifest, false, error);
    return drafter->checkpoint || error_prefix(error, "The draft model");
}

uint64_t drafter_add_to_digest(const Drafter *drafter, uint64_t digest)
{
    const Model *model = &drafter->draft.model;
    return model->program ? digest_add(digest, (int64_t)manifest_digest(&model->manifest)) : digest;
}

static bool store_token_map(const Drafter *drafter, Error *error)
{
    Backend *backend = drafter->backend;
    size_t bytes = drafter->config.token_map.count * sizeof(int32_t);
    if (bytes == 0)
        return true;
    void *staging = backend->allocate_staging(backend, bytes, error);
    if (!staging)
        return false;
    memcpy(staging, drafter->config.token_map.items, bytes);
    bool ok = backend->store(backend, (void *)drafter->table->token_map, staging, bytes, error);
    backend->release(backend, staging);
    return ok;
}

static bool start_loading(Drafter *drafter, void *block, Error *error)
{
    const Manifest *manifest = &drafter->draft.model.manifest;
    manifest_bind(manifest, block);
    drafter->loader = loader_start(drafter->backend, manifest, drafter->checkpoint, LOADING_CORES, error);
    return drafter->loader != NULL;
}

bool drafter_allocate(Drafter *drafter, Backend *backend, const Batch *target, Error *error)
{
    drafter->backend = backend;
    drafter->target = target;
    drafter->batch.page_table = target->page_table;
    void *weights = backend->allocate(backend, manifest_bytes(&drafter->draft.model.manifest), error);
    void *activations = weights ? backend->allocate_exchanged(backend, drafter->activation_bytes, error) : NULL;
    void *buffers = activations ? backend->allocate(backend, drafter->buffer_bytes, error) : NULL;
    if (!buffers)
        return error_prefix(error, "The draft model does not fit on %s", backend->info.name);
    program_bind(drafter->draft.model.program, activations);
    lay_out(drafter, buffers);
    return (store_token_map(drafter, error) && start_loading(drafter, weights, error)) ||
           error_prefix(error, "The draft model");
}

bool drafter_finish_loading(Drafter *drafter, Error *error)
{
    bool ok = !drafter->loader || loader_finish(drafter->loader, error);
    checkpoint_close(drafter->checkpoint);
    drafter->loader = NULL;
    drafter->checkpoint = NULL;
    return ok;
}

void drafter_release(Drafter *drafter)
{
    loader_cancel(drafter->loader);
    checkpoint_close(drafter->checkpoint);
    model_release(&drafter->draft.model);
    draft_config_release(&drafter->config);
}

/* Running */

typedef struct {
    const Drafter *drafter;
    Shape shape;
    Error *error;
} Pass;

static bool run(const Pass *pass, OpList ops)
{
    Backend *backend = pass->drafter->backend;
    return backend->run(backend, ops, &(Launch){.batch = &pass->drafter->batch, .shape = pass->shape}, pass->error);
}

static bool run_stage(const Pass *pass, GuessOp stage)
{
    stage.table = pass->drafter->table;
    stage.target = pass->drafter->target;
    return run(pass, (OpList){&(Op){OP_GUESS, "draft", .guess = stage}, 1});
}

static bool copy_rows(const Pass *pass, const Tensor *in, RowOrder order, const Tensor *out)
{
    CopyRowsOp copy = {in, out, .order = order, .table = pass->drafter->table};
    return run(pass, (OpList){&(Op){OP_COPY_ROWS, "draft", .copy_rows = copy}, 1});
}

static bool save(const Pass *pass, DraftState state)
{
    return copy_rows(pass, state.live, ROWS_TO_STATE, state.saved);
}

static bool restore(const Pass *pass, DraftState state)
{
    return copy_rows(pass, state.saved, ROWS_FROM_STATE, state.live);
}

bool drafter_catch_up(const Drafter *drafter, Shape shape, Error *error)
{
    const Draft *draft = &drafter->draft;
    Pass pass = {drafter, shape, error};
    if (!run_stage(&pass, (GuessOp){.stage = GUESS_CATCH_UP_ROWS}))
        return false;
    if (!draft->features)
        return run(&pass, draft->layers);
    return copy_rows(&pass, draft->features, ROWS_FROM_SOURCE, draft->gathered) && run(&pass, draft->intake) &&
           run(&pass, draft->layers) && save(&pass, draft->paused[0]) && save(&pass, draft->paused[1]);
}

/* A draft that reads the next token began the roots as it caught up. Any other has yet to see them. */
static bool begin_rows(const Pass *pass, int32_t level)
{
    const Draft *draft = &pass->drafter->draft;
    if (!draft->features)
        return run(pass, draft->layers);
    if (level == 0)
        return restore(pass, draft->paused[0]) && restore(pass, draft->paused[1]);
    return copy_rows(pass, draft->output.saved, ROWS_FROM_SOURCE, draft->carried) && run(pass, draft->layers);
}

bool drafter_guess_level(const Drafter *drafter, int32_t level, int32_t guesser_count, Error *error)
{
    const Draft *draft = &drafter->draft;
    int32_t width = level == 0 ? 1 : drafter->table->branches;
    Pass rows = {drafter, {guesser_count * width, .has_short = width == 1, .has_long = width > 1}, error};
    Pass guessers = {drafter, {.rows = guesser_count}, error};
    return run_stage(&rows, (GuessOp){GUESS_LEVEL_ROWS, .level = level}) && begin_rows(&rows, level) &&
           run(&rows, draft->rest) && save(&rows, draft->output) &&
           restore(&rows, (DraftState){draft->head_input, draft->output.saved}) &&
           run(&rows, program_head(draft->model.program)) &&
           run_stage(&rows, (GuessOp){GUESS_CHOOSE, .level = level, .tensor = draft->logits,
                                      .columns = drafter->config.logit_count}) &&
           run_stage(&guessers, (GuessOp){GUESS_GROW, .level = level});
}
