#include "common/expert_tuning.h"

#include "common/memory.h"
#include "tests/unit/tp_worker/scratch.h"

static const ExpertShape SHIPPED = {128, 768, "NVIDIA H100 80GB HBM3", DTYPE_BF16, CODE_NONE};
static const char SHIPPED_FILE[] = "experts-128_width-768_NVIDIA-H100-80GB-HBM3_bfloat16.json";

static bool load(const Scratch *scratch, ExpertShape shape, ExpertTuning *tuning, Error *error)
{
    assert_int_equal(setenv("SLUICE_MOE_CONFIG_DIR", scratch->folder, 1), 0);
    return expert_tuning_load(tuning, &shape, error);
}

static ExpertTuning loaded(const Scratch *scratch, ExpertShape shape)
{
    ExpertTuning tuning;
    Error error;
    assert_succeeds(load(scratch, shape, &tuning, &error), &error);
    return tuning;
}

static void only_the_shipped_shapes_are_built_in(void **state)
{
    assert_true(loaded(*state, SHIPPED).count > 0);
    assert_true(loaded(*state, (ExpertShape){64, 1408, SHIPPED.device, DTYPE_BF16, CODE_NONE}).count > 0);
    assert_int_equal(loaded(*state, (ExpertShape){64, 768, SHIPPED.device, DTYPE_BF16, CODE_NONE}).count, 0);
    assert_int_equal(loaded(*state, (ExpertShape){128, 768, SHIPPED.device, DTYPE_F16, CODE_NONE}).count, 0);
    for (WeightCode code = CODE_INT8; code <= CODE_INT4; code++) {
        assert_true(loaded(*state, (ExpertShape){128, 768, SHIPPED.device, DTYPE_BF16, code}).count > 0);
        assert_true(loaded(*state, (ExpertShape){64, 1408, SHIPPED.device, DTYPE_BF16, code}).count > 0);
    }
    assert_int_equal(loaded(*state, (ExpertShape){128, 768, SHIPPED.device, DTYPE_BF16, CODE_E2M1}).count, 0);
    assert_int_equal(loaded(*state, (ExpertShape){128, 768, "NVIDIA H200", DTYPE_BF16, CODE_NONE}).count, 0);
}

static void a_saved_file_wins_and_its_nearest_row_count_serves(void **state)
{
    const Scratch *scratch = *state;
    const ExpertTuning saved = {{{100, {64, 4, 3}}, {2, {8, 6, 5}}, {10, {16, 2, 12}}}, .count = 3};
    Error error;
    char *path = expert_tuning_save(&saved, &SHIPPED, scratch->folder, &error);
    assert_succeeds(path, &error);
    free(path);

    ExpertTuning tuning = loaded(scratch, SHIPPED);
    assert_int_equal(tuning.count, saved.count);
    assert_memory_equal(tuning.items, saved.items, saved.count * sizeof *saved.items);
    static const int32_t TOKENS_BY_ROWS[][2] = {{1, 8}, {5, 8}, {6, 16}, {54, 16}, {55, 64}, {100000, 64}};
    for (size_t i = 0; i < COUNT_OF(TOKENS_BY_ROWS); i++)
        assert_int_equal(expert_tuning_nearest(&tuning, TOKENS_BY_ROWS[i][0]).tokens, TOKENS_BY_ROWS[i][1]);
}

static void a_wrong_file_is_named_with_its_fault(void **state)
{
    static const char *const CASES[][2] = {
        {"{}", "row counts"},
        {"{'few': {}}", "not a row count"},
        {"{'1': {'tokens': 24, 'gate_up_stages': 4, 'down_stages': 4}}", "got 24"},
        {"{'1': {'tokens': 8, 'gate_up_stages': 4}}", "down_stages"},
        {"{'1': {'tokens': 'many'}}", "tokens"},
    };
    for (size_t i = 0; i < COUNT_OF(CASES); i++) {
        ExpertTuning tuning;
        Error error;
        scratch_write_json(*state, SHIPPED_FILE, "%s", CASES[i][0]);
        assert_false(load(*state, SHIPPED, &tuning, &error));
        assert_mentions(&error, SHIPPED_FILE);
        assert_mentions(&error, CASES[i][1]);
    }
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        SCRATCH_TEST(only_the_shipped_shapes_are_built_in),
        SCRATCH_TEST(a_saved_file_wins_and_its_nearest_row_count_serves),
        SCRATCH_TEST(a_wrong_file_is_named_with_its_fault),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
