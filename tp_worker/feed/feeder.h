/* Gives a model the inputs that it has beside tokens (models/notes.h), ahead of each step's forward pass. It runs the
 * tower when a step first needs an image or a window of audio. All of it follows from the Steps, so the ranks agree. */
#pragma once

#include "tp_worker/models/model.h"
#include "tp_worker/step/step_plan.h"

typedef struct Feeder Feeder;

/* NULL for a model that takes only tokens. It borrows the model and its configuration, and takes no device memory. */
Feeder *feeder_create(const Model *model, const ModelConfig *config, const BatchLimits *limits);
void feeder_destroy(Feeder *feeder);

size_t feeder_device_bytes(const Feeder *feeder);
/* The memory is freed with the backend. */
bool feeder_allocate(Feeder *feeder, Backend *backend, const Batch *batch, Error *error);

/* Queues what the step's forward pass will read. Before it runs the tower, it waits for all that is queued. */
bool feeder_feed(Feeder *feeder, const Pb__Step *step, const StepPlan *plan, Error *error);
