/* The sizes of multi-head latent attention, as DeepSeek's config.json gives them. */
#pragma once

#include <stdint.h>

#include "common/error.h"
#include "common/json.h"

enum {
    INDEXER_HEADS_MAX = 128,
    INDEXER_WIDTH_MAX = 256,
};

typedef struct {
    int32_t width;       /* of the latent that keys and values are made from; 0 in a model without one */
    int32_t query_rank;  /* the width that queries pass through, or 0 if they are projected at once */
    int32_t key_width;   /* the part of a query or key head that is not rotated */
    int32_t value_width; /* of a head */
} LatentConfig;

/* `*rotated_width` is that of the key which all heads share. */
bool latent_config_read(LatentConfig *latent, int32_t *rotated_width, const Json *model, Error *error);

/* What chooses the tokens of sparse attention. All zero in a model that attends to every token. */
typedef struct {
    int32_t heads;
    int32_t width;
    int32_t chosen_tokens;
} IndexerConfig;

/* `indexer` holds the family's defaults. */
bool indexer_config_read(IndexerConfig *indexer, const LatentConfig *latent, int32_t rotated_width, const Json *model,
                         Error *error);
