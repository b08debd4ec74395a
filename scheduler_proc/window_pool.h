/* The pages of a model's sliding layers, which have a pool of their own.
 *
 * A window page is the companion of a main page: it has the same tokens' KV, and is named here by that page. It is held
 * only while some request's window covers it. After that it is idle, and serves prefix hits until its main page is
 * freed or this pool needs it, least recently used first. So any main page may be without its companion. */
#pragma once

#include "scheduler_proc/prefix_index.h"

typedef struct WindowPool WindowPool;

WindowPool *window_pool_create(int32_t page_count, int32_t main_page_count);
void window_pool_destroy(WindowPool *pool);

int32_t window_pool_available_count(const WindowPool *pool);       /* free or idle */
PageId window_pool_find(const WindowPool *pool, PageId main_page); /* or NO_PAGE */
bool window_pool_is_held(const WindowPool *pool, PageId main_page);

/* Gives a main page its companion, and holds that. One must be available. */
void window_pool_attach(WindowPool *pool, PageId main_page);
void window_pool_hold(WindowPool *pool, PageId main_page);
void window_pool_let_go(WindowPool *pool, PageId main_page);

/* These two take a main page whose companion, if it has one, is idle. */
void window_pool_forget(WindowPool *pool, PageId main_page);
/* Gives the companion to a page with the same KV, if that has none. */
void window_pool_hand_over(WindowPool *pool, PageId main_page, PageId twin);
