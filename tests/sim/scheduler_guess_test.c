/* How deep the scheduler guesses, judged in simulated time against the same traffic with no guesses. */
#include "tests/sim/simulation.h"
#include "tests/unit/expect.h"

enum {
    NEW_TOKENS = 1000,
    DEPTH = 7,
};

typedef struct {
    int32_t streams;
    int32_t free_rows; /* so many rows cost as much as the rest of a step */
    int32_t hit_percent;
} Traffic;

static double seconds_for(Traffic traffic, const char *algorithm, bool is_fixed)
{
    Setup setup = setup_plain();
    setup.options.speculative_algorithm = algorithm;
    setup.options.speculative_num_steps = DEPTH;
    setup.options.speculative_fixed_depth = is_fixed;
    setup.capacity.context_tokens = 2 * NEW_TOKENS;
    setup.capacity.slot_count = traffic.streams;
    setup.capacity.page_count = 2 * NEW_TOKENS * traffic.streams / setup.capacity.page_tokens;
    setup.capacity.step_tokens = 2 * (DEPTH + 1) * traffic.streams;
    setup.row_ns = setup.step_ns / traffic.free_rows;
    setup.guess_hit_percent = traffic.hit_percent;

    Simulation *simulation = simulation_create(&setup);
    for (int32_t i = 0; i < traffic.streams; i++)
        simulation_submit(simulation, &(JobSpec){.prompt = (int32_t[]){1},
                                                 .prompt_tokens = 1,
                                                 .max_new_tokens = NEW_TOKENS,
                                                 .seed = (uint64_t)i});
    simulation_settle(simulation);
    double seconds = (double)simulation_observations(simulation)->now_ns / 1e9;
    simulation_destroy(simulation);
    return seconds;
}

static void wrong_guesses_cost_under_five_percent(void **state)
{
    (void)state;
    static const Traffic CASES[] = {{1, 4, 0}, {1, 64, 0}, {16, 4, 0}, {16, 64, 0}};
    for (size_t i = 0; i < COUNT_OF(CASES); i++) {
        double plain = seconds_for(CASES[i], NULL, false), adaptive = seconds_for(CASES[i], "NGRAM", false);
        EXPECT(adaptive < 1.05 * plain, "case %zu takes %g s for %g", i, adaptive, plain);
        assert_true(seconds_for(CASES[i], "NGRAM", true) > 1.08 * plain);
    }
}

static void good_guesses_go_deep_where_rows_are_cheap(void **state)
{
    (void)state;
    Traffic traffic = {2, 256, 80};
    double adaptive = seconds_for(traffic, "NGRAM", false);
    assert_true(adaptive < seconds_for(traffic, NULL, false) / 3);
    assert_true(adaptive < 1.15 * seconds_for(traffic, "NGRAM", true));
}

static void a_full_batch_guesses_little_however_good_the_draft(void **state)
{
    (void)state;
    Traffic traffic = {16, 2, 70};
    double plain = seconds_for(traffic, NULL, false);
    assert_true(seconds_for(traffic, "NGRAM", false) < 1.05 * plain);
    assert_true(seconds_for(traffic, "NGRAM", true) > 1.5 * plain);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(wrong_guesses_cost_under_five_percent),
        cmocka_unit_test(good_guesses_go_deep_where_rows_are_cheap),
        cmocka_unit_test(a_full_batch_guesses_little_however_good_the_draft),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
