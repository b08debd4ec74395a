#include "tp_worker/memory_plan.h"

#include "tests/unit/tp_worker/scratch.h"

#define GIB ((size_t)1 << 30)

static const ModelConfig CONFIG = {.context_tokens = 8192};
static const DeviceInfo GPU = {.kind = "cuda", .name = "a GPU", .page_tokens = 64};
static const DeviceInfo CPU = {.kind = "cpu", .name = "a CPU"};
static const Topology ALONE = {.rank_count = 1, .device_shares = 1, .host_shares = 1};
static const MemoryUse ROOMY = {80 * GIB, 62 * GIB, 16 * GIB, GIB, .page_bytes = 8 << 20};

static size_t pool_bytes(Options options, const Topology *topology, const DeviceInfo *device, MemoryUse use)
{
    MemoryPolicy policy = {&options, topology, &CONFIG, device};
    BatchLimits limits;
    int32_t page_count = 0;
    Error error;
    assert_succeeds(memory_plan_limits(&policy, use.total_bytes, &limits, &error) &&
                        memory_plan_pages(&policy, &limits, &use, &page_count, &error),
                    &error);
    return page_count * use.page_bytes;
}

static void the_fraction_covers_weights_and_pool(void **state)
{
    (void)state;
    assert_int_equal(pool_bytes((Options){0}, &ALONE, &GPU, ROOMY), 56 * GIB);
    assert_int_equal(pool_bytes((Options){.mem_fraction_static = 0.5}, &ALONE, &GPU, ROOMY), 24 * GIB);
    assert_int_equal(pool_bytes((Options){.max_total_tokens = 700}, &ALONE, &GPU, ROOMY), 11 * ROOMY.page_bytes);
}

static void graphs_and_neighbours_keep_their_room(void **state)
{
    (void)state;
    assert_in_range(pool_bytes((Options){.mem_fraction_static = 1}, &ALONE, &GPU, ROOMY), 56 * GIB, 61 * GIB);
    MemoryUse crowded = ROOMY;
    crowded.free_bytes = 10 * GIB;
    assert_in_range(pool_bytes((Options){0}, &ALONE, &GPU, crowded), 8 * GIB, 9 * GIB);
    Topology sharing = {.rank_count = 1, .device_shares = 2};
    assert_in_range(pool_bytes((Options){0}, &sharing, &GPU, ROOMY), 16 * GIB, 20 * GIB);
    assert_in_range(pool_bytes((Options){0}, &ALONE, &CPU, ROOMY), GIB, 5 * GIB);
}

static void what_cannot_fit_is_refused(void **state)
{
    (void)state;
    Options options = {.mem_fraction_static = 0.1, .page_size = 24};
    BatchLimits limits;
    int32_t page_count;
    Error error;
    assert_false(memory_plan_limits(&(MemoryPolicy){&options, &ALONE, &CONFIG, &CPU}, GIB, &limits, &error));
    assert_mentions(&error, "--page-size");

    MemoryPolicy policy = {&options, &ALONE, &CONFIG, &GPU};
    assert_true(memory_plan_limits(&policy, ROOMY.total_bytes, &limits, &error));
    assert_int_equal(limits.page_tokens, 64);
    assert_false(memory_plan_pages(&policy, &limits, &ROOMY, &page_count, &error));
    assert_mentions(&error, "--mem-fraction-static");
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(the_fraction_covers_weights_and_pool),
        cmocka_unit_test(graphs_and_neighbours_keep_their_room),
        cmocka_unit_test(what_cannot_fit_is_refused),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
