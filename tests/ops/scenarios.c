#include "tests/ops/scenarios.h"

#include <math.h>
#include <string.h>

const Scenario scenarios[] = {
    {"no real rows", true, 4, {{0}}},
    {"a first token", false, 0, {{0, 1, 1, 0, 0}}},
    {"one long decode", false, 0, {{4099, 1, 1, 0, 0}}},
    {"decode at page edges", true, 3, {{14, 1, 3, 1, 0}, {62, 1, 4, 1, 0}, {126, 1, 3, 1, 0}, {255, 1, 2, 1, 0}}},
    {"skewed decode", false, 1, {{2, 1, 5, 9, 0}, {3500, 1, 1, 0, 0}, {1, 1, 1, 0, 0}, {511, 1, 2, 513, 0}}},
    {"wide decode", false, 10, {{0, 1, 70, 1, 0}, {5, 1, 100, 0, 0}, {0, 1, 60, 1, 0}, {1, 1, 50, 0, 0}}},
    {"short prompts", true, 0, {{0, 2, 1, 0, 0}, {0, 17, 1, 0, 0}, {0, 64, 1, 0, 0}, {0, 65, 1, 0, 0}}},
    {"a long prompt", false, 7, {{0, 700, 1, 0, 0}}},
    {"a few rows after a long prefix", false, 0, {{3001, 20, 1, 0, 0}}},
    {"chunks after prefixes",
     false,
     0,
     {{64, 128, 1, 0, 0}, {37, 129, 1, 0, 0}, {1500, 33, 1, 0, 0}, {63, 2, 3, 1, 0}}},
    {"mixed", true, 5, {{0, 1, 4, 97, 0}, {700, 1, 1, 0, 0}, {200, 70, 1, 0, 0}, {0, 31, 2, 1, 0}}},
    {"prefix groups", true, 2, {{9, 1, 1, 0, 0}, {192, 1, 5, 21, 192}, {70, 1, 2, 1, 0}, {530, 1, 2, 100, 512}}},
    {"many chunks", false, 0, {{0, 11, 50, 9, 0}}},
    {"a long chunk after a long prefix", false, 0, {{4000, 300, 1, 0, 0}}},
    {"several chunks after long prefixes", false, 0, {{2048, 3, 2, 127, 0}, {4200, 9, 1, 0, 0}}},
    {"long chunks side by side", true, 0, {{9, 1, 2, 300, 0}, {1300, 300, 1, 0, 0}, {1450, 140, 1, 0, 0}}},
    {"a very wide prefix group", false, 6, {{640, 1, 200, 0, 640}, {1300, 1, 9, 50, 1280}}},
    {"a wide prefix group, and a chunk", false, 0, {{1024, 1, 37, 1, 1024}, {300, 40, 1, 0, 0}}},
};
const size_t scenario_count = COUNT_OF(scenarios);

void pool_declare(Pool *pool, Rig *rig, int32_t wanted_page_tokens, int32_t planes, int32_t width, bool far_pages)
{
    int32_t page_tokens = rig_page_tokens(rig, wanted_page_tokens);
    Array *kv = rig_array(rig, rig->dtype, MAX(POOL_TOKENS / page_tokens, SLOTS), planes * page_tokens * width);
    kv->first_row = far_pages ? (int32_t)((1ull << 32) / tensor_row_bytes(&kv->tensor)) : 1;
    kv->tensor.rows += kv->first_row;
    *pool = (Pool){rig, kv, page_tokens, planes, width, .pages = NEW_ARRAY(int32_t, (size_t)SLOTS * LENGTH_MAX)};
}

void pool_prepare(Pool *pool, OpList ops)
{
    Array *kv = pool->kv;
    BatchLimits limits = {.rows = ROWS_MAX,
                          SLOTS,
                          1,
                          pool->page_tokens,
                          LENGTH_MAX / pool->page_tokens,
                          .window_tokens = pool->window_tokens};
    rig_prepare(pool->rig, ops, (OpList){0}, limits, kv->tensor.rows);
    array_randomize(pool->rig, kv, 0, 1);
    pool->source = kv->given;
    kv->given = NEW_ARRAY(float, (size_t)(kv->tensor.rows - kv->first_row) * kv->tensor.columns);
}

void pool_release(Pool *pool)
{
    free(pool->pages);
    free(pool->source);
}

size_t pool_offset(const Pool *pool, int32_t slot, int32_t position, size_t plane)
{
    size_t page = pool->pages[slot * LENGTH_MAX + position / pool->page_tokens];
    return page * pool->kv->tensor.columns + (plane * pool->page_tokens + position % pool->page_tokens) * pool->width;
}

int32_t pool_kv_index(const Pool *pool, int32_t slot, int32_t position)
{
    int32_t page = pool->kv->first_row + pool->pages[slot * LENGTH_MAX + position / pool->page_tokens];
    return page * pool->page_tokens + position % pool->page_tokens;
}

/* What a copy takes over from the one before it: whole pages only. */
static int32_t shared_tokens(const Pool *pool, const Run *run, int32_t copy)
{
    return copy ? run->shared - run->shared % pool->page_tokens : 0;
}

/* One more than the scenario needs, and odd, so that taking every second page visits all of them out of order. */
static int32_t count_pages_in_play(const Pool *pool, const Scenario *scenario)
{
    int32_t pages = 1;
    for (const Run *run = scenario->runs; run->copies; run++)
        for (int32_t copy = 0; copy < run->copies; copy++)
            pages += DIVIDE_UP(run->cached + copy * run->growth + run->rows - shared_tokens(pool, run, copy),
                               pool->page_tokens);
    CHECK((pages | 1) <= pool->kv->tensor.rows - pool->kv->first_row);
    return pages | 1;
}

static void add_sequence(Pool *pool, Step *step, int32_t cached, int32_t rows, int32_t shared)
{
    int32_t slot = SLOTS - 1 - (int32_t)step->sequences.count, *pages = &pool->pages[(size_t)slot * LENGTH_MAX];
    for (int32_t i = 0; i * pool->page_tokens < cached + rows; i++) {
        bool is_shared = i * pool->page_tokens < shared; /* with the sequence before, which has the next slot */
        pages[i] = is_shared ? pages[LENGTH_MAX + i] : 2 * ++pool->pages_taken % pool->pages_in_play;
        /* A page that must not be used is given as the first in play, which is all NaN. */
        int32_t page = pool->kv->first_row + pages[i], no_page = pool->kv->first_row;
        bool is_freed = (i + 1) * pool->page_tokens <= cached + 1 - pool->window_tokens;
        array_push(&step->writes, (PageWrite){slot, i, pool->window_tokens ? no_page : page});
        if (pool->window_tokens)
            array_push(&step->writes, (PageWrite){SLOTS + slot, i, is_freed ? no_page : page});
    }
    for (int32_t position = shared; position < cached; position++) {
        for (int32_t plane = 0; plane < pool->planes; plane++) {
            size_t offset = pool_offset(pool, slot, position, plane);
            memcpy(pool->kv->given + offset, pool->source + offset, pool->width * sizeof(float));
        }
    }
    for (int32_t i = 0; i < rows; i++, pool->rows++) {
        pool->row_slot[pool->rows] = slot;
        pool->row_position[pool->rows] = cached + i;
    }
    step_add(step, slot, cached, NULL, rows);
}

Shape pool_send_step(const Pool *pool, Step *step)
{
    int32_t pages = 0;
    int64_t pairs = 0;
    for (size_t i = 0; i < step->sequences.count; i++) {
        const SequenceInput *sequence = &step->sequences.items[i];
        int32_t length = sequence->row_count > 1 ? sequence->first_position + sequence->row_count : 0;
        pages += DIVIDE_UP(length, pool->page_tokens);
        pairs += (int64_t)length * sequence->row_count;
    }
    Shape shape = step_send(pool->rig, step);
    shape.long_pages = pages;
    shape.long_pairs = pairs;
    return shape;
}

Shape pool_send_scenario(Pool *pool, const Scenario *scenario)
{
    pool->rows = pool->pages_taken = 0;
    pool->pages_in_play = count_pages_in_play(pool, scenario);
    memset(pool->kv->given, 0xff, sizeof(float) * pool->pages_in_play * pool->kv->tensor.columns); /* NaN */
    Step step = {0};
    for (const Run *run = scenario->runs; run->copies; run++) {
        PrefixGroup group = {(int32_t)step.sequences.count, run->copies, run->shared / pool->page_tokens};
        if (group.page_count > 0)
            array_push(&step.groups, group);
        for (int32_t copy = 0; copy < run->copies; copy++)
            add_sequence(pool, &step, run->cached + copy * run->growth, run->rows, shared_tokens(pool, run, copy));
    }
    Shape shape = pool_send_step(pool, &step);
    shape.rows += scenario->padding_rows;
    shape.has_short |= pool->rows == 0;
    array_send(pool->rig, pool->kv, pool->pages_in_play, pool->pages_in_play);
    return shape;
}

/* Page 0 of those in play belongs to no sequence. */
void pool_check_old_kv(const Pool *pool)
{
    const Array *kv = pool->kv;
    size_t columns = kv->tensor.columns;
#pragma omp parallel for
    for (size_t i = 0; i < pool->pages_in_play * columns; i++)
        if (isnan(kv->given[i]) ? i < columns && !isnan(kv->found[i]) : kv->found[i] != kv->given[i])
            rig_fail(pool->rig, "page %zu changed at %zu, from %g to %g", i / columns, i % columns, kv->given[i],
                     kv->found[i]);
}
