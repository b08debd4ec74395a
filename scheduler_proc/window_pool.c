#include "scheduler_proc/window_pool.h"

#include <sys/queue.h>

#include "common/error.h"
#include "common/memory.h"

typedef struct Companion {
    PageId page;
    int32_t holder_count;
    TAILQ_ENTRY(Companion) idle_entry;
} Companion;

struct WindowPool {
    int32_t page_count;
    int32_t held_count;
    PageId first_unused;
    ARRAY(PageId) free_pages;
    Companion *companions;        /* by main page */
    TAILQ_HEAD(, Companion) idle; /* the oldest first */
};

WindowPool *window_pool_create(int32_t page_count, int32_t main_page_count)
{
    WindowPool *pool = NEW(WindowPool);
    *pool = (WindowPool){
        .page_count = page_count, .first_unused = NO_PAGE + 1, .companions = NEW_ARRAY(Companion, main_page_count)};
    TAILQ_INIT(&pool->idle);
    return pool;
}

void window_pool_destroy(WindowPool *pool)
{
    free(pool->free_pages.items);
    free(pool->companions);
    free(pool);
}

int32_t window_pool_available_count(const WindowPool *pool)
{
    return pool->page_count - 1 - pool->held_count;
}

PageId window_pool_find(const WindowPool *pool, PageId main_page)
{
    return pool->companions[main_page].page;
}

bool window_pool_is_held(const WindowPool *pool, PageId main_page)
{
    return pool->companions[main_page].holder_count > 0;
}

static PageId detach(WindowPool *pool, Companion *companion)
{
    CHECK(companion && companion->holder_count == 0);
    PageId page = companion->page;
    TAILQ_REMOVE(&pool->idle, companion, idle_entry);
    companion->page = NO_PAGE;
    return page;
}

static PageId take_page(WindowPool *pool)
{
    if (pool->free_pages.count)
        return pool->free_pages.items[--pool->free_pages.count];
    return pool->first_unused < pool->page_count ? pool->first_unused++ : detach(pool, TAILQ_FIRST(&pool->idle));
}

void window_pool_attach(WindowPool *pool, PageId main_page)
{
    CHECK(pool->companions[main_page].page == NO_PAGE);
    pool->companions[main_page] = (Companion){.page = take_page(pool), .holder_count = 1};
    pool->held_count++;
}

void window_pool_hold(WindowPool *pool, PageId main_page)
{
    Companion *companion = &pool->companions[main_page];
    CHECK(companion->page != NO_PAGE);
    if (companion->holder_count++ > 0)
        return;
    TAILQ_REMOVE(&pool->idle, companion, idle_entry);
    pool->held_count++;
}

void window_pool_let_go(WindowPool *pool, PageId main_page)
{
    Companion *companion = &pool->companions[main_page];
    CHECK(companion->holder_count > 0);
    if (--companion->holder_count > 0)
        return;
    TAILQ_INSERT_TAIL(&pool->idle, companion, idle_entry);
    pool->held_count--;
}

void window_pool_forget(WindowPool *pool, PageId main_page)
{
    if (pool->companions[main_page].page == NO_PAGE)
        return;
    PageId page = detach(pool, &pool->companions[main_page]);
    array_push(&pool->free_pages, page);
}

void window_pool_hand_over(WindowPool *pool, PageId main_page, PageId twin)
{
    Companion *own = &pool->companions[main_page], *heir = &pool->companions[twin];
    if (own->page == NO_PAGE || heir->page != NO_PAGE)
        return;
    heir->page = detach(pool, own);
    TAILQ_INSERT_TAIL(&pool->idle, heir, idle_entry);
}
