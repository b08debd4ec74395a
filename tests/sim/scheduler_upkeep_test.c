/* Adapters, pauses and new weights, in the scheduler. */
#include "common/arithmetic.h"
#include "tests/sim/fake_upkeep.h"
#include "tests/sim/random.h"
#include "tests/sim/simulation.h"
#include "tests/unit/expect.h"

enum {
    SEED_COUNT = 400,
    ADAPTERS_MAX = 6,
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
    setup.grammar_ns_max = NS_PER_SECOND;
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

/* Random traffic */

typedef struct {
    Random random;
    Simulation *simulation;
    uint64_t adapters[ADAPTERS_MAX]; /* those that are loaded */
    uint64_t last_adapter;
    int32_t weights;
} Trial;

static Setup random_setup(Random *random)
{
    Setup setup = setup_plain();
    setup.capacity.page_tokens = 4;
    setup.capacity.page_count = random_between(random, 24, 80);
    setup.capacity.slot_count = random_between(random, 1, 12);
    setup.capacity.step_tokens = setup.capacity.slot_count + random_between(random, 0, 60);
    setup.options.schedule_policy = random_one_in(random, 3) ? "lpm" : "fcfs";
    setup.options.lora_eviction_policy = random_one_in(random, 3) ? "fifo" : "lru";
    setup.options.enable_priority_scheduling = random_one_in(random, 3);
    setup.rank_count = random_between(random, 1, 3);
    setup.seed = random->state;
    setup.delay_ns_max = random_between(random, 0, 3 * NS_PER_MS);
    setup.grammar_ns_max = random_between(random, 0, 20 * NS_PER_MS);
    setup.step_ns = random_one_in(random, 4) ? 100 * NS_PER_MS : NS_PER_MS;
    return setup;
}

static void submit_random_job(Trial *trial)
{
    Random *random = &trial->random;
    JobSpec spec = {.prompt = prompt,
                    .prompt_tokens = random_between(random, 1, PROMPT_TOKENS),
                    .max_new_tokens = random_between(random, 0, 40),
                    .priority = random_between(random, 0, 1),
                    .weights = trial->weights};
    if (!random_one_in(random, 4))
        spec.adapter = trial->adapters[random_between(random, 0, ADAPTERS_MAX - 1)];
    simulation_submit(trial->simulation, &spec);
}

static void replace_adapter(Trial *trial)
{
    uint64_t *adapter = &trial->adapters[random_between(&trial->random, 0, ADAPTERS_MAX - 1)];
    order(trial->simulation, PB__UPKEEP__KIND__UNLOAD_ADAPTER, *adapter, false);
    *adapter = ++trial->last_adapter;
    order(trial->simulation, PB__UPKEEP__KIND__LOAD_ADAPTER, *adapter, false);
    await_answers(trial->simulation);
}

static void pause_for_a_while(Trial *trial)
{
    Simulation *simulation = trial->simulation;
    const Observations *seen = simulation_observations(simulation);
    bool retracts = random_one_in(&trial->random, 2), releases = random_one_in(&trial->random, 3);
    simulation_control(simulation, retracts ? PB__CONTROL__KIND__RETRACT : PB__CONTROL__KIND__PAUSE);
    if (releases)
        order(simulation, PB__UPKEEP__KIND__RELEASE_MEMORY, 0, false);
    await_answers(simulation);
    size_t step_count = seen->steps.count;
    assert_true(!(retracts || releases) || seen->load.used_tokens == 0);
    assert_true(!releases || seen->load.cached_tokens == 0);
    submit_random_job(trial);
    simulation_run_for(simulation, NS_PER_SECOND);
    assert_int_equal(seen->steps.count, step_count);
    order(simulation, PB__UPKEEP__KIND__RESUME_MEMORY, 0, false);
    simulation_control(simulation, PB__CONTROL__KIND__CONTINUE);
}

/* The requests that are paused in place go on, and leave the cache KV of the old weights. */
static void update_weights(Trial *trial)
{
    Simulation *simulation = trial->simulation;
    simulation_settle(simulation);
    JobSpec spec = {
        .prompt = prompt, .prompt_tokens = PROMPT_TOKENS, .max_new_tokens = 40, .weights = trial->weights++};
    const Job *job = simulation_submit(simulation, &spec);
    while (job->output_count == 0)
        simulation_run_for(simulation, NS_PER_MS);
    simulation_control(simulation, PB__CONTROL__KIND__PAUSE);
    order(simulation, PB__UPKEEP__KIND__COMMIT_WEIGHTS, 0, false);
    simulation_control(simulation, PB__CONTROL__KIND__CONTINUE);
    simulation_settle(simulation);
}

static void act(Trial *trial)
{
    int32_t job_count = (int32_t)simulation_observations(trial->simulation)->jobs.count;
    int32_t choice = random_between(&trial->random, 0, 29);
    if (choice == 0)
        update_weights(trial);
    else if (choice == 1)
        pause_for_a_while(trial);
    else if (choice < 4)
        replace_adapter(trial);
    else if (choice < 7)
        simulation_cancel(trial->simulation,
                          (uint64_t)random_between(&trial->random, MAX(job_count - 4, 0), job_count));
    else if (choice < 14)
        simulation_run_for(trial->simulation, random_between(&trial->random, 0, 12) * NS_PER_MS);
    else
        submit_random_job(trial);
}

static void every_request_gets_its_own_adapter_and_weights(void **state)
{
    (void)state;
    uint64_t placements = 0, preemptions = 0, cached_tokens = 0;
    for (uint64_t seed = 0; seed < SEED_COUNT; seed++) {
        Trial trial = {{mix(seed, 0)}, .adapters = {1, 2, 3, 4, 5, 6}, .last_adapter = ADAPTERS_MAX};
        int32_t slot_count = random_between(&trial.random, 1, 4);
        trial.simulation = start_with(random_setup(&trial.random), slot_count, ADAPTERS_MAX, slot_count > 2);
        for (int32_t actions = random_between(&trial.random, 1, 80); actions > 0; actions--)
            act(&trial);
        for (size_t i = 0; i < ADAPTERS_MAX; i++)
            order(trial.simulation, PB__UPKEEP__KIND__UNLOAD_ADAPTER, trial.adapters[i], false);
        simulation_settle(trial.simulation);

        const Observations *seen = simulation_observations(trial.simulation);
        assert_true(seen->loaded_adapters == 0 && seen->controls_refused == 0);
        placements += (uint64_t)seen->adapter_placements;
        preemptions += seen->load.preemptions;
        cached_tokens += seen->load.prompt_tokens_cached;
        simulation_destroy(trial.simulation);
    }
    assert_true(placements > UINT64_C(5) * SEED_COUNT && preemptions > SEED_COUNT && cached_tokens > SEED_COUNT);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(eviction_follows_the_policy),
        cmocka_unit_test(filling_a_slot_stalls_nobody),
        cmocka_unit_test(a_busy_adapter_cannot_keep_its_slot_for_ever),
        cmocka_unit_test(the_refusal_of_the_ranks_is_passed_on),
        cmocka_unit_test(every_request_gets_its_own_adapter_and_weights),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
