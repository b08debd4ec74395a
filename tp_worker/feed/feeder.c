#include "tp_worker/feed/feeder.h"

#include "common/arithmetic.h"
#include "common/limits.h"
#include "tp_worker/dealer.h"
#include "tp_worker/feed/row_notes.h"
#include "tp_worker/feed/tower_input.h"

typedef struct {
    RowNote *notes[STEPS_IN_FLIGHT_MAX];
    TowerStaging tower;
} FeederStaging;

struct Feeder {
    const ModelInputs *inputs;
    const EncoderConfig *config;
    BatchLimits limits;
    size_t tower_bytes; /* of its activations */
    size_t device_bytes;
    Backend *backend;
    const Batch *batch;
    FeederStaging staging;

    SlotMedia *slots;
    int32_t noted_rows; /* on the device, the notes from here on are zeros */
    /* The image whose rows the tower's output holds, or NULL. A step that ends within an image leaves it there for the
     * next; if another has come between, it is computed again. */
    const Pb__Media *held;
};

/* Setting up */

static size_t lay_out_device(const Feeder *feeder, void *block)
{
    Dealer dealer = {block, 0};
    const ModelInputs *inputs = feeder->inputs;
    inputs->notes->data = deal(&dealer, feeder->limits.rows, sizeof(RowNote));
    if (inputs->media_rows)
        deal_tensor(&dealer, inputs->media_rows);
    if (inputs->tower) {
        deal_tensor(&dealer, inputs->tower_input);
        inputs->tower_notes->data = deal(&dealer, inputs->tower_input->rows, sizeof(TowerNote));
        void *activations = deal(&dealer, feeder->tower_bytes, 1);
        if (activations)
            program_bind(inputs->tower, activations);
    }
    return dealer.used_bytes;
}

static size_t lay_out_host(Feeder *feeder, void *block)
{
    Dealer dealer = {block, 0};
    for (int32_t i = 0; i < STEPS_IN_FLIGHT_MAX; i++)
        feeder->staging.notes[i] = deal(&dealer, feeder->limits.rows, sizeof(RowNote));
    if (feeder->inputs->tower) {
        TowerStaging *tower = &feeder->staging.tower;
        tower->input = *feeder->inputs->tower_input;
        deal_tensor(&dealer, &tower->input);
        tower->notes = deal(&dealer, tower->input.rows, sizeof(TowerNote));
    }
    return dealer.used_bytes;
}

Feeder *feeder_create(const Model *model, const ModelConfig *config, const BatchLimits *limits)
{
    if (!model->inputs.notes)
        return NULL;
    Feeder *feeder = NEW(Feeder);
    *feeder = (Feeder){.inputs = &model->inputs,
                       .config = &config->encoder,
                       .limits = *limits,
                       .tower_bytes = model->inputs.tower ? program_plan(model->inputs.tower) : 0,
                       .slots = NEW_ARRAY(SlotMedia, limits->slots)};
    feeder->device_bytes = lay_out_device(feeder, NULL);
    return feeder;
}

void feeder_destroy(Feeder *feeder)
{
    if (!feeder)
        return;
    for (int32_t i = 0; i < feeder->limits.slots; i++)
        slot_media_release(&feeder->slots[i]);
    free(feeder->slots);
    free(feeder);
}

size_t feeder_device_bytes(const Feeder *feeder)
{
    return feeder->device_bytes;
}

bool feeder_allocate(Feeder *feeder, Backend *backend, const Batch *batch, Error *error)
{
    void *device = backend->allocate(backend, feeder->device_bytes, error);
    void *host = device ? backend->allocate_staging(backend, lay_out_host(feeder, NULL), error) : NULL;
    if (!host)
        return false;
    feeder->backend = backend;
    feeder->batch = batch;
    lay_out_device(feeder, device);
    lay_out_host(feeder, host);
    return true;
}

/* The tower */

static bool run(const Feeder *feeder, OpList ops, int32_t rows, Error *error)
{
    return feeder->backend->run(feeder->backend, ops, &(Launch){feeder->batch, .shape = {.rows = rows}}, error);
}

static bool run_tower(const Feeder *feeder, TowerRows rows, Error *error)
{
    Backend *backend = feeder->backend;
    const ModelInputs *inputs = feeder->inputs;
    const TowerStaging *staged = &feeder->staging.tower;
    return backend->upload(backend, inputs->tower_input->data, staged->input.data,
                           rows.inputs * tensor_row_bytes(&staged->input), error) &&
           backend->upload(backend, (void *)inputs->tower_notes->data, staged->notes, rows.inputs * sizeof(TowerNote),
                           error) &&
           run(feeder, program_forward(inputs->tower), rows.inputs, error) &&
           run(feeder, program_head(inputs->tower), rows.tokens, error);
}

static bool hold_image(Feeder *feeder, const Pb__Media *image, Error *error)
{
    if (feeder->held == image)
        return true;
    feeder->held = image;
    return backend_finish(feeder->backend, error) &&
           run_tower(feeder, tower_input_of_image(&feeder->staging.tower, &feeder->config->vision, image), error);
}

static Tensor rows_of(const Tensor *tensor, int32_t first, int32_t count)
{
    Tensor part = *tensor;
    part.data = (char *)tensor->data + first * tensor_row_bytes(tensor);
    part.rows = count;
    return part;
}

/* Copies the rows of a sequence's images to the rows of media_rows that it has in the step. */
static bool feed_images(Feeder *feeder, const PlannedSequence *sequence, const SlotMedia *media, Error *error)
{
    for (size_t i = 0; i < media->count; i++) {
        const Pb__Media *image = media->items[i];
        int32_t first = MAX(image->position, sequence->first_position);
        int32_t count =
            MIN(image->position + image->token_count, sequence->first_position + sequence->row_count) - first;
        if (count <= 0)
            continue;
        Tensor from = rows_of(feeder->inputs->tower_output, first - image->position, count);
        Tensor to = rows_of(feeder->inputs->media_rows, sequence->first_row + first - sequence->first_position, count);
        Op copy = {OP_TAKE_ROWS, "place_image", .take_rows = {.from = &from, .out = &to}};
        if (!hold_image(feeder, image, error) || !run(feeder, (OpList){&copy, 1}, count, error))
            return false;
    }
    return true;
}

/* A request's first step writes the keys of its audio, as far as the prefix cache lacks them. */
static bool feed_audio(Feeder *feeder, const PlannedSequence *sequence, SlotMedia *media, Error *error)
{
    const AudioConfig *audio = &feeder->config->audio;
    if (media->count == 0 || media->cached_tokens >= audio->rows)
        return true;
    if (!backend_finish(feeder->backend, error))
        return false;
    TowerStaging *staging = &feeder->staging.tower;
    TowerRows rows = tower_input_of_audio(staging, audio, media->items[0]);
    for (int32_t row = 0; row < rows.tokens; row++)
        staging->notes[row].place =
            row < media->cached_tokens ? INDEX_NONE : place_in_pool(sequence->slot, row, feeder->limits.page_tokens);
    media->cached_tokens = audio->rows;
    return run_tower(feeder, rows, error);
}

/* Steps */

static bool admit(Feeder *feeder, const Pb__Admission *admission, Error *error)
{
    SlotMedia *media = &feeder->slots[admission->slot];
    for (size_t i = 0; i < media->count; i++)
        if (feeder->held == media->items[i])
            feeder->held = NULL;
    return slot_media_admit(media, admission, feeder->config, error);
}

bool feeder_feed(Feeder *feeder, const Pb__Step *step, const StepPlan *plan, Error *error)
{
    for (size_t i = 0; i < step->n_admissions; i++)
        if (!admit(feeder, step->admissions[i], error))
            return false;
    RowNote *notes = feeder->staging.notes[step->number % STEPS_IN_FLIGHT_MAX];
    size_t bytes = MAX(plan->counts.rows, feeder->noted_rows) * sizeof *notes;
    memset(notes, 0, bytes);
    feeder->noted_rows = plan->counts.rows;
    for (const PlannedSequence *sequence = plan->sequences; sequence < plan->sequences + plan->counts.sequences;
         sequence++) {
        SlotMedia *media = &feeder->slots[sequence->slot->index];
        if (!row_notes_write(notes, sequence, media, feeder->config, feeder->limits.page_tokens, error) ||
            !(encoder_reads_images(feeder->config) ? feed_images(feeder, sequence, media, error)
                                                   : feed_audio(feeder, sequence, media, error)))
            return false;
    }
    return bytes == 0 ||
           feeder->backend->upload(feeder->backend, (void *)feeder->inputs->notes->data, notes, bytes, error);
}
