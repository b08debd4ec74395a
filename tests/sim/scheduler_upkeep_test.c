/* Adapters and pauses, in the scheduler. scheduler_random_test has them, and new weights, under random traffic. */
#include "tests/sim/fake_upkeep.h"
#include "tests/sim/simulation.h"
#include "tests/unit/expect.h"

enum {
    PROMPT_TOKENS = 40,
};

static const int32_t prompt[PROMPT_TOKENS] = {1, 2, 3};

static void order(Simulation *simulation, Pb__Upkeep__Kind kind, uint64_t adapter, bool is_pinned)
{
    Pb__Upkeep upkeep = PB__UPKEEP__INIT;
    upkeep.kind = kind;
    upkeep.has_adapter_id = upkeep.has_is_pinned = upkeep.has_kv_cache = upkeep.kv_cache = true;
    upkeep.adapter_id = adapter;
    upkeep.is_pinned = is_pinned;
    simulation_order(simulation, &upkeep);
}

static void await_answers(Simulation *simulation)
{
    const Observations *seen = simulation_observations(simulation);
    for (int32_t waited_ms = 0; seen->controls_granted + seen->controls_refused < seen->controls_sent; waited_ms++) {
        EXPECT(waited_ms < 10000, "a command is never answered");
        simulation_run_for(simulation, NS_PER_MS);
    }
}

static Simulation *start_with(Setup setup, int32_t slot_count, int32_t adapter_count, uint64_t pinned)
{
    setup.options.enable_lora = true;
    setup.options.max_loras_per_batch = slot_count;
    Simulation *simulation = simulation_create(&setup);
    for (uint64_t id = 1; id <= (uint64_t)adapter_count; id++)
        order(simulation, PB__UPKEEP__KIND__LOAD_ADAPTER, id, id == pinned);
    await_answers(simulation);
    return simulation;
}

static const Job *submit(Simulation *simulation, uint64_t adapter, int32_t new_tokens)
{
    JobSpec spec = {.prompt = prompt, .prompt_tokens = PROMPT_TOKENS, .max_new_tokens = new_tokens, .adapter = adapter};
    return simulation_submit(simulation, &spec);
}

/* Uses the adapters one after another, on two slots. */
static int32_t count_placements(const char *policy, uint64_t pinned, const char *adapters)
{
    Setup setup = setup_plain();
    setup.options.lora_eviction_policy = policy;
    Simulation *simulation = start_with(setup, 2, 3, pinned);
    for (const char *digit = adapters; *digit; digit++) {
        submit(simulation, (uint64_t)(*digit - '0'), 2);
        simulation_settle(simulation);
    }
    int32_t placements = simulation_observations(simulation)->adapter_placements;
    simulation_destroy(simulation);
    return placements;
}

static void eviction_follows_the_policy(void **state)
{
    (void)state;
    assert_int_equal(count_placements("lru", 0, "12131"), 3);
    assert_int_equal(count_placements("fifo", 0, "12131"), 4);
    assert_int_equal(count_placements("lru", 0, "1231"), 4);
    assert_int_equal(count_placements("lru", 1, "1231"), 3);
}

static void filling_a_slot_stalls_nobody(void **state)
{
    (void)state;
    Setup setup = setup_plain();
    setup.errand_ns_max = NS_PER_SECOND;
    setup.seed = 1;
    Simulation *simulation = start_with(setup, 1, 1, 0);
    const Job *adapted = submit(simulation, 1, 5), *plain = submit(simulation, 0, 5);
    simulation_run_for(simulation, 10 * NS_PER_MS);
    assert_true(plain->is_finished && adapted->output_count == 0);
    simulation_destroy(simulation);
}

static void a_busy_adapter_cannot_keep_its_slot_for_ever(void **state)
{
    (void)state;
    Simulation *simulation = start_with(setup_plain(), 1, 2, 0);
    submit(simulation, 1, 100);
    const Job *starved = submit(simulation, 2, 1);
    int32_t rounds = 0;
    for (; rounds < 100 && !starved->is_finished; rounds++) {
        submit(simulation, 1, 100);
        simulation_run_for(simulation, 50 * NS_PER_MS);
    }
    assert_in_range(rounds, 20, 24);
    simulation_destroy(simulation);
}

/* Shard 0 has one request slot, so it always has a request waiting for the adapter that it is running. */
static void one_shard_cannot_keep_a_slot_from_another(void **state)
{
    (void)state;
    Setup setup = setup_plain();
    setup.rank_count = setup.options.dp_size = 2;
    setup.options.enable_dp_attention = true;
    setup.capacity.slot_count = 1;
    Simulation *simulation = start_with(setup, 1, 2, 0);
    submit(simulation, 1, 100);
    submit(simulation, 1, 100);
    const Job *starved = simulation_submit(simulation, &(JobSpec){prompt, PROMPT_TOKENS, 1, .adapter = 2, .shard = 1});
    int32_t rounds = 0;
    for (; rounds < 100 && !starved->is_finished; rounds++) {
        submit(simulation, 1, 100);
        simulation_run_for(simulation, 50 * NS_PER_MS);
    }
    assert_in_range(rounds, 1, 24);
    simulation_destroy(simulation);
}

static void the_refusal_of_the_ranks_is_passed_on(void **state)
{
    (void)state;
    Setup setup = setup_plain();
    setup.rank_count = 2;
    Simulation *simulation = start_with(setup, 1, 0, 0);
    Pb__Upkeep load = PB__UPKEEP__INIT;
    load.kind = PB__UPKEEP__KIND__LOAD_ADAPTER;
    load.folder = BAD_FOLDER;
    simulation_order(simulation, &load);
    await_answers(simulation);
    assert_int_equal(simulation_observations(simulation)->controls_refused, 1);
    simulation_destroy(simulation);
}

static void a_pause_runs_no_step_and_gives_up_what_its_mode_says(void **state)
{
    (void)state;
    for (int32_t mode = 0; mode < 4; mode++) {
        bool retracts = mode & 1, releases = mode & 2;
        Simulation *simulation = start_with(setup_plain(), 1, 1, 0);
        const Observations *seen = simulation_observations(simulation);
        submit(simulation, 1, 100);
        simulation_run_for(simulation, 10 * NS_PER_MS);
        simulation_control(simulation, retracts ? PB__CONTROL__KIND__RETRACT : PB__CONTROL__KIND__PAUSE);
        if (releases)
            order(simulation, PB__UPKEEP__KIND__RELEASE_MEMORY, 0, false);
        await_answers(simulation);
        assert_int_equal(seen->load.used_tokens > 0, !retracts && !releases);
        assert_int_equal(seen->load.cached_tokens > 0, retracts && !releases);

        size_t step_count = seen->steps.count;
        submit(simulation, 0, 1);
        simulation_run_for(simulation, NS_PER_SECOND);
        assert_int_equal(seen->steps.count, step_count);
        order(simulation, PB__UPKEEP__KIND__RESUME_MEMORY, 0, false);
        simulation_control(simulation, PB__CONTROL__KIND__CONTINUE);
        simulation_destroy(simulation);
    }
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(eviction_follows_the_policy),
        cmocka_unit_test(filling_a_slot_stalls_nobody),
        cmocka_unit_test(a_busy_adapter_cannot_keep_its_slot_for_ever),
        cmocka_unit_test(one_shard_cannot_keep_a_slot_from_another),
        cmocka_unit_test(the_refusal_of_the_ranks_is_passed_on),
        cmocka_unit_test(a_pause_runs_no_step_and_gives_up_what_its_mode_says),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
