/* One rank's part of a model, recorded: its ops, the weights that they need, and the shape of its KV. Recording needs
 * no device, and gives nothing memory. */
#pragma once

#include "common/expert_tuning.h"
#include "common/model_config.h"
#include "kernels/backend.h"
#include "kernels/program.h"
#include "tp_worker/models/adapter_sites.h"
#include "tp_worker/models/notes.h"
#include "tp_worker/weights/manifest.h"

enum {
    LAYER_TAPS_MAX = 3,
};

/* The layers before which the residual stream is kept for a draft. The count of layers means after the last. */
typedef struct {
    int32_t count;
    int32_t layers[LAYER_TAPS_MAX];
} LayerTaps;

typedef struct ModelEnds ModelEnds;

typedef struct {
    int32_t rank;
    int32_t rank_count;
    DType activation_dtype;
    BatchLimits limits;  /* of one shard */
    int32_t shard_count; /* 0 or 1 without DP attention */
    bool splits_steps;
    AdapterLimits adapters;

    const GuessTable *guess_table; /* borrowed; NULL unless the model verifies guesses */
    LayerTaps taps;
    bool is_draft;
} ModelPlacement;

typedef struct {
    Program *program;
    Manifest manifest;
    ModelInputs inputs;
    AdapterSites adapters;
    ARRAY(Tensor *) kv_pools;     /* a row is a page; they have no rows until the pool is sized */
    ARRAY(Tensor *) window_pools; /* likewise, for sliding layers with pages of their own */
    const Tensor *hidden_states;  /* the final norm's output, for each row of a pass of the head */
    ExpertShape expert_shape;     /* but for the device */
    ExpertTuning *expert_tuning;  /* of every layer's experts; NULL for a dense model */

    /* What a draft may read. */
    const ModelEnds *ends;
    const Tensor *tapped; /* the taps, side by side */

    /* Under two-batch overlap: the forward pass of a split step, and where the head finds its second half. */
    OpList split_ops;
    int32_t second_half_row;
} Model;

/* The refusal lists the rank counts that would work. */
bool model_check_split(const ModelConfig *config, int32_t rank_count, int32_t shard_count, Error *error);

/* The split must have been checked. */
void model_record(Model *model, const ModelConfig *config, const ModelPlacement *placement);
void model_release(Model *model);

/* Loads the tuned tiles for the experts, where there are any. With `is_announced` it says so if there are none. */
bool model_tune_experts(Model *model, const DeviceInfo *device, bool is_announced, Error *error);

/* What one page takes in all the layers together. */
size_t model_page_bytes(const Model *model);
size_t model_window_page_bytes(const Model *model);
