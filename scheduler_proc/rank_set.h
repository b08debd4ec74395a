/* The ranks that have answered something. Empty when zeroed. */
#pragma once

#include <stdint.h>

#include "common/error.h"
#include "common/limits.h"

typedef struct {
    uint64_t bits[RANKS_MAX / 64];
    int32_t count;
} RankSet;

typedef struct {
    int32_t first;
    int32_t count;
} RankRange;

typedef struct {
    char text[128];
} RankNames;

/* Returns false if the rank was there already. */
bool rank_set_add(RankSet *set, int32_t rank);
/* "rank 3", "ranks 1, 2", or the first few and a count of the rest. */
RankNames rank_set_name_missing(const RankSet *set, int32_t rank_count);
