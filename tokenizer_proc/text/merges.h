/* The merge rules of a BPE model, and their application to one word in O(n log n). */
#pragma once

#include "common/vocabulary.h"
#include "tokenizer_proc/text/tokenizer.h"

typedef struct Merges Merges;

typedef struct {
    int32_t id;
    int32_t previous;
    int32_t next;
    uint32_t rank; /* of the rule that joins it to the next */
} MergeSymbol;

/* One thread's working memory, empty when zeroed. */
typedef struct {
    ARRAY(MergeSymbol) symbols;
    ARRAY(uint64_t) queue;
} MergeScratch;

/* `rules` lists "left right" strings or [left, right] pairs, the first to be applied first. */
Merges *merges_create(const Json *rules, const Vocabulary *vocabulary, Error *error);
void merges_destroy(Merges *merges);

/* Calls `visit` with the two tokens that each rule joins. */
void merges_visit(const Merges *merges, void (*visit)(void *target, int32_t left, int32_t right), void *target);

/* Merges `ids` in place and returns how many are left. */
size_t merges_apply(const Merges *merges, MergeScratch *scratch, int32_t *ids, size_t count);
void merge_scratch_release(MergeScratch *scratch);
