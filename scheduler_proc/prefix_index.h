/* Finds a full KV page by what produced it. The pages form a radix tree: a page's key is its parent and its own
 * tokens, and the first page of a sequence has the request's salt for a parent. Keys are compared whole, so a hash
 * collision cannot give one request another's KV. */
#pragma once

#include <stdint.h>

#include "common/text.h"

typedef int32_t PageId;

enum {
    NO_PAGE = 0, /* page 0 is never handed out: padding rows write to it */
};

typedef struct {
    PageId parent;
    Text salt;             /* counts only when the parent is NO_PAGE */
    const int32_t *tokens; /* one page of them */
} PrefixKey;

typedef struct PrefixIndex PrefixIndex;

PrefixIndex *prefix_index_create(int32_t page_count, int32_t page_tokens);
void prefix_index_destroy(PrefixIndex *index);

PageId prefix_index_find(const PrefixIndex *index, PrefixKey key);
/* Neither the key nor the page may be there already. */
void prefix_index_add(PrefixIndex *index, PrefixKey key, PageId page);
/* The page must have no children, for they would pass to its next use. */
void prefix_index_remove(PrefixIndex *index, PageId page);
PageId prefix_index_parent(const PrefixIndex *index, PageId page);
