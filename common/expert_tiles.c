#include "common/expert_tiles.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "common/arithmetic.h"

bool expert_tiles_check(ExpertTiles tiles, Error *error)
{
    if (memcmp(&tiles, &PLAIN_EXPERT_TILES, sizeof tiles) == 0)
        return true;
    if (tiles.tokens < 8 || tiles.tokens > 128 || __builtin_popcount(tiles.tokens) != 1)
        return error_set(error, ERROR_BAD_REQUEST, "tokens must be 8, 16, 32, 64 or 128, got %d.", tiles.tokens);
    if (tiles.gate_up_stages < EXPERT_STAGES_MIN || tiles.gate_up_stages > EXPERT_STAGES_MAX ||
        tiles.down_stages < EXPERT_STAGES_MIN || tiles.down_stages > EXPERT_STAGES_MAX)
        return error_set(error, ERROR_BAD_REQUEST,
                         "gate_up_stages and down_stages must be from %d to %d, got %d and %d.", EXPERT_STAGES_MIN,
                         EXPERT_STAGES_MAX, tiles.gate_up_stages, tiles.down_stages);
    return true;
}

ExpertTiles expert_tuning_nearest(const ExpertTuning *tuning, int32_t rows)
{
    const TunedTiles *best = &tuning->items[0];
    for (const TunedTiles *entry = best + 1; entry < tuning->items + tuning->count; entry++) {
        int32_t gain = abs(best->rows - rows) - abs(entry->rows - rows);
        if (gain > 0 || (gain == 0 && entry->rows > best->rows))
            best = entry;
    }
    return best->tiles;
}

/* A second tile reads an expert's weights again, so a tile has room for two deviations over the mean. */
ExpertTiles expert_tiles_default(double expert_tokens)
{
    int32_t tokens = 8;
    while (tokens < 128 && tokens < expert_tokens + 2 * sqrt(expert_tokens))
        tokens *= 2;
    int32_t stages = tokens <= 32 ? 5 : 4;
    return (ExpertTiles){tokens, stages, stages};
}

ExpertTiles expert_tiles_for_codes(ExpertTiles tiles)
{
    return (ExpertTiles){MIN(MAX(tiles.tokens, TILED_CODES_TOKENS_MIN), TILED_CODES_TOKENS_MAX),
                         MAX(tiles.gate_up_stages, EXPERT_STAGES_MIN), MAX(tiles.down_stages, EXPERT_STAGES_MIN)};
}
