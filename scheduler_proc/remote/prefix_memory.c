#include "scheduler_proc/remote/prefix_memory.h"

#include <xxhash.h>

enum {
    BLOCK_TOKENS = 64,
};

typedef struct {
    Prefix prefix;
    int32_t end;
    uint64_t hash; /* of everything before `end` */
} Walk;

static Walk walk_from_start(Prefix prefix)
{
    return (Walk){prefix, .hash = XXH3_64bits(prefix.salt.bytes, prefix.salt.length)};
}

static bool walk_on(Walk *walk)
{
    if (walk->prefix.token_count - walk->end < BLOCK_TOKENS)
        return false;
    walk->hash = XXH3_64bits_withSeed(walk->prefix.tokens + walk->end, BLOCK_TOKENS * sizeof(int32_t), walk->hash);
    walk->end += BLOCK_TOKENS;
    return true;
}

void prefix_memory_add(PrefixMemory *memory, Prefix prefix)
{
    for (Walk walk = walk_from_start(prefix); walk_on(&walk);)
        memory->marks[walk.hash % PREFIX_MEMORY_BLOCKS] = (uint32_t)(walk.hash >> 32);
}

/* A hash covers all before it, so the last one found counts, even if earlier ones have been overwritten. */
int32_t prefix_memory_match(const PrefixMemory *memory, Prefix prefix)
{
    int32_t known = 0;
    for (Walk walk = walk_from_start(prefix); walk_on(&walk);)
        if (memory->marks[walk.hash % PREFIX_MEMORY_BLOCKS] == (uint32_t)(walk.hash >> 32))
            known = walk.end;
    return known;
}
