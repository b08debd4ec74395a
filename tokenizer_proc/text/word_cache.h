/* The tokens of recently seen words, for one thread at a time. Entries are packed one after another, so the common
 * words stay in the processor's cache. When the storage is full, everything is forgotten. */
#pragma once

#include "tokenizer_proc/text/tokenizer.h"

enum {
    WORD_CACHE_SLOTS = 1 << 16,
    WORD_CACHE_CELLS = 1 << 19,
};

/* Empty when zeroed. The members are private. */
typedef struct {
    uint32_t slots[WORD_CACHE_SLOTS]; /* by hash: the last cell of the newest entry, or 0 */
    uint32_t used_cells;
    int32_t cells[WORD_CACHE_CELLS];
} WordCache;

/* Appends the word's tokens if it has them. The word is not empty. */
bool word_cache_find(const WordCache *cache, Text word, TokenIds *ids);
/* Does nothing with a very long word. */
void word_cache_store(WordCache *cache, Text word, const int32_t *ids, size_t count);
