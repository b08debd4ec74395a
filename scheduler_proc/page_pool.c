#include "scheduler_proc/page_pool.h"

#include "common/arithmetic.h"
#include "common/error.h"
#include "common/window_pages.h"
#include "scheduler_proc/window_pool.h"

typedef enum {
    PAGE_PRIVATE, /* or free */
    PAGE_PROMISED,
    PAGE_CACHED,
} PageState;

typedef struct {
    PageState state;
    int32_t holder_count;
    PageId older; /* idle pages form a ring through NO_PAGE, whose `newer` is the next to be evicted */
    PageId newer;
} Page;

struct PagePool {
    int32_t page_count;
    int32_t page_tokens;
    int32_t held_count;
    int32_t idle_count;
    PageId first_unused; /* it and the pages above it are free too, and their records cost no memory yet */
    ARRAY(PageId) free_pages;
    Page *pages;
    PrefixIndex *index;  /* NULL when caching is off */
    WindowPool *windows; /* NULL without a second pool */
    int32_t window_tokens;
};

PagePool *page_pool_create(int32_t page_count, int32_t page_tokens, bool caches)
{
    PagePool *pool = NEW(PagePool);
    *pool = (PagePool){
        .page_count = page_count,
        .page_tokens = page_tokens,
        .first_unused = NO_PAGE + 1,
        .pages = NEW_ARRAY(Page, page_count),
        .index = caches ? prefix_index_create(page_count, page_tokens) : NULL,
    };
    return pool;
}

void page_pool_add_windows(PagePool *pool, int32_t window_page_count, int32_t window_tokens)
{
    pool->windows = window_pool_create(window_page_count, pool->page_count);
    pool->window_tokens = window_tokens;
}

void page_pool_destroy(PagePool *pool)
{
    if (pool->windows)
        window_pool_destroy(pool->windows);
    if (pool->index)
        prefix_index_destroy(pool->index);
    free(pool->free_pages.items);
    free(pool->pages);
    free(pool);
}

int32_t page_pool_held_count(const PagePool *pool)
{
    return pool->held_count;
}

int32_t page_pool_idle_count(const PagePool *pool)
{
    return pool->idle_count;
}

int32_t page_pool_available_count(const PagePool *pool)
{
    return pool->page_count - pool->first_unused + (int32_t)pool->free_pages.count + pool->idle_count;
}

static void enter_idle_ring(PagePool *pool, PageId id)
{
    PageId newest = pool->pages[NO_PAGE].older;
    pool->pages[id].older = newest;
    pool->pages[id].newer = NO_PAGE;
    pool->pages[newest].newer = id;
    pool->pages[NO_PAGE].older = id;
    pool->idle_count++;
}

static void leave_idle_ring(PagePool *pool, PageId id)
{
    const Page *page = &pool->pages[id];
    pool->pages[page->older].newer = page->newer;
    pool->pages[page->newer].older = page->older;
    pool->idle_count--;
}

static void make_free(PagePool *pool, PageId id)
{
    if (pool->pages[id].state != PAGE_PRIVATE)
        prefix_index_remove(pool->index, id);
    if (pool->windows)
        window_pool_forget(pool->windows, id);
    pool->pages[id].state = PAGE_PRIVATE;
    array_push(&pool->free_pages, id);
}

static void evict_oldest(PagePool *pool)
{
    PageId oldest = pool->pages[NO_PAGE].newer;
    CHECK(oldest != NO_PAGE);
    leave_idle_ring(pool, oldest);
    make_free(pool, oldest);
}

static void hold(PagePool *pool, PageId id)
{
    if (pool->pages[id].holder_count++ > 0)
        return;
    pool->held_count++;
    if (pool->pages[id].state == PAGE_CACHED)
        leave_idle_ring(pool, id);
}

static void let_go(PagePool *pool, PageId id)
{
    CHECK(pool->pages[id].holder_count > 0);
    if (--pool->pages[id].holder_count > 0)
        return;
    pool->held_count--;
    if (pool->pages[id].state == PAGE_CACHED)
        enter_idle_ring(pool, id);
    else
        make_free(pool, id);
}

static PageId take_page(PagePool *pool)
{
    if (!pool->free_pages.count && pool->first_unused < pool->page_count)
        return pool->first_unused++;
    if (!pool->free_pages.count)
        evict_oldest(pool);
    return pool->free_pages.items[--pool->free_pages.count];
}

static int32_t cacheable_pages(const PagePool *pool, Prefix prefix)
{
    return pool->index ? prefix.token_count / pool->page_tokens : 0;
}

static PrefixKey key_of(const PagePool *pool, Prefix prefix, int32_t ordinal, PageId parent)
{
    return (PrefixKey){parent, prefix.salt, prefix.tokens + (size_t)ordinal * pool->page_tokens};
}

static PrefixKey next_key(const PagePool *pool, const PageTable *table, Prefix prefix)
{
    int32_t ordinal = table->cached_count;
    return key_of(pool, prefix, ordinal, ordinal ? table->pages.items[ordinal - 1] : NO_PAGE);
}

static void cache_next_page(PagePool *pool, PageTable *table, PrefixKey key, PageState state)
{
    PageId id = table->pages.items[table->cached_count++];
    prefix_index_add(pool->index, key, id);
    pool->pages[id].state = state;
}

/* The longest start of a match whose last window still has all its companions. */
static PrefixMatch cut_to_whole_window(const PagePool *pool, PrefixMatch match)
{
    int32_t idle_passed = 0;
    PageId id = match.last_page;
    for (int32_t ordinal = match.page_count - 1;; ordinal--) {
        match.window_first =
            window_first_page(pool->window_tokens, pool->page_tokens, match.page_count * pool->page_tokens);
        if (ordinal < match.window_first)
            return match;
        PageId parent = prefix_index_parent(pool->index, id);
        idle_passed += pool->pages[id].holder_count == 0;
        match.idle_window_count += !window_pool_is_held(pool->windows, id);
        if (window_pool_find(pool->windows, id) == NO_PAGE) {
            match = (PrefixMatch){parent, ordinal, match.idle_count - idle_passed,
                                  .more_is_promised = match.more_is_promised};
            idle_passed = 0;
        }
        id = parent;
    }
}

PrefixMatch page_pool_match(const PagePool *pool, Prefix prefix)
{
    PrefixMatch match = {.last_page = NO_PAGE};
    for (int32_t limit = cacheable_pages(pool, prefix); match.page_count < limit; match.page_count++) {
        PageId id = prefix_index_find(pool->index, key_of(pool, prefix, match.page_count, match.last_page));
        if (id == NO_PAGE || pool->pages[id].state == PAGE_PROMISED) {
            match.more_is_promised = id != NO_PAGE;
            break;
        }
        match.last_page = id;
        match.idle_count += pool->pages[id].holder_count == 0;
    }
    return pool->windows ? cut_to_whole_window(pool, match) : match;
}

void page_pool_share(PagePool *pool, PageTable *table, PrefixMatch match)
{
    CHECK(table->pages.count == 0);
    array_reserve(&table->pages, (size_t)match.page_count);
    table->pages.count = (size_t)match.page_count;
    table->cached_count = match.page_count;
    PageId id = match.last_page;
    for (int32_t ordinal = match.page_count - 1; ordinal >= 0; ordinal--) {
        table->pages.items[ordinal] = id;
        hold(pool, id);
        id = prefix_index_parent(pool->index, id);
    }
    table->window_first = table->window_end = match.window_first;
    while (pool->windows && table->window_end < match.page_count)
        window_pool_hold(pool->windows, table->pages.items[table->window_end++]);
}

bool page_pool_extend(PagePool *pool, PageTable *table, int32_t count)
{
    if (count > page_pool_available_count(pool))
        return false;
    for (int32_t i = 0; i < count; i++) {
        PageId id = take_page(pool);
        hold(pool, id);
        array_push(&table->pages, id);
    }
    return true;
}

int32_t page_pool_available_window_count(const PagePool *pool)
{
    return pool->windows ? window_pool_available_count(pool->windows) : INT32_MAX;
}

int32_t page_pool_open_window(PagePool *pool, PageTable *table, int32_t end)
{
    if (!pool->windows)
        return end;
    while (table->window_end * pool->page_tokens < end && window_pool_available_count(pool->windows) > 0)
        window_pool_attach(pool->windows, table->pages.items[table->window_end++]);
    return MIN(end, table->window_end * pool->page_tokens);
}

static void close_window_before(PagePool *pool, PageTable *table, int32_t ordinal)
{
    while (table->window_first < ordinal)
        window_pool_let_go(pool->windows, table->pages.items[table->window_first++]);
}

void page_pool_slide_window(PagePool *pool, PageTable *table, int32_t position)
{
    if (pool->windows)
        close_window_before(pool, table, window_first_page(pool->window_tokens, pool->page_tokens, position));
}

PageId page_pool_companion(const PagePool *pool, PageId page)
{
    return window_pool_find(pool->windows, page);
}

void page_pool_promise(PagePool *pool, PageTable *table, Prefix prefix)
{
    while (table->cached_count < cacheable_pages(pool, prefix)) {
        PrefixKey key = next_key(pool, table, prefix);
        if (prefix_index_find(pool->index, key) != NO_PAGE)
            return;
        cache_next_page(pool, table, key, PAGE_PROMISED);
    }
}

void page_pool_fulfil(PagePool *pool, const PageTable *table, int32_t start, int32_t end)
{
    int32_t limit = MIN(end / pool->page_tokens, table->cached_count);
    for (int32_t ordinal = start / pool->page_tokens; ordinal < limit; ordinal++)
        pool->pages[table->pages.items[ordinal]].state = PAGE_CACHED;
}

/* Where the cache has a twin of one of the table's pages, the twin stands in for it, so that later pages attach. */
static void cache_written_pages(PagePool *pool, PageTable *table, Prefix written)
{
    while (table->cached_count < cacheable_pages(pool, written)) {
        PrefixKey key = next_key(pool, table, written);
        PageId twin = prefix_index_find(pool->index, key);
        if (twin == NO_PAGE) {
            cache_next_page(pool, table, key, PAGE_CACHED);
            continue;
        }
        if (pool->pages[twin].state == PAGE_PROMISED)
            return;
        if (pool->windows)
            window_pool_hand_over(pool->windows, table->pages.items[table->cached_count], twin);
        hold(pool, twin);
        let_go(pool, table->pages.items[table->cached_count]);
        table->pages.items[table->cached_count++] = twin;
    }
}

void page_pool_release(PagePool *pool, PageTable *table, Prefix written)
{
    close_window_before(pool, table, table->window_end);
    cache_written_pages(pool, table, written);
    while (table->pages.count)
        let_go(pool, table->pages.items[--table->pages.count]);
    table->cached_count = 0;
}

void page_pool_flush(PagePool *pool)
{
    while (pool->idle_count)
        evict_oldest(pool);
}
