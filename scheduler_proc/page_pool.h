/* The KV pages of one shard, and the prefix cache over them.
 *
 * A page is free, held by page tables, or idle: kept by the cache alone, until the pool needs it, least recently
 * used first. A table that holds a cached page holds all its ancestors, so leaves always go before their parents.
 *
 * A prompt's pages enter the cache as promises, before any step writes them. A later request with the same prefix
 * then waits for them instead of computing them again.
 *
 * Sliding layers may have a second pool (window_pool.h). A table then holds companions for just a run of its pages,
 * and a prefix matches only as far as it ends in a whole window of them. */
#pragma once

#include "common/memory.h"
#include "scheduler_proc/prefix_index.h"

typedef struct PagePool PagePool;

/* The pages of one sequence, in order. Empty when zeroed. */
typedef struct {
    ARRAY(PageId) pages;
    int32_t cached_count; /* this many leading pages are in the cache, or promised to it */
    int32_t window_first; /* it holds the companions of these pages */
    int32_t window_end;
} PageTable;

/* All that decides the KV of a sequence's first `token_count` positions. */
typedef struct {
    Text salt;
    const int32_t *tokens;
    int32_t token_count;
} Prefix;

typedef struct {
    PageId last_page;
    int32_t page_count;
    int32_t idle_count;    /* of those pages; taking them leaves that many fewer available */
    bool more_is_promised; /* the next page matches too, but has yet to be written */
    int32_t window_first;  /* the companions of the pages from here on are needed too */
    int32_t idle_window_count;
} PrefixMatch;

PagePool *page_pool_create(int32_t page_count, int32_t page_tokens, bool caches);
/* Before any page is taken. */
void page_pool_add_windows(PagePool *pool, int32_t window_page_count, int32_t window_tokens);
void page_pool_destroy(PagePool *pool);

int32_t page_pool_held_count(const PagePool *pool);
int32_t page_pool_idle_count(const PagePool *pool);
int32_t page_pool_available_count(const PagePool *pool); /* free or idle */

/* Changes nothing. The match is good until the pool next changes. */
PrefixMatch page_pool_match(const PagePool *pool, Prefix prefix);
/* Starts an empty table with the matched pages. */
void page_pool_share(PagePool *pool, PageTable *table, PrefixMatch match);
/* Appends all `count` pages or none. */
bool page_pool_extend(PagePool *pool, PageTable *table, int32_t count);

/* Without a second pool, these find room for everything and hold nothing. */
int32_t page_pool_available_window_count(const PagePool *pool);
/* Takes companions for the table's positions before `end`, as far as there are any. Returns how far that is. */
int32_t page_pool_open_window(PagePool *pool, PageTable *table, int32_t end);
/* Lets go of the companions that rows from `position` on do not read. */
void page_pool_slide_window(PagePool *pool, PageTable *table, int32_t position);
PageId page_pool_companion(const PagePool *pool, PageId page);

/* Promises the full pages of `prefix`, up to the first that the cache has from elsewhere. */
void page_pool_promise(PagePool *pool, PageTable *table, Prefix prefix);
/* Lets others match the promised pages that end within (start, end]. Steps run in order, so this may be called as soon
 * as the step that writes those positions is closed. */
void page_pool_fulfil(PagePool *pool, const PageTable *table, int32_t start, int32_t end);

/* Empties the table. The full pages of `written` stay in the cache, and open promises are withdrawn. */
void page_pool_release(PagePool *pool, PageTable *table, Prefix written);
/* Frees every idle page. */
void page_pool_flush(PagePool *pool);
