/* The steps that attention is tested on, and a KV pool that they are laid out in. The pool holds NaN wherever no
 * sequence has a cached token. */
#pragma once

#include "tests/ops/step.h"

enum {
    ROWS_MAX = 712,
    SLOTS = 288,
    LENGTH_MAX = 4352,
    POOL_TOKENS = 19200,
};

/* `copies` sequences that each add `rows` to a cached prefix, the first `shared` tokens of which they have in common.
 * Each copy's prefix is `growth` longer than the last one's. */
typedef struct {
    int32_t cached, rows, copies, growth, shared;
} Run;

typedef struct {
    const char *name;
    bool quick;
    int32_t padding_rows;
    Run runs[12];
} Scenario;

extern const Scenario scenarios[];
extern const size_t scenario_count;

typedef struct {
    Rig *rig;
    Array *kv;
    int32_t page_tokens;
    int32_t planes; /* a page is [planes][page_tokens][width] */
    int32_t width;
    int32_t window_tokens; /* if the pool is of window pages */
    float *source;         /* random values for a whole pool */

    /* Of the scenario. Pages are counted from kv->first_row. */
    int32_t *pages; /* [SLOTS][LENGTH_MAX] */
    int32_t pages_taken, pages_in_play;
    int32_t rows, row_slot[ROWS_MAX], row_position[ROWS_MAX];
} Pool;

/* Far pages lie past 2^32 bytes, and so past 2^31 elements. */
void pool_declare(Pool *pool, Rig *rig, int32_t wanted_page_tokens, int32_t planes, int32_t width, bool far_pages);
/* Prepares the rig too. */
void pool_prepare(Pool *pool, OpList ops);
void pool_release(Pool *pool);

/* Where a token lies in the host copies of the pool. */
size_t pool_offset(const Pool *pool, int32_t slot, int32_t position, size_t plane);
int32_t pool_kv_index(const Pool *pool, int32_t slot, int32_t position);

/* Like step_send, with the sums over the long sequences. */
Shape pool_send_step(const Pool *pool, Step *step);
/* Sends the step and the cached tokens. */
Shape pool_send_scenario(Pool *pool, const Scenario *scenario);
/* Of the pool as it was last fetched. */
void pool_check_old_kv(const Pool *pool);

/* A graph serves every step that fits it, and is told no lengths. */
static inline Shape captured_shape(Shape shape)
{
    return (Shape){shape.rows, .has_short = true, .has_long = shape.has_long, .has_prefix_groups = true};
}
