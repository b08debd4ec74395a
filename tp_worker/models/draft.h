/* A draft model, recorded. Its forward pass has no OP_BEGIN_STEP, since the device itself decides its rows. */
#pragma once

#include "tp_worker/models/model.h"

typedef enum {
    DRAFT_WHOLE_MODEL,
    DRAFT_EAGLE,
    DRAFT_EAGLE3,
    DRAFT_MTP, /* DeepSeek's layer for multi-token prediction */
} DraftKind;

typedef ARRAY(int32_t) TokenList;

typedef struct {
    DraftKind kind;
    ModelConfig model;
    const char *folder; /* borrowed */
    bool is_dummy;

    /* How its checkpoint is laid out. A head's first layer is recorded as model.layers.N., with N = first_layer. */
    int32_t first_layer;
    const char *prefix;       /* of the names of a head's tensors, in place of "model." */
    const char *layer_prefix; /* in place of that of its only layer; or NULL */
    bool has_fusion_bias;
    bool has_own_embedding;
    bool has_own_head;

    LayerTaps taps;      /* of the target, for EAGLE3 */
    int32_t logit_count; /* the tokens that it can guess */
    TokenList token_map; /* the token of each logit; empty if that is its index */
} DraftConfig;

/* An activation, and rows of it that are kept from one pass to a later one. The caller gives those their memory. */
typedef struct {
    const Tensor *live;
    Tensor *saved;
} DraftState;

enum {
    DRAFT_PAUSED_STATES = 2,
};

typedef struct {
    Model model;

    /* A head reads the target's `features`. Some of their rows are `gathered`, and `intake` turns those into the
     * hidden states that are `carried` into the layers. All four are empty for a whole model. */
    const Tensor *features;
    const Tensor *gathered;
    OpList intake;
    const Tensor *carried;

    /* The `layers` end with the last attention, and so write all the KV. Only a row that is guessed from needs the
     * `rest`. A head pauses between the two, and keeps the attention's result and the residual. */
    OpList layers;
    OpList rest;
    DraftState paused[DRAFT_PAUSED_STATES];
    DraftState output;

    /* The program's head turns some of the states into logits. */
    const Tensor *head_input;
    const Tensor *logits;
} Draft;

/* The target must have been recorded with `placement`. Rows of its head that the draft takes join its manifest. Under
 * DP attention each rank holds the whole draft, so that shards can draft as often as each needs to. */
void draft_record(Draft *draft, const DraftConfig *config, Model *target, const ModelPlacement *placement);
