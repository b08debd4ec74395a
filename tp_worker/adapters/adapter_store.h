/* A rank's LoRA adapters: all of them in host memory, and those that the scheduler names in slots on the device. Both
 * loading and placing happen beside the steps. A failure other than loading's ends the worker. */
#pragma once

#include "common/options.h"
#include "kernels/backend.h"
#include "proto/worker.pb-c.h"
#include "tp_worker/models/model.h"

typedef struct AdapterStore AdapterStore;

/* From the flags. Without --max-lora-rank, it reads the configurations of --lora-paths. */
bool adapter_store_plan(const Options *options, AdapterLimits *limits, Error *error);

/* Gives the model's sites their memory, which is freed with the backend. */
AdapterStore *adapter_store_create(Backend *backend, const Model *model, Error *error);
void adapter_store_destroy(AdapterStore *store);

/* Names what to load. The next function is an ErrandWork that then does so, and the one after keeps the result. */
void adapter_store_expect(AdapterStore *store, const Pb__Upkeep *order);
bool adapter_store_load(void *context, Error *error);
void adapter_store_keep(AdapterStore *store);
/* An unknown id is ignored. */
void adapter_store_unload(AdapterStore *store, uint64_t id);

/* Starts to fill a slot, which no step in flight may read. */
bool adapter_store_place(AdapterStore *store, const Pb__Upkeep *order, Error *error);
bool adapter_store_is_placing(const AdapterStore *store);
/* Sets `*slot` to one that has been filled since, or to NO_ADAPTER. */
bool adapter_store_poll(AdapterStore *store, int32_t *slot, Error *error);

/* Before a step is launched: tells the device which adapters its admissions have. */
bool adapter_store_admit(AdapterStore *store, const Pb__Step *step, Error *error);
