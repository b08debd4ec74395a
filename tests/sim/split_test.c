/* Prefill and decode servers under faults. */
#include "common/arithmetic.h"
#include "common/log.h"
#include "tests/sim/campaign.h"
#include "tests/sim/split.h"
#include "tests/sim/traffic.h"
#include "tests/unit/expect.h"

enum {
    DEFAULT_SEED_COUNT = 2000,
    ACTIONS_MAX = 80,
    PATIENCE_MS = 100,
    LONG_PROMPT_TOKENS = 2049,
    WIND_DOWN_MS_MAX = 60000,
    FOR_EVER_MS = 1 << 30,
};

static const char *const SERVER_LISTS[] = {NULL, "[\"" SPLIT_HOST ":1\"]", "[\"" SPLIT_HOST ":1," SPLIT_HOST ":2\"]"};

static void disaggregate(Setup *setup, const char *mode, const char *servers)
{
    setup->options.disaggregation_mode = mode;
    setup->options.disaggregation_timeout = PATIENCE_MS / 1e3;
    setup->options.prefill_servers = servers;
}

/* Particular cases */

/* A long prompt takes a prefill server 16 steps. */
static Split *start_plain(int32_t prefill_count)
{
    SplitSetup setup = {.prefill_count = prefill_count, .decode_count = 1, .decodes = {setup_plain()}};
    for (int32_t i = 0; i < prefill_count; i++) {
        setup.prefills[i] = setup_plain();
        setup.prefills[i].options.chunked_prefill_size = 128;
        disaggregate(&setup.prefills[i], "prefill", NULL);
    }
    disaggregate(&setup.decodes[0], "decode", SERVER_LISTS[prefill_count]);
    Split *split = split_create(&setup);
    split_run_for(split, 10);
    assert_int_equal(split_totals(split).peers, prefill_count);
    return split;
}

static const Job *submit_long(Split *split, int32_t first_token)
{
    int32_t prompt[LONG_PROMPT_TOKENS] = {first_token};
    JobSpec spec = {.prompt = prompt, .prompt_tokens = LONG_PROMPT_TOKENS, .max_new_tokens = 2};
    return simulation_submit(split_decode(split, 0), &spec);
}

static const Pb__Load *load_of(Simulation *simulation)
{
    return &simulation_observations(simulation)->load;
}

static void pages_stream_while_the_prompt_is_computed(void **state)
{
    (void)state;
    Split *split = start_plain(1);
    submit_long(split, 1);
    split_settle(split);
    assert_int_equal(load_of(split_decode(split, 0))->prompt_tokens_computed, 1);
    assert_int_equal(split_totals(split).fetched_tokens, LONG_PROMPT_TOKENS - 1);
    assert_true(split_totals(split).early_copies >= 10);
    split_destroy(split);
}

static void a_scored_prompt_is_scored_by_the_peer(void **state)
{
    (void)state;
    Split *split = start_plain(2);
    const int32_t prompt[LONG_PROMPT_TOKENS] = {1};
    JobSpec spec = {prompt, LONG_PROMPT_TOKENS, .max_new_tokens = 2, .first_scored_position = 1, .top_count = 2};
    const Job *job = simulation_submit(split_decode(split, 0), &spec);
    split_run_for(split, 8);
    assert_true(job->received.scores.count > 0 && !job->is_finished);
    split_break(split, 0, FAULT_CLOSE, FOR_EVER_MS);
    split_settle(split);
    assert_int_equal(load_of(split_decode(split, 0))->prompt_tokens_computed, 1);
    assert_int_equal(split_totals(split).failures, 1);
    split_destroy(split);
}

static void a_peer_is_chosen_by_load_and_then_by_prefix(void **state)
{
    (void)state;
    Split *split = start_plain(2);
    submit_long(split, 1);
    submit_long(split, 2);
    split_settle(split);
    simulation_control(split_decode(split, 0), PB__CONTROL__KIND__FLUSH_CACHE);
    split_run_for(split, 20);
    submit_long(split, 2);
    submit_long(split, 1);
    split_settle(split);
    for (int32_t i = 0; i < 2; i++)
        assert_int_equal(load_of(split_prefill(split, i))->prompt_tokens_cached, LONG_PROMPT_TOKENS - 1 - 16);
    split_destroy(split);
}

static void a_lost_peer_is_replaced_in_time_and_taken_back(void **state)
{
    (void)state;
    for (Fault fault = 0; fault < FAULT_COUNT; fault++) {
        Split *split = start_plain(2);
        const Job *job = submit_long(split, 1);
        split_run_for(split, 8);
        split_break(split, 0, fault, FOR_EVER_MS);
        split_run_for(split, (fault == FAULT_CLOSE ? 0 : PATIENCE_MS) + 50);
        assert_true(job->is_finished);
        SplitTotals totals = split_totals(split);
        assert_true(totals.failures == 1 && totals.fetches == 1 && totals.local_prefills == 0 && totals.peers == 1);
        assert_true(fault == FAULT_STOP || load_of(split_prefill(split, 0))->used_tokens == 0);

        split_break(split, 0, fault, 0);
        split_run_for(split, 2 * PATIENCE_MS);
        assert_int_equal(split_totals(split).peers, 2);
        split_destroy(split);
    }
}

static void a_peer_whose_step_never_ends_is_given_up(void **state)
{
    (void)state;
    SplitSetup setup = {{setup_plain()}, {setup_plain()}, .prefill_count = 1, .decode_count = 1};
    disaggregate(&setup.prefills[0], "prefill", NULL);
    disaggregate(&setup.decodes[0], "decode", SERVER_LISTS[1]);
    setup.prefills[0].step_ns = NS_PER_MS * 30 * PATIENCE_MS;
    Split *split = split_create(&setup);
    const Job *job = submit_long(split, 1);
    split_run_for(split, 5 * PATIENCE_MS);
    assert_false(job->is_finished);
    split_run_for(split, 2 * PATIENCE_MS);
    assert_true(job->is_finished && split_totals(split).local_prefills == 1);
    split_destroy(split);
}

static void a_cancel_frees_both_sides_at_once(void **state)
{
    (void)state;
    Split *split = start_plain(1);
    const Job *job = submit_long(split, 1);
    split_run_for(split, 5);
    assert_true(load_of(split_prefill(split, 0))->used_tokens > 0);
    simulation_cancel(split_decode(split, 0), job->id);
    split_run_for(split, 6);
    assert_int_equal(load_of(split_prefill(split, 0))->used_tokens + load_of(split_decode(split, 0))->used_tokens, 0);
    assert_true(load_of(split_prefill(split, 0))->prompt_tokens_computed < LONG_PROMPT_TOKENS - 1);
    split_destroy(split);
}

/* Random ones */

typedef struct {
    SplitTotals totals;
    uint64_t adapted_fetches; /* in runs whose servers have adapters, and so on */
    uint64_t updated_fetches;
    uint64_t restarted_fetches;
} Coverage;

static SplitSetup random_split(Random *random)
{
    SplitSetup setup = {.prefill_count = random_between(random, 1, SPLIT_SIDE_MAX), .seed = random->state};
    setup.decode_count = random_between(random, 1, SPLIT_SIDE_MAX);
    setup.delay_ms_max = random_between(random, 0, 4);
    setup.copy_ms_max = random_between(random, 0, random_one_in(random, 3) ? 2 : 30);
    for (int32_t i = 0; i < 2 * SPLIT_SIDE_MAX; i++) {
        bool is_prefill = i < SPLIT_SIDE_MAX;
        Setup *one = is_prefill ? &setup.prefills[i] : &setup.decodes[i - SPLIT_SIDE_MAX];
        *one = traffic_random_setup(random);
        Pb__Capacity *capacity = &one->capacity, *first = &setup.prefills[0].capacity;
        capacity->page_count = 1 + (capacity->page_count - 1) * capacity->page_tokens / first->page_tokens;
        capacity->page_tokens = first->page_tokens;
        capacity->window_tokens = capacity->window_page_count = 0;
        capacity->vocabulary_size = first->vocabulary_size;
        one->options.enable_lora = setup.prefills[0].options.enable_lora;
        bool is_listed = !is_prefill && !random_one_in(random, 3);
        disaggregate(one, is_prefill ? "prefill" : "decode", SERVER_LISTS[is_listed ? setup.prefill_count : 0]);
    }
    return setup;
}

typedef struct {
    Random random;
    SplitSetup setup;
    Split *split;
    FakeSteward stewards[2 * SPLIT_SIDE_MAX]; /* the prefill servers' first */
    int32_t server_count;
    bool has_restarted;
} Trial;

static void start_trial(Trial *trial)
{
    const SplitSetup *setup = &trial->setup;
    trial->setup = random_split(&trial->random);
    trial->split = split_create(setup);
    for (int32_t i = 0; i < setup->prefill_count; i++)
        trial->stewards[trial->server_count++] =
            fake_steward_make(split_prefill(trial->split, i), &setup->prefills[i].options);
    for (int32_t i = 0; i < setup->decode_count; i++)
        trial->stewards[trial->server_count++] =
            fake_steward_make(split_decode(trial->split, i), &setup->decodes[i].options);
}

static void restart_any(Trial *trial)
{
    FakeSteward *steward = &trial->stewards[random_between(&trial->random, 0, trial->server_count - 1)];
    split_restart(trial->split, steward->simulation);
    fake_steward_restore(steward);
    trial->has_restarted = true;
}

static void update_all(Trial *trial)
{
    int32_t weights = 1 - trial->stewards[0].wanted_weights;
    for (int32_t i = 0; i < trial->server_count; i++)
        fake_steward_update(&trial->stewards[i], weights);
}

/* A prefill server has clients of its own too, which compete for its pages. */
static void act(Trial *trial)
{
    Random *random = &trial->random;
    const SplitSetup *setup = &trial->setup;
    int32_t choice = random_between(random, 0, 81);
    int32_t prefill = random_between(random, 0, setup->prefill_count - 1);
    int32_t decode = random_between(random, 0, setup->decode_count - 1);
    JobSpec routed = {.prefill_host = SPLIT_HOST, .prefill_port = SPLIT_FIRST_PORT + prefill};
    bool has_acted = true;
    if (choice < 8)
        split_break(trial->split, prefill, random_between(random, 0, FAULT_COUNT - 1),
                    random_between(random, 0, random_one_in(random, 2) ? 20 : 2 * PATIENCE_MS));
    else if (choice < 32)
        has_acted = false;
    else if (choice < 40)
        has_acted = traffic_act(random, &trial->stewards[prefill], &setup->prefills[prefill], (JobSpec){0});
    else if (choice < 80)
        has_acted = traffic_act(random, &trial->stewards[setup->prefill_count + decode], &setup->decodes[decode],
                                random_one_in(random, 4) ? (JobSpec){0} : routed);
    else
        (choice == 80 ? restart_any : update_all)(trial);
    if (!has_acted)
        split_run_for(trial->split, random_between(random, 0, 20));
    for (int32_t i = 0; i < trial->server_count; i++)
        fake_steward_advance(&trial->stewards[i]);
}

static void wind_down(Trial *trial)
{
    for (int32_t i = 0; i < trial->server_count; i++)
        fake_steward_continue(&trial->stewards[i]);
    for (int32_t i = 0, waited_ms = 0; i < trial->server_count; i++) {
        for (; !fake_steward_advance(&trial->stewards[i]); waited_ms++) {
            EXPECT(waited_ms < WIND_DOWN_MS_MAX, "a change never ends");
            split_run_for(trial->split, 1);
        }
    }
    split_settle(trial->split);
}

static void run_seed(uint64_t seed, Coverage *coverage)
{
    Trial trial = {.random = {mix(seed, 0)}};
    start_trial(&trial);
    for (int32_t actions = random_between(&trial.random, 1, ACTIONS_MAX); actions > 0; actions--)
        act(&trial);
    wind_down(&trial);
    SplitTotals totals = split_totals(trial.split);
    coverage->adapted_fetches += trial.stewards[0].last_adapter ? totals.fetches : 0;
    coverage->updated_fetches += trial.stewards[0].update_count ? totals.fetches : 0;
    coverage->restarted_fetches += trial.has_restarted ? totals.fetches : 0;
    coverage->totals.fetches += totals.fetches;
    coverage->totals.failures += totals.failures;
    coverage->totals.local_prefills += totals.local_prefills;
    coverage->totals.abandoned_copies += totals.abandoned_copies;
    split_destroy(trial.split);
}

static void no_fault_changes_an_answer_or_leaks_a_page(void **state)
{
    Campaign *campaign = *state;
    Coverage coverage = {0};
    for (; campaign->seed < campaign->end_seed; campaign->seed++)
        run_seed(campaign->seed, &coverage);
    campaign_expect(campaign, "fetches", coverage.totals.fetches, 80);
    campaign_expect(campaign, "failed tries", coverage.totals.failures, 35);
    campaign_expect(campaign, "local prefills", coverage.totals.local_prefills, 100);
    campaign_expect(campaign, "abandoned copies", coverage.totals.abandoned_copies, 6);
    campaign_expect(campaign, "fetches beside adapters", coverage.adapted_fetches, 25);
    campaign_expect(campaign, "fetches beside updates", coverage.updated_fetches, 30);
    campaign_expect(campaign, "fetches beside restarts", coverage.restarted_fetches, 35);
}

int main(int count, char **arguments)
{
    log_start("split", LOG_LEVEL_ERROR);
    Campaign campaign = campaign_from_arguments(count, arguments, DEFAULT_SEED_COUNT);
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(pages_stream_while_the_prompt_is_computed),
        cmocka_unit_test(a_scored_prompt_is_scored_by_the_peer),
        cmocka_unit_test(a_peer_is_chosen_by_load_and_then_by_prefix),
        cmocka_unit_test(a_lost_peer_is_replaced_in_time_and_taken_back),
        cmocka_unit_test(a_peer_whose_step_never_ends_is_given_up),
        cmocka_unit_test(a_cancel_frees_both_sides_at_once),
        cmocka_unit_test_prestate_setup_teardown(no_fault_changes_an_answer_or_leaks_a_page, NULL,
                                                 campaign_name_failing_seed, &campaign),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
