/* A progress bar on standard error. It is drawn only on a terminal, so logs and pipes never see it. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

typedef enum {
    PROGRESS_ITEMS,
    PROGRESS_BYTES,
} ProgressUnit;

/* Owns no memory. The members are private. */
typedef struct {
    char label[32];
    ProgressUnit unit;
    int64_t total;
    int64_t done_at_start;
    int64_t start_ns;
    int64_t next_draw_ns;
    bool is_shown;
} Progress;

/* `done` is what an earlier run finished, which does not count toward the rate. */
void progress_start(Progress *progress, const char *label, ProgressUnit unit, int64_t done, int64_t total);
/* Cheap enough to call for every item. */
void progress_update(Progress *progress, int64_t done);
bool progress_is_shown(const Progress *progress);
/* Call one of these before writing anything else to the terminal. After the first, the next update draws again. */
void progress_erase(Progress *progress);
void progress_finish(Progress *progress);
