#include "tests/sim/fake_windows.h"

#include <string.h>

#include "common/arithmetic.h"
#include "common/memory.h"
#include "tests/unit/expect.h"

struct FakeWindows {
    Pb__Capacity capacity;
    size_t slot_pages;
    int32_t *page_table;
    uint64_t *kv;
    uint64_t *steps_through; /* by page: 1 + the number of the last step that read it */
    uint64_t step_number;
    uint64_t reported_steps;
};

FakeWindows *fake_windows_create(const Pb__Capacity *capacity)
{
    if (!capacity->window_tokens)
        return NULL;
    FakeWindows *windows = NEW(FakeWindows);
    windows->capacity = *capacity;
    windows->slot_pages = (size_t)capacity->page_count;
    windows->page_table = NEW_ARRAY(int32_t, capacity->slot_count * windows->slot_pages);
    windows->kv = NEW_ARRAY(uint64_t, (size_t)capacity->window_page_count * capacity->page_tokens);
    windows->steps_through = NEW_ARRAY(uint64_t, capacity->window_page_count);
    return windows;
}

void fake_windows_destroy(FakeWindows *windows)
{
    if (!windows)
        return;
    free(windows->page_table);
    free(windows->kv);
    free(windows->steps_through);
    free(windows);
}

static int32_t *pages_of(const FakeWindows *windows, int32_t slot)
{
    return windows->page_table + slot * windows->slot_pages;
}

void fake_windows_begin_step(FakeWindows *windows, const Pb__Step *step, uint64_t reported_steps)
{
    if (!windows) {
        assert_int_equal(step->n_window_page_writes, 0);
        return;
    }
    windows->step_number = step->number;
    windows->reported_steps = reported_steps;
    for (size_t i = 0; i < step->n_admissions; i++)
        memset(pages_of(windows, step->admissions[i]->slot), 0, windows->slot_pages * sizeof(int32_t));
    for (size_t i = 0; i < step->n_window_page_writes; i += 3) {
        const int32_t *triple = step->window_page_writes + i;
        assert_in_range(triple[2], 1, windows->capacity.window_page_count - 1);
        pages_of(windows, triple[0])[triple[1]] = triple[2];
    }
}

void fake_windows_run_row(FakeWindows *windows, int32_t slot, int32_t position, const uint64_t *main_kv,
                          const int32_t *main_pages)
{
    if (!windows)
        return;
    size_t page_tokens = (size_t)windows->capacity.page_tokens;
    for (int32_t token = position; token >= MAX(position + 1 - windows->capacity.window_tokens, 0); token--) {
        int32_t page = pages_of(windows, slot)[token / page_tokens];
        EXPECT(page > 0, "token %d of a window has no page", token);
        uint64_t *entry = &windows->kv[page * page_tokens + token % page_tokens];
        uint64_t original = main_kv[main_pages[token / page_tokens] * page_tokens + token % page_tokens];
        if (token == position) {
            EXPECT(token % page_tokens != 0 || windows->steps_through[page] <= windows->reported_steps,
                   "window page %d was reused while a step named it", page);
            *entry = original;
        }
        EXPECT(*entry == original, "token %d of a window has another's KV", token);
        windows->steps_through[page] = windows->step_number + 1;
    }
}
