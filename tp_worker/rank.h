/* One rank's hold on its device: the model, its weights, the working memory and the KV pool. It is set up in two
 * halves, because the ranks must agree on the size of the pool between them. The weights load meanwhile. */
#pragma once

#include "dp_attention/layout.h"
#include "proto/request.pb-c.h"
#include "tp_worker/adapters/adapter_store.h"
#include "tp_worker/feed/feeder.h"
#include "tp_worker/memory_plan.h"
#include "tp_worker/models/model.h"
#include "tp_worker/rank_config.h"
#include "tp_worker/speculate/speculator.h"
#include "tp_worker/step/buffers.h"
#include "tp_worker/weights/loader.h"

/* It points into itself, so it must not move. Closed when zeroed. */
typedef struct {
    ModelConfig config;
    Backend *backend;
    Model model;
    StepBuffers buffers;
    Feeder *feeder; /* NULL for a model that takes only tokens */
    Speculator speculator;
    int32_t page_count; /* the most that fit, and after rank_complete what the pool has */

    AdapterStore *adapters; /* NULL without LoRA */
    char *weight_block;
    char *pool_block;
    uint64_t weights_fingerprint; /* of those that it started with */

    MemoryPolicy policy;
    MemoryUse use;
    size_t activation_bytes;
    Checkpoint *checkpoint;
    Loader *loader;
    int64_t load_start_ns;
} Rank;

/* The first part of rank_open, which needs no backend: given `config`, `policy` and `use.total_bytes`, records the
 * model and works out the memory that it will take. */
bool rank_record(Rank *rank, Error *error);

/* Takes over `backend`, even on failure. Returns with all memory taken but the pool's. */
bool rank_open(Rank *rank, const ModelConfig *config, Backend *backend, const Options *options,
               const Topology *topology, Error *error);
/* Makes the pool, and waits for the weights. */
bool rank_complete(Rank *rank, int32_t page_count, Error *error);
void rank_close(Rank *rank);

/* Loading is brief, so it may use this worker's share of all the cores, whatever --cpu-threads says. */
int32_t rank_loading_cores(const Rank *rank);

int32_t rank_window_page_count(const Rank *rank);
bool rank_returns_hidden_states(const Rank *rank);
Layout rank_layout(const Rank *rank);
/* Its strings are borrowed from the rank. */
Pb__Capacity rank_capacity(const Rank *rank);
uint64_t rank_model_digest(const Rank *rank);
