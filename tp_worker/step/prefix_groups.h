/* Finds decoding sequences that share a long prefix of pages, so that attention can read it once for all of them. */
#pragma once

#include "tp_worker/step/step_plan.h"

enum {
    /* Below either, a second pass of attention costs more than it saves. */
    PREFIX_GROUP_SEQUENCES_MIN = 8,
    PREFIX_GROUP_TOKENS_MIN = 256,
};

/* Moves the members of each group together at the front of `sequences`, which are all short. Where there are more
 * groups than PREFIX_GROUPS_MAX, it keeps those that save the most reading. Returns how many it wrote. */
int32_t prefix_groups_find(PlannedSequence **sequences, int32_t count, int32_t page_tokens, PrefixGroup *groups,
                           Arena *scratch);
