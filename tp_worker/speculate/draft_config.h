/* What a draft model's folder says of it, checked against the model that it drafts for. */
#pragma once

#include "common/speculation.h"
#include "tp_worker/models/draft.h"

/* Everything is borrowed. */
typedef struct {
    const Options *options;
    const ModelConfig *target;
    const char *target_folder;
    const char *draft_folder; /* NULL for the layer that came with the target */
} DraftSource;

/* For an algorithm that has a model. Call draft_config_release whether or not it succeeds. */
bool draft_config_load(DraftConfig *config, const DraftSource *source, Error *error);
void draft_config_release(DraftConfig *config);
