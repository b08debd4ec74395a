/* Peers that send what they should not. A bad request ends alone; a bad rank ends the instance, and is named. */
#include <math.h>

#include "common/limits.h"
#include "proto/message.h"
#include "scheduler_proc/scheduler.h"
#include "tests/unit/expect.h"
#include "tests/unit/scheduler/messages.h"

enum {
    RANK_COUNT = 2,
};

typedef struct {
    Options options;
    Scheduler *scheduler;
    Pb__ToWorker *to_workers; /* the latest of each */
    Pb__FromScheduler *to_front;
    Arena arena;
    Error error;
} Fixture;

static void keep_for_workers(void *context, RankRange ranks, const Pb__ToWorker *message)
{
    assert_int_equal(ranks.count, RANK_COUNT);
    Fixture *f = context;
    f->to_workers = message_copy(&f->arena, &message->base);
}

static void keep_for_front(void *context, const Pb__FromScheduler *message)
{
    Fixture *f = context;
    f->to_front = message_copy(&f->arena, &message->base);
}

static void restart(Fixture *f)
{
    scheduler_destroy(f->scheduler);
    f->scheduler = scheduler_create(&f->options, make_hello(&f->arena, 0, RANK_COUNT)->hello->capacity, RANK_COUNT,
                                    (SchedulerOutlet){f, keep_for_workers, keep_for_front});
}

static int set_up(void **state)
{
    Fixture *f = *state = calloc(1, sizeof *f);
    options_set_defaults(&f->options);
    f->options.watchdog_timeout = 5;
    restart(f);
    return 0;
}

static int tear_down(void **state)
{
    Fixture *f = *state;
    scheduler_destroy(f->scheduler);
    arena_release(&f->arena);
    free(f);
    return 0;
}

static bool from_front(Fixture *f, const Pb__ToScheduler *message)
{
    return scheduler_take_from_front(f->scheduler, message, 0, &f->error) &&
           scheduler_advance(f->scheduler, 0, &f->error);
}

static bool from_rank(Fixture *f, int32_t rank, const Pb__FromWorker *message)
{
    return scheduler_take_from_worker(f->scheduler, rank, message, 0, &f->error) &&
           scheduler_advance(f->scheduler, 0, &f->error);
}

static void expect_error(const Fixture *f, bool ok, const char *cause)
{
    EXPECT(!ok && strstr(f->error.message, cause), "expected \"%s\", got \"%s\"", cause, f->error.message);
}

static void expect_refusal(Fixture *f, const Pb__ToScheduler *message, const char *cause)
{
    assert_true(from_front(f, message));
    assert_null(f->to_workers);
    const Pb__Finish *finish = f->to_front->outputs[0]->finish;
    assert_int_equal(finish->reason, PB__FINISH__REASON__REFUSED);
    EXPECT(strstr(finish->message, cause), "expected \"%s\", got \"%s\"", cause, finish->message);
}

#define EXPECT_REFUSED(f, cause, ...)                           \
    do {                                                        \
        Pb__ToScheduler *message = make_submit(&(f)->arena, 1); \
        Pb__Submit *submit = message->submits[0];               \
        __VA_ARGS__;                                            \
        expect_refusal(f, message, cause);                      \
    } while (0)

static void a_bad_request_is_refused_with_its_cause(void **state)
{
    Fixture *f = *state;
    int32_t outside = TEST_VOCABULARY_SIZE;
    float bias = 1;
    EXPECT_REFUSED(f, "no tokens", submit->n_prompt = 0);
    EXPECT_REFUSED(f, "token -1", submit->prompt[2] = -1);
    EXPECT_REFUSED(f, "token 100", submit->prompt[0] = outside);
    EXPECT_REFUSED(f, "max_new_tokens is -1", submit->max_new_tokens = -1);
    EXPECT_REFUSED(f, "(3 tokens) and max_new_tokens (62)", submit->max_new_tokens = TEST_CONTEXT_TOKENS - 2);
    EXPECT_REFUSED(f, "the 64 tokens", submit->max_new_tokens = INT32_MAX);
    EXPECT_REFUSED(f, "temperature", submit->sampling->temperature = NAN);
    EXPECT_REFUSED(f, "top_p", submit->sampling->top_p = 2);
    EXPECT_REFUSED(f, "1 tokens and 0 values", submit->sampling->n_bias_tokens = 1);
    EXPECT_REFUSED(f, "logit_bias holds token 100", submit->sampling->bias_tokens = &outside,
                   submit->sampling->bias_values = &bias,
                   submit->sampling->n_bias_tokens = submit->sampling->n_bias_values = 1);
    EXPECT_REFUSED(f, "top_logprobs_num", submit->scoring->top_count = TOP_LOGPROBS_MAX + 1);
    EXPECT_REFUSED(f, "first scored position", submit->scoring->has_prompt_start = true);
    EXPECT_REFUSED(f, "token_ids_logprob", submit->scoring->chosen_tokens = &outside,
                   submit->scoring->n_chosen_tokens = 1);

    Pb__ToScheduler *longest = make_submit(&f->arena, 1);
    longest->submits[0]->max_new_tokens = TEST_CONTEXT_TOKENS - 3;
    assert_true(from_front(f, longest));
    assert_non_null(f->to_workers);
    expect_error(f, from_front(f, longest), "id 1 twice");
}

static void expect_malformed(Fixture *f, const Pb__FromWorker *message, const char *cause)
{
    restart(f);
    assert_true(from_front(f, make_submit(&f->arena, 1)));
    expect_error(f, from_rank(f, 0, message), cause);
}

static void a_malformed_result_is_not_trusted(void **state)
{
    Fixture *f = *state;
    expect_malformed(f, make_result(&f->arena, 2, 7), "Rank 0 reported step 2");
    expect_malformed(f, make_result(&f->arena, 0, TEST_VOCABULARY_SIZE), "outside the vocabulary");
    expect_malformed(f, make_started(&f->arena), "handshake again");
    Pb__FromWorker *done = make_done(&f->arena, true, NULL);
    expect_malformed(f, done, "profiling command that it was not given");
    done->done[0]->has_grammar_id = done->done[0]->grammar_id = 1;
    expect_malformed(f, done, "grammar 1");

    Pb__FromWorker *message = make_result(&f->arena, 0, 7);
    Pb__StepResult *result = message->step_result;
    result->n_tokens = 0;
    expect_malformed(f, message, "0 tokens, not 1");

    Pb__SequenceResult extra = PB__SEQUENCE_RESULT__INIT;
    result->sequences = (Pb__SequenceResult *[]){&extra};
    result->n_sequences = result->n_tokens = extra.sequence = 1;
    expect_malformed(f, message, "not the step's");

    Pb__HiddenStates states = PB__HIDDEN_STATES__INIT;
    states.first_position = 3;
    extra.sequence = 0;
    extra.hidden_states = &states;
    expect_malformed(f, message, "hidden states of sequence 0");

    Pb__Scores scores = PB__SCORES__INIT;
    scores.first_position = 3;
    scores.n_logprobs = 2;
    extra.scores = &scores;
    expect_malformed(f, message, "scores of sequence 0");
}

static void no_token_is_sent_until_the_ranks_agree(void **state)
{
    Fixture *f = *state;
    assert_true(from_front(f, make_submit(&f->arena, 1)) && from_rank(f, 0, make_result(&f->arena, 0, 7)));
    assert_int_equal(f->to_front->n_outputs, 0);
    assert_true(from_rank(f, 1, make_result(&f->arena, 0, 7)));
    assert_int_equal(f->to_front->outputs[0]->tokens[0], 7);

    assert_true(from_rank(f, 1, make_result(&f->arena, 1, 8)));
    expect_error(f, from_rank(f, 1, make_result(&f->arena, 1, 8)), "Rank 1 reported step 1");
    expect_error(f, from_rank(f, 0, make_result(&f->arena, 1, 9)), "Ranks 1 and 0 drew different tokens in step 1");
}

static void the_watchdog_names_the_rank_and_the_step(void **state)
{
    Fixture *f = *state;
    assert_int_equal(scheduler_deadline_ns(f->scheduler), NO_DEADLINE);
    assert_true(from_front(f, make_submit(&f->arena, 1)));
    for (int32_t rank = 0; rank < RANK_COUNT; rank++)
        assert_true(
            scheduler_take_from_worker(f->scheduler, rank, make_result(&f->arena, 0, 7), 4 * NS_PER_SECOND, &f->error));
    assert_true(from_rank(f, 0, make_result(&f->arena, 1, 8)));

    /* The time that step 1 spent behind step 0 does not count against it. */
    assert_int_equal(scheduler_deadline_ns(f->scheduler), 9 * NS_PER_SECOND);
    assert_true(scheduler_advance(f->scheduler, 9 * NS_PER_SECOND - 1, &f->error));
    expect_error(f, scheduler_advance(f->scheduler, 9 * NS_PER_SECOND, &f->error), "Step 1 stalled: rank 1 did not");
}

static void give_order(Fixture *f, Pb__Upkeep__Kind kind)
{
    Pb__Upkeep order = PB__UPKEEP__INIT;
    order.kind = kind;
    Pb__ToScheduler *message = make_control(&f->arena, PB__CONTROL__KIND__UPKEEP);
    message->controls[0]->upkeep = &order;
    assert_true(from_front(f, message));
}

static bool answer_order(Fixture *f, int32_t rank, char *refusal)
{
    Pb__UpkeepDone done = PB__UPKEEP_DONE__INIT;
    done.refusal = refusal;
    Pb__FromWorker message = PB__FROM_WORKER__INIT;
    message.upkeep_done = &done;
    return from_rank(f, rank, &message);
}

static void one_rank_can_refuse_to_stage_but_not_stall_an_update(void **state)
{
    Fixture *f = *state;
    give_order(f, PB__UPKEEP__KIND__STAGE_WEIGHTS);
    assert_int_equal(scheduler_deadline_ns(f->scheduler), (5 + (int64_t)f->options.dist_timeout) * NS_PER_SECOND);
    assert_true(answer_order(f, 1, "A shard is cut short.") && !f->to_front && answer_order(f, 0, NULL));
    assert_string_equal(f->to_front->control_results[0]->message, "Rank 1: A shard is cut short.");
    expect_error(f, answer_order(f, 0, NULL), "Rank 0 answered an order that it was not given");

    give_order(f, PB__UPKEEP__KIND__STAGE_WEIGHTS);
    assert_true(answer_order(f, 0, NULL) && answer_order(f, 1, NULL));
    give_order(f, PB__UPKEEP__KIND__COMMIT_WEIGHTS);
    assert_true(answer_order(f, 0, NULL));
    assert_int_equal(scheduler_deadline_ns(f->scheduler), 5 * NS_PER_SECOND);
    expect_error(f, scheduler_advance(f->scheduler, 5 * NS_PER_SECOND, &f->error), "rank 1 did not answer");
}

static void one_ranks_failure_to_profile_is_the_answer(void **state)
{
    Fixture *f = *state;
    assert_true(from_front(f, make_control(&f->arena, PB__CONTROL__KIND__PROFILE)));
    assert_non_null(f->to_workers->profile);
    assert_true(from_rank(f, 1, make_done(&f->arena, false, "The disk is full.")));
    assert_null(f->to_front);
    assert_true(from_rank(f, 0, make_done(&f->arena, true, NULL)));
    assert_false(f->to_front->control_results[0]->ok);
    assert_string_equal(f->to_front->control_results[0]->message, "The disk is full.");
}

#define TEST(name) cmocka_unit_test_setup_teardown(name, set_up, tear_down)

int main(void)
{
    const struct CMUnitTest tests[] = {
        TEST(a_bad_request_is_refused_with_its_cause),    TEST(a_malformed_result_is_not_trusted),
        TEST(no_token_is_sent_until_the_ranks_agree),     TEST(the_watchdog_names_the_rank_and_the_step),
        TEST(one_ranks_failure_to_profile_is_the_answer), TEST(one_rank_can_refuse_to_stage_but_not_stall_an_update),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
