/* A guess at what a prefill instance has cached: hashes of the prefixes that it was sent, newer ones overwriting older.
 * A wrong guess only picks a slower peer. Empty when zeroed. */
#pragma once

#include "scheduler_proc/page_pool.h"

enum {
    PREFIX_MEMORY_BLOCKS = 1 << 14,
};

typedef struct {
    uint32_t marks[PREFIX_MEMORY_BLOCKS];
} PrefixMemory;

void prefix_memory_add(PrefixMemory *memory, Prefix prefix);
/* How many leading tokens it knows. */
int32_t prefix_memory_match(const PrefixMemory *memory, Prefix prefix);
