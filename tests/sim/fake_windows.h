/* A fake worker's sliding layers. Their KV is a copy of the main pool's, written through the window page tables, so
 * every entry that a row reads can be checked against its original. */
#pragma once

#include "proto/worker.pb-c.h"

typedef struct FakeWindows FakeWindows;

/* NULL for a capacity without window pages, which the other functions take too. */
FakeWindows *fake_windows_create(const Pb__Capacity *capacity);
void fake_windows_destroy(FakeWindows *windows);

/* Applies its admissions and page writes. */
void fake_windows_begin_step(FakeWindows *windows, const Pb__Step *step, uint64_t reported_steps);
/* Writes a row's entry, and reads its window. The row's own entry is in `main_kv` already. */
void fake_windows_run_row(FakeWindows *windows, int32_t slot, int32_t position, const uint64_t *main_kv,
                          const int32_t *main_pages);
