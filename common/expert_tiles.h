/* How a GPU cuts the experts' two matrix products into tiles. */
#pragma once

#include <stdint.h>

#include "common/error.h"

enum {
    EXPERT_STAGES_MIN = 2,
    EXPERT_STAGES_MAX = 12,
    TILED_CODES_TOKENS_MIN = 16, /* where a weight is quantized */
    TILED_CODES_TOKENS_MAX = 64,
    TUNED_ROW_COUNTS_MAX = 64,
};

/* A stage is one step of a tile in shared memory. More of them keep more copies in flight, and fewer blocks on an SM.
 * A count that does not fit is lowered. */
typedef struct {
    int32_t tokens; /* of one expert: 8, 16, 32, 64 or 128 */
    int32_t gate_up_stages;
    int32_t down_stages;
} ExpertTiles;

/* The kernel that needs no Hopper, and has nothing to tune. */
static const ExpertTiles PLAIN_EXPERT_TILES = {64, 0, 0};

typedef struct {
    int32_t rows;
    ExpertTiles tiles;
} TunedTiles;

typedef struct {
    TunedTiles items[TUNED_ROW_COUNTS_MAX];
    int32_t count;
} ExpertTuning;

/* The tuning is not empty. Between two equally near row counts, the larger wins. */
ExpertTiles expert_tuning_nearest(const ExpertTuning *tuning, int32_t rows);
/* For an untuned shape, by the mean number of tokens that an expert gets. */
ExpertTiles expert_tiles_default(double expert_tokens);
/* The nearest that a quantized weight can have. */
ExpertTiles expert_tiles_for_codes(ExpertTiles tiles);
bool expert_tiles_check(ExpertTiles tiles, Error *error);
