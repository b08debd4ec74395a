/* Random servers under random traffic. `scheduler_random_test FIRST COUNT` runs other seeds, or one again. */
#include <inttypes.h>

#include "tests/sim/traffic.h"
#include "tests/unit/expect.h"

enum {
    DEFAULT_SEED_COUNT = 4000,
    ACTIONS_MAX = 80,
    REASON_COUNT = PB__FINISH__REASON__FAILED + 1,
};

typedef struct {
    uint64_t seed; /* the one being run */
    uint64_t end_seed;

    uint64_t finishes[REASON_COUNT];
    uint64_t preemptions;
    uint64_t cached_tokens;
    uint64_t steps;
    uint64_t uneven_steps; /* with shards idle, prefilling and decoding, in a graph */
    uint64_t split_steps;
    uint64_t accepted_guesses;
    uint64_t resumed_jobs;
    uint64_t window_cached_tokens;
    uint64_t window_preemptions;
} Campaign;

static void act(Random *random, Simulation *simulation, const Setup *setup)
{
    int32_t choice = random_between(random, 0, 79);
    if (choice == 0)
        simulation_restart(simulation);
    else if (choice < 24)
        simulation_run_for(simulation, random_between(random, 0, 12) * NS_PER_MS);
    else
        traffic_act(random, simulation, setup, (JobSpec){0});
}

static void run_seed(Campaign *campaign)
{
    Random random = {mix(campaign->seed, 0)};
    Setup setup = traffic_random_setup(&random);
    Simulation *simulation = simulation_create(&setup);
    for (int32_t actions = random_between(&random, 1, ACTIONS_MAX); actions > 0; actions--)
        act(&random, simulation, &setup);
    simulation_settle(simulation);
    simulation_control(simulation, PB__CONTROL__KIND__FLUSH_CACHE);
    simulation_settle(simulation);

    const Observations *seen = simulation_observations(simulation);
    assert_int_equal(seen->load.cached_tokens, 0);
    for (size_t id = 0; id < seen->jobs.count; id++) {
        campaign->finishes[seen->jobs.items[id]->received.reason]++;
        campaign->resumed_jobs += seen->jobs.items[id]->is_resumed;
    }
    campaign->preemptions += seen->load.preemptions;
    campaign->cached_tokens += seen->load.prompt_tokens_cached;
    campaign->accepted_guesses += seen->load.accepted_guesses;
    campaign->window_cached_tokens += setup.capacity.window_tokens ? seen->load.prompt_tokens_cached : 0;
    campaign->window_preemptions += setup.capacity.window_tokens ? seen->load.preemptions : 0;
    campaign->steps += seen->load.steps;
    for (size_t i = 0; i < seen->steps.count; i++) {
        const StepRecord *step = &seen->steps.items[i];
        campaign->uneven_steps +=
            step->idle_shards && step->prefilling_shards && step->decode_count && step->is_captured;
        campaign->split_steps += step->is_split;
    }
    simulation_destroy(simulation);
}

static void every_request_gets_what_it_would_alone(void **state)
{
    Campaign *campaign = *state;
    uint64_t seed_count = campaign->end_seed - campaign->seed;
    for (; campaign->seed < campaign->end_seed; campaign->seed++)
        run_seed(campaign);
    print_message("%" PRIu64 " seeds, %" PRIu64 " steps, %" PRIu64 " preemptions, %" PRIu64 " cached tokens\n",
                  seed_count, campaign->steps, campaign->preemptions, campaign->cached_tokens);
    if (seed_count < DEFAULT_SEED_COUNT)
        return;
    /* The traffic must be hard enough to prove something. */
    assert_true(campaign->preemptions > seed_count && campaign->cached_tokens > seed_count);
    assert_true(campaign->uneven_steps > seed_count / 10 && campaign->split_steps > seed_count);
    assert_true(campaign->accepted_guesses > 10 * seed_count && campaign->resumed_jobs > seed_count / 2);
    assert_true(campaign->window_cached_tokens > seed_count && campaign->window_preemptions > seed_count / 10);
    for (int reason = 0; reason < REASON_COUNT; reason++)
        assert_true(campaign->finishes[reason] > seed_count / 10);
}

static int name_failing_seed(void **state)
{
    const Campaign *campaign = *state;
    if (campaign->seed < campaign->end_seed)
        print_error("To see this again: scheduler_random_test %" PRIu64 " 1\n", campaign->seed);
    return 0;
}

int main(int count, char **arguments)
{
    Campaign campaign = {.seed = count > 1 ? strtoull(arguments[1], NULL, 10) : 0};
    campaign.end_seed = campaign.seed + (count > 2 ? strtoull(arguments[2], NULL, 10) : DEFAULT_SEED_COUNT);
    const struct CMUnitTest tests[] = {
        cmocka_unit_test_prestate_setup_teardown(every_request_gets_what_it_would_alone, NULL, name_failing_seed,
                                                 &campaign),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
