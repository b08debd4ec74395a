#include "scheduler_proc/rank_set.h"

#include <stdio.h>

enum {
    NAMED_RANKS_MAX = 16,
};

static bool contains(const RankSet *set, int32_t rank)
{
    return set->bits[rank / 64] >> (rank % 64) & 1;
}

bool rank_set_add(RankSet *set, int32_t rank)
{
    CHECK(rank >= 0 && rank < RANKS_MAX);
    if (contains(set, rank))
        return false;
    set->bits[rank / 64] |= UINT64_C(1) << (rank % 64);
    set->count++;
    return true;
}

RankNames rank_set_name_missing(const RankSet *set, int32_t rank_count)
{
    RankNames names;
    int32_t missing = rank_count - set->count;
    int32_t named = 0;
    int length = snprintf(names.text, sizeof names.text, missing == 1 ? "rank" : "ranks");
    for (int32_t rank = 0; rank < rank_count && named < NAMED_RANKS_MAX; rank++)
        if (!contains(set, rank))
            length += snprintf(names.text + length, sizeof names.text - length, "%s %d", named++ ? "," : "", rank);
    if (named < missing)
        snprintf(names.text + length, sizeof names.text - length, " and %d more", missing - named);
    return names;
}
