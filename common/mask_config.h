/* The rule that --attention-mask puts in place of causal attention. */
#pragma once

#include "common/error.h"
#include "common/mask_rules.h"
#include "common/options.h"

/* Causal when zeroed. */
typedef struct {
    MaskRule rule;
    int32_t marker_token;
} MaskConfig;

/* Refuses what the rule cannot be combined with. */
bool mask_config_read(MaskConfig *mask, const Options *options, int32_t vocabulary_size, bool has_indexer,
                      Error *error);
