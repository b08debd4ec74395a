/* Random servers under random traffic. */
#include "common/arithmetic.h"
#include "tests/sim/campaign.h"
#include "tests/sim/traffic.h"
#include "tests/unit/expect.h"

enum {
    DEFAULT_SEED_COUNT = 4000,
    RUN_MS_MAX = 100000,
    ACTIONS_MAX = 80,
    REASON_COUNT = PB__FINISH__REASON__FAILED + 1,
};

/* What a run may have. */
typedef enum {
    EVENT_PREEMPTION,
    EVENT_PREFIX_HIT,
    EVENT_ACCEPTED_GUESS,
    EVENT_WINDOW,
    EVENT_SHARDS,
    EVENT_SPLIT_STEP,
    EVENT_ADAPTER_EVICTED,
    EVENT_UPDATE,
    EVENT_MIXED_JOB,
    EVENT_RESUMED_JOB,
    EVENT_IMAGES,
    EVENT_AUDIO,
    EVENT_WHOLE_PROMPTS,
    EVENT_COUNT,
} Event;

#define BIT(event) (1U << EVENT_##event)

/* `never_with` are later events that no server can have beside it. */
static const struct {
    const char *name;
    uint32_t never_with;
} EVENTS[EVENT_COUNT] = {
    [EVENT_PREEMPTION] = {"a preemption", 0},
    [EVENT_PREFIX_HIT] = {"a prefix hit", BIT(WHOLE_PROMPTS)},
    [EVENT_ACCEPTED_GUESS] = {"an accepted guess", BIT(WINDOW) | BIT(IMAGES) | BIT(AUDIO) | BIT(WHOLE_PROMPTS)},
    [EVENT_WINDOW] = {"window pages", BIT(AUDIO) | BIT(WHOLE_PROMPTS)},
    [EVENT_SHARDS] = {"shards", BIT(AUDIO)},
    [EVENT_SPLIT_STEP] = {"a split step", BIT(IMAGES) | BIT(AUDIO) | BIT(WHOLE_PROMPTS)},
    [EVENT_ADAPTER_EVICTED] = {"an evicted adapter", BIT(IMAGES) | BIT(AUDIO)},
    [EVENT_UPDATE] = {"an update", 0},
    [EVENT_MIXED_JOB] = {"an update in place", 0},
    [EVENT_RESUMED_JOB] = {"a resumed job", 0},
    [EVENT_IMAGES] = {"images", BIT(AUDIO) | BIT(WHOLE_PROMPTS)},
    [EVENT_AUDIO] = {"audio", BIT(WHOLE_PROMPTS)},
    [EVENT_WHOLE_PROMPTS] = {"whole prompts", 0},
};

typedef struct {
    uint64_t finishes[REASON_COUNT];
    uint64_t preemptions;
    uint64_t cached_tokens;
    uint64_t cached_media_jobs;
    uint64_t uneven_steps; /* with shards idle, prefilling and decoding, in a graph */
    uint64_t split_steps;
    uint64_t accepted_guesses;
    uint64_t resumed_jobs;
    uint64_t meetings[EVENT_COUNT][EVENT_COUNT]; /* the runs that had both */
} Coverage;

static void wait_for_change(Simulation *simulation)
{
    simulation_run_for(simulation, 20 * NS_PER_MS);
    EXPECT(simulation_observations(simulation)->now_ns < RUN_MS_MAX * NS_PER_MS, "a change never ends");
}

static void run_traffic(Random *random, FakeSteward *steward, const Setup *setup)
{
    Simulation *simulation = steward->simulation;
    for (int32_t actions = random_between(random, 1, ACTIONS_MAX); actions > 0;) {
        int32_t choice = random_between(random, 0, 79);
        if (choice == 0) {
            simulation_restart(simulation);
            fake_steward_restore(steward);
        } else if (choice < 24) {
            simulation_run_for(simulation, random_between(random, 0, 12) * NS_PER_MS);
        } else if (!traffic_act(random, steward, setup, (JobSpec){0})) {
            wait_for_change(simulation);
            continue;
        }
        actions--;
    }
    fake_steward_continue(steward);
    while (!fake_steward_advance(steward))
        wait_for_change(simulation);
}

static void tally(Coverage *coverage, const FakeSteward *steward, const Setup *setup)
{
    const Observations *seen = simulation_observations(steward->simulation);
    bool happened[EVENT_COUNT] = {
        [EVENT_PREEMPTION] = seen->load.preemptions > 0,
        [EVENT_PREFIX_HIT] = seen->load.prompt_tokens_cached > 0,
        [EVENT_ACCEPTED_GUESS] = seen->load.accepted_guesses > 0,
        [EVENT_WINDOW] = setup->capacity.window_tokens > 0,
        [EVENT_SHARDS] = options_shard_count(&setup->options) > 1,
        [EVENT_ADAPTER_EVICTED] = seen->adapter_placements > setup->options.max_loras_per_batch,
        [EVENT_UPDATE] = steward->update_count > 0,
        [EVENT_WHOLE_PROMPTS] = setup->capacity.keeps_prompts_whole,
    };
    for (size_t id = 0; id < seen->jobs.count; id++) {
        const Job *job = seen->jobs.items[id];
        JobMedia media = job->spec.media;
        coverage->finishes[job->received.reason]++;
        coverage->resumed_jobs += job->is_resumed;
        coverage->cached_media_jobs += media.content && job->cached_tokens > media.position;
        happened[EVENT_RESUMED_JOB] |= job->is_resumed;
        happened[EVENT_MIXED_JOB] |= job->is_mixed;
        happened[media.is_attended ? EVENT_AUDIO : EVENT_IMAGES] |= media.content && job->has_started;
    }
    coverage->preemptions += seen->load.preemptions;
    coverage->cached_tokens += seen->load.prompt_tokens_cached;
    coverage->accepted_guesses += seen->load.accepted_guesses;
    for (size_t i = 0; i < seen->steps.count; i++) {
        const StepRecord *step = &seen->steps.items[i];
        coverage->uneven_steps +=
            step->idle_shards && step->prefilling_shards && step->decode_count && step->is_captured;
        coverage->split_steps += step->is_split;
        happened[EVENT_SPLIT_STEP] |= step->is_split;
    }
    for (Event first = 0; first < EVENT_COUNT; first++)
        for (Event second = 0; second < EVENT_COUNT; second++)
            coverage->meetings[first][second] += happened[first] && happened[second];
}

static void run_seed(uint64_t seed, Coverage *coverage)
{
    Random random = {mix(seed, 0)};
    Setup setup = traffic_random_setup(&random);
    traffic_choose_model(&random, &setup);
    Simulation *simulation = simulation_create(&setup);
    const Observations *seen = simulation_observations(simulation);
    FakeSteward steward = fake_steward_make(simulation, &setup.options);
    run_traffic(&random, &steward, &setup);
    simulation_settle(simulation);
    simulation_control(simulation, PB__CONTROL__KIND__FLUSH_CACHE);
    fake_steward_unload_all(&steward);
    simulation_settle(simulation);
    assert_true(seen->load.cached_tokens == 0 && seen->loaded_adapters == 0);
    tally(coverage, &steward, &setup);
    simulation_destroy(simulation);
}

static void expect_all_to_meet(const Campaign *campaign, const Coverage *coverage)
{
    Event rarest[2] = {0, 1};
    for (Event first = 0; first < EVENT_COUNT; first++) {
        for (Event second = first + 1; second < EVENT_COUNT; second++) {
            if (!(EVENTS[first].never_with >> second & 1) &&
                coverage->meetings[first][second] < coverage->meetings[rarest[0]][rarest[1]]) {
                rarest[0] = first;
                rarest[1] = second;
            }
        }
    }
    char *what = string_format("the rarest pair, %s and %s", EVENTS[rarest[0]].name, EVENTS[rarest[1]].name);
    campaign_expect(campaign, what, coverage->meetings[rarest[0]][rarest[1]], 0.1);
    free(what);
}

static void every_request_gets_what_it_would_alone(void **state)
{
    Campaign *campaign = *state;
    Coverage coverage = {0};
    for (; campaign->seed < campaign->end_seed; campaign->seed++)
        run_seed(campaign->seed, &coverage);
    campaign_expect(campaign, "preemptions", coverage.preemptions, 40);
    campaign_expect(campaign, "cached tokens", coverage.cached_tokens, 800);
    campaign_expect(campaign, "hits on media", coverage.cached_media_jobs, 2);
    campaign_expect(campaign, "uneven steps", coverage.uneven_steps, 40);
    campaign_expect(campaign, "split steps", coverage.split_steps, 100);
    campaign_expect(campaign, "accepted guesses", coverage.accepted_guesses, 800);
    campaign_expect(campaign, "resumed jobs", coverage.resumed_jobs, 25);
    uint64_t rarest_finish = UINT64_MAX;
    for (int reason = 0; reason < REASON_COUNT; reason++)
        rarest_finish = MIN(rarest_finish, coverage.finishes[reason]);
    campaign_expect(campaign, "the rarest reason to finish", rarest_finish, 15);
    expect_all_to_meet(campaign, &coverage);
}

int main(int count, char **arguments)
{
    Campaign campaign = campaign_from_arguments(count, arguments, DEFAULT_SEED_COUNT);
    const struct CMUnitTest tests[] = {
        cmocka_unit_test_prestate_setup_teardown(every_request_gets_what_it_would_alone, NULL,
                                                 campaign_name_failing_seed, &campaign),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
