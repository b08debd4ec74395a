/* What the scheduler chooses to run, and when. The simulation checks all the while that the outputs are right. */
#include "tests/sim/random.h"
#include "tests/sim/simulation.h"
#include "tests/unit/expect.h"

/* A prompt of `shared_tokens` from the text numbered `text`, and then `own_tokens` that no other prompt has. */
typedef struct {
    uint64_t text;
    int32_t shared_tokens;
    int32_t own_tokens;
    JobSpec spec;
} Order;

static const Job *submit(Simulation *simulation, Order order)
{
    uint64_t id = simulation_observations(simulation)->jobs.count;
    int32_t count = order.shared_tokens + order.own_tokens;
    int32_t *prompt = NEW_ARRAY(int32_t, count);
    for (int32_t i = 0; i < count; i++)
        prompt[i] = (int32_t)(mix(i < order.shared_tokens ? order.text : ~id, (uint64_t)i) % 1000);
    order.spec.prompt = prompt;
    order.spec.prompt_tokens = count;
    order.spec.seed = id;
    const Job *job = simulation_submit(simulation, &order.spec);
    free(prompt);
    return job;
}

#define SUBMIT(simulation, ...) submit(simulation, (Order){__VA_ARGS__})

/* Runs one request alone, and returns how much of it came from the cache. */
static int32_t hit_of(Simulation *simulation, Order order)
{
    order.spec.max_new_tokens = 1;
    const Job *job = submit(simulation, order);
    simulation_settle(simulation);
    return job->cached_tokens;
}

#define HIT_OF(simulation, ...) hit_of(simulation, (Order){__VA_ARGS__})

static void a_lone_request_starts_at_once_and_runs_two_steps_deep(void **state)
{
    (void)state;
    for (uint64_t depth = 1; depth <= 2; depth++) {
        Setup setup = setup_plain();
        setup.options.disable_overlap_schedule = depth == 1;
        Simulation *simulation = simulation_create(&setup);
        const Observations *seen = simulation_observations(simulation);
        SUBMIT(simulation, .own_tokens = 200, .spec.max_new_tokens = 10);
        simulation_settle(simulation);
        assert_int_equal(seen->steps.items[0].issued_ns, 0);
        assert_int_equal(seen->steps.items[0].row_count, 200);
        assert_int_equal(seen->steps.count, 10);
        assert_int_equal(seen->deepest_flight, depth);
        simulation_destroy(simulation);
    }
}

static void a_prefix_that_arrives_many_times_at_once_is_computed_once(void **state)
{
    (void)state;
    Setup setup = setup_plain();
    Simulation *simulation = simulation_create(&setup);
    const Observations *seen = simulation_observations(simulation);
    for (int i = 0; i < 256; i++)
        SUBMIT(simulation, .shared_tokens = 4096, .own_tokens = 64, .spec.max_new_tokens = 6);
    simulation_settle(simulation);
    assert_int_equal(seen->load.prompt_tokens_computed, 4096 + 256 * 64);
    assert_int_equal(seen->steps.items[1].issued_ns, 0);
    assert_int_equal(seen->steps.items[4].decode_count, 256);
    simulation_destroy(simulation);
}

static void followers_take_over_a_prefix_whose_leader_is_cancelled(void **state)
{
    (void)state;
    Setup setup = setup_plain();
    setup.options.chunked_prefill_size = 64;
    Simulation *simulation = simulation_create(&setup);
    const Job *leader = SUBMIT(simulation, .shared_tokens = 640, .spec.max_new_tokens = 4);
    const Job *follower = SUBMIT(simulation, .shared_tokens = 640, .spec.max_new_tokens = 4);
    simulation_run_for(simulation, NS_PER_MS / 2);
    simulation_cancel(simulation, leader->id);
    simulation_settle(simulation);
    assert_int_equal(follower->cached_tokens, 2 * 64);
    assert_int_equal(follower->received.tokens.count, 4);
    simulation_destroy(simulation);
}

static void output_does_not_attach_to_a_promise_that_may_be_withdrawn(void **state)
{
    (void)state;
    Setup setup = setup_plain();
    setup.options.chunked_prefill_size = 1;
    Simulation *simulation = simulation_create(&setup);
    const Job *writer = SUBMIT(simulation, .own_tokens = 1, .spec.max_new_tokens = 200);
    simulation_run_for(simulation, 100 * NS_PER_MS);
    int32_t prompt[64] = {writer->spec.prompt[0]};
    for (size_t i = 1; i < COUNT_OF(prompt); i++)
        prompt[i] = writer->received.tokens.items[i - 1];
    const Job *promiser =
        simulation_submit(simulation, &(JobSpec){.prompt = prompt, .prompt_tokens = COUNT_OF(prompt)});
    simulation_run_for(simulation, 3 * NS_PER_MS);
    simulation_cancel(simulation, writer->id);
    simulation_run_for(simulation, 3 * NS_PER_MS);
    simulation_cancel(simulation, promiser->id);
    simulation_settle(simulation);
    assert_int_equal(simulation_observations(simulation)->load.cached_tokens, 0);
    simulation_destroy(simulation);
}

static void a_prompt_preempted_within_a_page_reports_each_position_once(void **state)
{
    (void)state;
    Setup setup = setup_plain();
    setup.capacity.slot_count = 1;
    setup.options.chunked_prefill_size = 36;
    setup.options.enable_priority_scheduling = true;
    Simulation *simulation = simulation_create(&setup);
    const Job *job = SUBMIT(simulation, .own_tokens = 200,
                            .spec = {.first_scored_position = 1, .hidden_states = PB__SCORING__HIDDEN_STATES__ALL});
    simulation_run_for(simulation, NS_PER_MS / 2);
    SUBMIT(simulation, .own_tokens = 1, .spec.priority = 1);
    simulation_settle(simulation);
    assert_int_equal(job->preemptions, 1);
    assert_int_equal(simulation_observations(simulation)->load.prompt_tokens_computed, 200 + 2 * 36 % 16 + 1);
    simulation_destroy(simulation);
}

static void a_batch_that_just_fits_the_pool_runs_at_once(void **state)
{
    (void)state;
    Setup setup = setup_plain();
    setup.capacity.page_tokens = 64;
    setup.capacity.page_count = 256 * (1024 + 512) / 64 * 105 / 100;
    Simulation *simulation = simulation_create(&setup);
    const Observations *seen = simulation_observations(simulation);
    for (int i = 0; i < 256; i++)
        SUBMIT(simulation, .own_tokens = 1024, .spec.max_new_tokens = 512);
    simulation_settle(simulation);
    assert_int_equal(seen->steps.items[40].decode_count, 256);
    assert_int_equal(seen->load.preemptions, 0);
    simulation_destroy(simulation);
}

static void an_overloaded_pool_stays_busy_without_thrashing(void **state)
{
    (void)state;
    Setup setup = setup_plain();
    setup.capacity.page_count = 1 + 20 * (32 + 224) / 16;
    Simulation *simulation = simulation_create(&setup);
    const Observations *seen = simulation_observations(simulation);
    for (int i = 0; i < 300; i++)
        SUBMIT(simulation, .own_tokens = 32, .spec.max_new_tokens = 224);
    simulation_settle(simulation);
    assert_in_range(seen->load.preemptions, 1, 300 / 8);
    assert_true(seen->steps.count < 300 * 224 / 19); /* 20 fit at their full length */
    simulation_destroy(simulation);
}

static void full_steps_are_whole_tiles_and_streams_ride_in_each(void **state)
{
    (void)state;
    Setup setup = setup_plain();
    setup.options.chunked_prefill_size = 1000;
    Simulation *simulation = simulation_create(&setup);
    const Observations *seen = simulation_observations(simulation);
    for (int i = 0; i < 5; i++)
        SUBMIT(simulation, .own_tokens = 8, .spec.max_new_tokens = 20);
    simulation_run_for(simulation, NS_PER_MS / 2);
    SUBMIT(simulation, .own_tokens = 3000, .spec.max_new_tokens = 1);
    simulation_settle(simulation);
    static const int32_t expected_rows[] = {40, 5, 896, 896, 896, 5 + 3000 - 3 * 891, 5};
    for (size_t i = 0; i < COUNT_OF(expected_rows); i++) {
        assert_int_equal(seen->steps.items[i].row_count, expected_rows[i]);
        assert_int_equal(seen->steps.items[i].decode_count, i ? 5 : 0);
    }
    simulation_destroy(simulation);
}

static void a_long_prompt_holds_up_streams_for_a_tenth_of_a_second(void **state)
{
    (void)state;
    Setup setup = setup_plain();
    setup.step_ns = 0;
    setup.row_ns = 50000;
    Simulation *simulation = simulation_create(&setup);
    const Observations *seen = simulation_observations(simulation);
    SUBMIT(simulation, .own_tokens = 8192, .spec.max_new_tokens = 50);
    simulation_run_for(simulation, 8200 * setup.row_ns);
    SUBMIT(simulation, .own_tokens = 20000, .spec.max_new_tokens = 1);
    simulation_settle(simulation);
    assert_int_equal(seen->steps.items[0].row_count, 8192);
    for (size_t i = 1; i < seen->steps.count; i++)
        assert_true(seen->steps.items[i].row_count * setup.row_ns <= 100 * NS_PER_MS);
    simulation_destroy(simulation);
}

static void a_hit_stops_where_the_request_needs_rows(void **state)
{
    (void)state;
    Setup setup = setup_plain();
    Simulation *simulation = simulation_create(&setup);
    assert_int_equal(HIT_OF(simulation, .shared_tokens = 160), 0);
    assert_int_equal(HIT_OF(simulation, .shared_tokens = 161), 160);
    assert_int_equal(HIT_OF(simulation, .shared_tokens = 160), 144);
    assert_int_equal(HIT_OF(simulation, .shared_tokens = 161, .spec.first_scored_position = 64), 48);
    assert_int_equal(HIT_OF(simulation, .shared_tokens = 161, .spec.first_scored_position = 65), 64);
    assert_int_equal(HIT_OF(simulation, .shared_tokens = 161, .spec.hidden_states = PB__SCORING__HIDDEN_STATES__ALL),
                     0);
    assert_int_equal(HIT_OF(simulation, .shared_tokens = 161, .spec.salt = 1), 0);
    assert_int_equal(HIT_OF(simulation, .shared_tokens = 161, .spec.salt = 1), 160);
    simulation_destroy(simulation);
}

static void the_least_recently_used_prefix_is_evicted_from_its_end(void **state)
{
    (void)state;
    Setup setup = setup_plain();
    setup.capacity.page_count = 1 + 11;
    Simulation *simulation = simulation_create(&setup);
    HIT_OF(simulation, .text = 1, .shared_tokens = 65);
    HIT_OF(simulation, .text = 2, .shared_tokens = 65);
    assert_int_equal(HIT_OF(simulation, .text = 1, .shared_tokens = 65), 64);
    HIT_OF(simulation, .text = 3, .shared_tokens = 65);
    assert_int_equal(HIT_OF(simulation, .text = 1, .shared_tokens = 65), 64);
    assert_int_equal(HIT_OF(simulation, .text = 2, .shared_tokens = 65), 32);
    simulation_destroy(simulation);
}

static void a_flush_is_refused_under_way_and_granted_right_after_a_finish(void **state)
{
    (void)state;
    Setup setup = setup_plain();
    Simulation *simulation = simulation_create(&setup);
    const Observations *seen = simulation_observations(simulation);
    const Job *job = SUBMIT(simulation, .shared_tokens = 100, .spec.max_new_tokens = 100);
    simulation_control(simulation, PB__CONTROL__KIND__FLUSH_CACHE);
    simulation_run_for(simulation, 5 * NS_PER_MS);
    assert_int_equal(seen->controls_refused, 1);

    simulation_cancel(simulation, job->id);
    simulation_control(simulation, PB__CONTROL__KIND__FLUSH_CACHE);
    assert_int_equal(HIT_OF(simulation, .shared_tokens = 100), 0);
    assert_int_equal(seen->controls_granted, 1);
    simulation_destroy(simulation);
}

static void the_policy_decides_between_the_oldest_and_the_longest_hit(void **state)
{
    (void)state;
    for (int by_hit = 0; by_hit <= 1; by_hit++) {
        Setup setup = setup_plain();
        setup.capacity.slot_count = 1;
        setup.options.schedule_policy = by_hit ? "lpm" : "fcfs";
        Simulation *simulation = simulation_create(&setup);
        HIT_OF(simulation, .shared_tokens = 100);
        const Job *cold = SUBMIT(simulation, .own_tokens = 100, .spec.max_new_tokens = 2);
        const Job *warm = SUBMIT(simulation, .shared_tokens = 100, .spec.max_new_tokens = 2);
        simulation_settle(simulation);
        assert_int_equal(warm->finish_step < cold->finish_step, by_hit);
        simulation_destroy(simulation);
    }
}

static void a_higher_priority_pushes_out_a_lower_one(void **state)
{
    (void)state;
    static const struct {
        bool enabled;
        bool low_first;
        int64_t priority;
        bool preempts;
    } cases[] = {{true, false, 1, true},
                 {true, false, 0, false},
                 {true, true, 1, false},
                 {true, true, -1, true},
                 {false, false, 1, false}};
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        Setup setup = setup_plain();
        setup.capacity.slot_count = 1;
        setup.options.enable_priority_scheduling = cases[i].enabled;
        setup.options.schedule_low_priority_values_first = cases[i].low_first;
        Simulation *simulation = simulation_create(&setup);
        const Job *first = SUBMIT(simulation, .own_tokens = 10, .spec.max_new_tokens = 50);
        simulation_run_for(simulation, 5 * NS_PER_MS);
        const Job *second =
            SUBMIT(simulation, .own_tokens = 10, .spec = {.max_new_tokens = 5, .priority = cases[i].priority});
        simulation_settle(simulation);
        assert_int_equal(first->preemptions, cases[i].preempts);
        assert_int_equal(second->finish_step < first->finish_step, cases[i].preempts);
        simulation_destroy(simulation);
    }
}

static void a_higher_priority_does_not_wait_for_a_long_prompt(void **state)
{
    (void)state;
    Setup setup = setup_plain();
    setup.options.chunked_prefill_size = 128;
    setup.options.enable_priority_scheduling = true;
    Simulation *simulation = simulation_create(&setup);
    const Job *slow = SUBMIT(simulation, .own_tokens = 100 * 128);
    simulation_run_for(simulation, NS_PER_MS / 2);
    const Job *urgent = SUBMIT(simulation, .own_tokens = 10, .spec.priority = 1);
    simulation_settle(simulation);
    assert_int_equal(urgent->finish_step, 3);
    assert_int_equal(slow->preemptions, 0);
    simulation_destroy(simulation);
}

static void a_full_queue_turns_away_only_what_cannot_start_or_wait(void **state)
{
    (void)state;
    Setup setup = setup_plain();
    setup.capacity.slot_count = 3;
    setup.options.max_queued_requests = 2;
    Simulation *simulation = simulation_create(&setup);
    for (int i = 0; i < 8; i++)
        SUBMIT(simulation, .own_tokens = 10, .spec.max_new_tokens = 10);
    simulation_settle(simulation);
    for (int id = 0; id < 8; id++)
        assert_int_equal(simulation_observations(simulation)->jobs.items[id]->received.reason,
                         id < 3 + 2 ? PB__FINISH__REASON__LENGTH : PB__FINISH__REASON__QUEUE_FULL);
    simulation_destroy(simulation);
}

static void a_slow_grammar_holds_up_nobody_else(void **state)
{
    (void)state;
    Setup setup = setup_plain();
    setup.rank_count = SIMULATED_RANKS_MAX;
    setup.errand_ns_max = NS_PER_SECOND;
    Simulation *simulation = simulation_create(&setup);
    const Job *bound = SUBMIT(simulation, .own_tokens = 10, .spec = {.max_new_tokens = 5, .grammar = GRAMMAR_GOOD});
    const Job *plain = SUBMIT(simulation, .own_tokens = 10, .spec.max_new_tokens = 5);
    simulation_run_for(simulation, 6 * NS_PER_MS);
    assert_true(plain->is_finished && !bound->output_count);
    simulation_destroy(simulation);
}

static Setup setup_with_shards(void)
{
    Setup setup = setup_plain();
    setup.rank_count = setup.options.dp_size = 4;
    setup.options.enable_dp_attention = true;
    return setup;
}

static void shards_idle_prefill_and_decode_in_one_step(void **state)
{
    (void)state;
    Setup setup = setup_with_shards();
    Simulation *simulation = simulation_create(&setup);
    const Observations *seen = simulation_observations(simulation);
    SUBMIT(simulation, .own_tokens = 10, .spec = {.max_new_tokens = 20, .shard = 1});
    simulation_run_for(simulation, 5 * NS_PER_MS);
    size_t next = seen->steps.count;
    SUBMIT(simulation, .own_tokens = 300, .spec = {.max_new_tokens = 1, .shard = 3});
    simulation_settle(simulation);

    StepRecord step = seen->steps.items[next];
    assert_true(step.idle_shards == 2 && step.decode_count == 1 && step.row_count == 301);
    assert_int_equal(seen->steps.count, 20);
    assert_int_equal(seen->shard_loads[1].tokens_generated, 20);
    assert_int_equal(seen->shard_loads[3].tokens_generated, 1);
    simulation_destroy(simulation);
}

static void each_shard_has_a_prefix_cache_of_its_own(void **state)
{
    (void)state;
    Setup setup = setup_with_shards();
    Simulation *simulation = simulation_create(&setup);
    assert_int_equal(HIT_OF(simulation, .shared_tokens = 40, .spec.shard = 2), 0);
    assert_int_equal(HIT_OF(simulation, .shared_tokens = 40, .spec.shard = 0), 0);
    assert_int_equal(HIT_OF(simulation, .shared_tokens = 40, .spec.shard = 2), 32);
    simulation_destroy(simulation);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_lone_request_starts_at_once_and_runs_two_steps_deep),
        cmocka_unit_test(a_prefix_that_arrives_many_times_at_once_is_computed_once),
        cmocka_unit_test(followers_take_over_a_prefix_whose_leader_is_cancelled),
        cmocka_unit_test(output_does_not_attach_to_a_promise_that_may_be_withdrawn),
        cmocka_unit_test(a_prompt_preempted_within_a_page_reports_each_position_once),
        cmocka_unit_test(a_batch_that_just_fits_the_pool_runs_at_once),
        cmocka_unit_test(an_overloaded_pool_stays_busy_without_thrashing),
        cmocka_unit_test(full_steps_are_whole_tiles_and_streams_ride_in_each),
        cmocka_unit_test(a_long_prompt_holds_up_streams_for_a_tenth_of_a_second),
        cmocka_unit_test(a_hit_stops_where_the_request_needs_rows),
        cmocka_unit_test(the_least_recently_used_prefix_is_evicted_from_its_end),
        cmocka_unit_test(a_flush_is_refused_under_way_and_granted_right_after_a_finish),
        cmocka_unit_test(the_policy_decides_between_the_oldest_and_the_longest_hit),
        cmocka_unit_test(a_higher_priority_pushes_out_a_lower_one),
        cmocka_unit_test(a_higher_priority_does_not_wait_for_a_long_prompt),
        cmocka_unit_test(a_full_queue_turns_away_only_what_cannot_start_or_wait),
        cmocka_unit_test(a_slow_grammar_holds_up_nobody_else),
        cmocka_unit_test(shards_idle_prefill_and_decode_in_one_step),
        cmocka_unit_test(each_shard_has_a_prefix_cache_of_its_own),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
