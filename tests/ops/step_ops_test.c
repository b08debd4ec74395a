/* The ops that only move data: OP_BEGIN_STEP, OP_EMBED, and the collectives. Their results are exact. */
#include <string.h>

#include "tests/ops/step.h"

enum {
    ROWS = 300,
    SLOTS = 5,
    PAGES_PER_SLOT = 6,
    FIRST_TOKEN = 20,
    TABLE_TOKENS = 100,
    WIDTH = 72,
};

static void expect_words(Rig *rig, const char *what, const void *device, const void *expected, size_t bytes)
{
    int32_t *found = memory_allocate(1, bytes);
    rig_read(rig, found, device, bytes);
    for (size_t i = 0; i < bytes / sizeof *found; i++)
        expect_close(rig, what, 0, i, found[i], ((const int32_t *)expected)[i], 0);
    free(found);
}

#define EXPECT_WORDS(rig, field, ...) \
    expect_words(rig, #field, (rig)->batch.field, (int32_t[]){__VA_ARGS__}, sizeof((int32_t[]){__VA_ARGS__}))

static Rig *open_with(const Device *device, DType dtype, Op ops[2], Array **table, Array **out)
{
    Rig *rig = rig_open(device, (BackendConfig){.dtype = dtype}, "steps");
    *table = rig_array(rig, dtype, TABLE_TOKENS, WIDTH);
    *out = rig_array(rig, rig->activation_dtype, ROWS, WIDTH);
    ops[0] = (Op){.kind = OP_BEGIN_STEP, .label = "begin"};
    ops[1] = (Op){OP_EMBED, "embed", .embed = {tensor_of(*table), FIRST_TOKEN, tensor_of(*out)}};
    BatchLimits limits = {.rows = ROWS, SLOTS, 1, rig_page_tokens(rig, 64), PAGES_PER_SLOT};
    rig_prepare(rig, (OpList){ops, 2}, (OpList){0}, limits, 1 + SLOTS * PAGES_PER_SLOT);
    array_fill(rig, *table, 0, 1);
    return rig;
}

static void test_steps_join_the_slot_table(void **state)
{
    Op ops[2];
    Array *table, *out;
    Rig *rig = open_with(*state, DTYPE_BF16, ops, &table, &out);
    int32_t page = rig->batch.limits.page_tokens;
    Launch launch = {&rig->batch, .shape = {.rows = 8, .has_short = true, .has_long = true, .has_prefix_groups = true}};
    Graph *graph = rig_capture(rig, (OpList){ops, 2}, &launch);

    rig_situation(rig, "the first step");
    Step step = {0};
    step_assign_pages(&step, 3, 7, 1);
    step_assign_pages(&step, 1, 2, 2);
    step_add(&step, 3, page - 1, (int32_t[]){11}, 1);
    step_add(&step, 1, page - 2, (int32_t[]){21, 22, 23, 24, 25}, 5);
    step_send(rig, &step);
    rig_run(rig, (OpList){ops, 2}, &launch, graph);
    EXPECT_WORDS(rig, counts, 2, 1, 6, 0);
    EXPECT_WORDS(rig, sequences, 3, 0, 1, page, 1, 1, 5, page + 3);
    EXPECT_WORDS(rig, row_token, 11, 21, 22, 23, 24, 25, 0, 0);
    EXPECT_WORDS(rig, row_position, page - 1, page - 2, page - 1, page, page + 1, page + 2, 0, 0);
    EXPECT_WORDS(rig, row_kv_index, 8 * page - 1, 3 * page - 2, 3 * page - 1, 3 * page, 3 * page + 1, 3 * page + 2, 0,
                 0);
    EXPECT_WORDS(rig, slot_length, 0, page + 3, 0, page, 0);

    rig_situation(rig, "a step that takes its inputs from the slots, into a page that it is given");
    rig_write(rig, rig->batch.slot_token, (int32_t[SLOTS]){0, 26, 0, 12}, sizeof(int32_t[SLOTS]));
    array_push(&step.writes, (PageWrite){3, 1, 5});
    array_push(&step.groups, (PrefixGroup){0, 2, 1});
    step_add(&step, 1, FROM_SLOT, (int32_t[]){FROM_SLOT}, 1);
    step_add(&step, 3, FROM_SLOT, (int32_t[]){FROM_SLOT}, 1);
    step_send(rig, &step);
    rig_run(rig, (OpList){ops, 2}, &launch, graph);
    EXPECT_WORDS(rig, counts, 2, 2, 2, 1);
    EXPECT_WORDS(rig, prefix_groups, 0, 2, 1);
    EXPECT_WORDS(rig, sequences, 1, 0, 1, page + 4, 3, 1, 1, page + 1);
    EXPECT_WORDS(rig, row_token, 26, 12, 0, 0, 0, 0, 0, 0);
    EXPECT_WORDS(rig, row_position, page + 3, page, 0, 0, 0, 0, 0, 0);
    EXPECT_WORDS(rig, row_kv_index, 3 * page + 3, 5 * page, 0, 0, 0, 0, 0, 0);
    EXPECT_WORDS(rig, kv_tokens + (size_t)3 * page - 2, 21, 22, 23, 24, 25, 26, 0);
    EXPECT_WORDS(rig, page_table + (size_t)3 * PAGES_PER_SLOT, 7, 5, 0);

    rig_situation(rig, "a step with no rows");
    step_send(rig, &step);
    rig_run(rig, (OpList){ops, 2}, &launch, graph);
    EXPECT_WORDS(rig, counts, 0, 0, 0, 0);
    EXPECT_WORDS(rig, row_kv_index, 0, 0, 0, 0, 0, 0, 0, 0);
    EXPECT_WORDS(rig, slot_length, 0, page + 4, 0, page + 1, 0);
    assert_int_equal(rig_close(rig), 0);
}

static void test_tokens_of_other_ranks_embed_as_zeros(void **state)
{
    int failures = 0;
    for (DType dtype = DTYPE_F32; dtype <= DTYPE_BF16; dtype++) {
        Op ops[2];
        Array *table, *out;
        Rig *rig = open_with(*state, dtype, ops, &table, &out);
        int32_t tokens[ROWS];
        for (int32_t row = 0; row < ROWS; row++)
            tokens[row] = row * 7 % 150;
        Step step = {0};
        step_assign_pages(&step, 0, 1, PAGES_PER_SLOT);
        step_add(&step, 0, 0, tokens, ROWS);
        rig_run(rig, (OpList){ops, 2}, &(Launch){&rig->batch, .shape = step_send(rig, &step)}, NULL);
        array_fetch(rig, out, ROWS);
        for (size_t row = 0; row < ROWS; row++) {
            int32_t entry = tokens[row] - FIRST_TOKEN;
            for (int32_t i = 0; i < WIDTH; i++)
                expect_close(rig, "the embedding", row, i, out->found[row * WIDTH + i],
                             entry >= 0 && entry < TABLE_TOKENS ? table->given[entry * WIDTH + i] : 0, 0);
        }
        failures += rig_close(rig);
    }
    assert_int_equal(failures, 0);
}

/* Stands in for three ranks, of which rank r holds the caller's values times 2^r. */
static bool gather_multiples(Peers *peers, const void *mine, size_t bytes, void *all, Error *error)
{
    (void)error;
    size_t count = bytes / sizeof(float);
    for (size_t i = 0; i < peers->count * count; i++)
        ((float *)all)[i] = ((const float *)mine)[i % count] * (1 << i / count);
    return true;
}

static bool reduce_multiples(Peers *peers, float *values, size_t count, Error *error)
{
    (void)error;
    for (size_t i = 0; i < count; i++)
        values[i] *= (1 << peers->count) - 1;
    return true;
}

static bool reduce_with_lost_peer(Peers *peers, float *values, size_t count, Error *error)
{
    (void)peers, (void)values, (void)count;
    return error_set(error, ERROR_UNAVAILABLE, "Rank 2 is gone.");
}

static void test_collectives_go_through_the_peers(void **state)
{
    const Device *device = *state;
    if (device->is_cuda)
        skip(); /* NCCL needs a GPU for each rank */
    Peers peers = {0, 3, gather_multiples, reduce_multiples, NULL};
    Rig *rig = rig_open(device, (BackendConfig){.dtype = DTYPE_BF16, .peers = &peers}, "three ranks");
    Array *part = rig_array(rig, DTYPE_F32, 9, WIDTH), *whole = rig_array(rig, DTYPE_F32, 9, 3 * WIDTH);
    Op ops[] = {
        {OP_ALL_REDUCE, "reduce", .all_reduce = tensor_of(part)},
        {OP_ALL_GATHER, "gather", .all_gather = {tensor_of(part), tensor_of(whole)}},
    };
    rig_prepare(rig, (OpList){ops, 2}, (OpList){0}, (BatchLimits){.rows = 9, 1, 9, 16, 1}, 1);
    array_fill(rig, part, 0, 1);
    Launch launch = {&rig->batch, .shape = {.rows = 5}};
    rig_run(rig, (OpList){ops, 2}, &launch, NULL);
    array_fetch(rig, whole, 5);
    for (size_t row = 0; row < 5; row++)
        for (int32_t i = 0; i < 3 * WIDTH; i++)
            expect_close(rig, "the whole", row, i, whole->found[row * 3 * WIDTH + i],
                         part->given[row * WIDTH + i % WIDTH] * 7 * (1 << i / WIDTH), 0);

    Error error;
    peers.all_reduce = reduce_with_lost_peer;
    assert_false(rig->backend->run(rig->backend, (OpList){ops, 2}, &launch, &error));
    assert_string_equal(error.message, "Rank 2 is gone.");
    assert_int_equal(rig_close(rig), 0);
}

int main(int argc, char **argv)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(test_steps_join_the_slot_table),
        cmocka_unit_test(test_tokens_of_other_ranks_embed_as_zeros),
        cmocka_unit_test(test_collectives_go_through_the_peers),
    };
    return run_op_tests(argc, argv, tests, COUNT_OF(tests));
}
