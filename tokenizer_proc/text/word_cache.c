/* An entry is its ids, its bytes, and one cell that holds the number of each. */
#include "tokenizer_proc/text/word_cache.h"

#define XXH_INLINE_ALL
#include <xxhash.h>

#include "common/arithmetic.h"

enum {
    WORD_BYTES_MAX = 512,
    COUNT_SHIFT = 16,
    LENGTH_MASK = (1 << COUNT_SHIFT) - 1,
};

static size_t slot_of(Text word)
{
    return XXH3_64bits(word.bytes, word.length) % WORD_CACHE_SLOTS;
}

static size_t cells_of(Text word)
{
    return DIVIDE_UP(word.length, sizeof(int32_t));
}

bool word_cache_find(const WordCache *cache, Text word, TokenIds *ids)
{
    uint32_t last = cache->slots[slot_of(word)];
    const int32_t *sizes = &cache->cells[last];
    if (!last || (size_t)(*sizes & LENGTH_MASK) != word.length)
        return false;
    const int32_t *bytes = sizes - cells_of(word);
    if (memcmp(bytes, word.bytes, word.length) != 0)
        return false;
    for (const int32_t *id = bytes - (*sizes >> COUNT_SHIFT); id < bytes; id++)
        array_push(ids, *id);
    return true;
}

void word_cache_store(WordCache *cache, Text word, const int32_t *ids, size_t count)
{
    if (word.length > WORD_BYTES_MAX)
        return;
    size_t cells = count + cells_of(word) + 1;
    if (cache->used_cells + cells > WORD_CACHE_CELLS) {
        memset(cache->slots, 0, sizeof cache->slots);
        cache->used_cells = 0;
    }
    int32_t *entry = &cache->cells[cache->used_cells];
    memcpy(entry, ids, count * sizeof *ids);
    memcpy(entry + count, word.bytes, word.length);
    entry[cells - 1] = (int32_t)(count << COUNT_SHIFT | word.length);
    cache->used_cells += (uint32_t)cells;
    cache->slots[slot_of(word)] = cache->used_cells - 1;
}
