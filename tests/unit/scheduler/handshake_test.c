#include "scheduler_proc/handshake.h"

#include "tests/unit/expect.h"
#include "tests/unit/scheduler/messages.h"

enum {
    RANK_COUNT = 3,
    TIMEOUT_SECONDS = 10,
};

typedef struct {
    Handshake handshake;
    Arena arena;
    Error error;
} Fixture;

static int set_up(void **state)
{
    Fixture *f = *state = calloc(1, sizeof *f);
    f->handshake = handshake_begin(RANK_COUNT, TIMEOUT_SECONDS, 0);
    return 0;
}

static int tear_down(void **state)
{
    Fixture *f = *state;
    handshake_release(&f->handshake);
    arena_release(&f->arena);
    free(f);
    return 0;
}

static void expect_error(const Fixture *f, bool ok, const char *cause)
{
    EXPECT(!ok && strstr(f->error.message, cause), "expected \"%s\", got \"%s\"", cause, f->error.message);
}

static void greet(Fixture *f, int32_t rank, int32_t page_count)
{
    Pb__FromWorker *message = make_hello(&f->arena, rank, RANK_COUNT);
    message->hello->capacity->page_count = page_count;
    assert_true(handshake_take(&f->handshake, rank, message, 0, &f->error));
}

static void the_ranks_take_the_smallest_pool(void **state)
{
    Fixture *f = *state;
    greet(f, 2, 30);
    greet(f, 0, 20);
    assert_int_equal(f->handshake.stage, HANDSHAKE_GREETING);
    greet(f, 1, 40);
    assert_int_equal(f->handshake.agreed->capacity->page_count, 20);
    for (int32_t rank = 0; rank < RANK_COUNT; rank++) {
        assert_int_equal(f->handshake.stage, HANDSHAKE_LOADING);
        assert_true(handshake_take(&f->handshake, rank, make_started(&f->arena), 0, &f->error));
    }
    assert_int_equal(f->handshake.stage, HANDSHAKE_COMPLETE);
}

static void missing_ranks_are_named_at_the_deadline(void **state)
{
    Fixture *f = *state;
    int64_t timeout_ns = TIMEOUT_SECONDS * NS_PER_SECOND;
    greet(f, 1, 32);
    assert_true(handshake_check_deadline(&f->handshake, timeout_ns - 1, &f->error));
    expect_error(f, handshake_check_deadline(&f->handshake, timeout_ns, &f->error), "ranks 0, 2 did not connect");

    greet(f, 0, 32);
    greet(f, 2, 32);
    assert_true(handshake_check_deadline(&f->handshake, 100 * timeout_ns, &f->error));
    for (int32_t rank = 0; rank < 2; rank++)
        assert_true(handshake_take(&f->handshake, rank, make_started(&f->arena), 100 * timeout_ns, &f->error));
    expect_error(f, handshake_check_deadline(&f->handshake, 101 * timeout_ns, &f->error), "rank 2 did not finish");
}

static void many_missing_ranks_are_counted(void **state)
{
    (void)state;
    RankSet set = {0};
    for (int32_t rank = 0; rank < 200; rank++)
        rank_set_add(&set, rank);
    assert_non_null(strstr(rank_set_name_missing(&set, RANKS_MAX).text, "214, 215 and 40 more"));
}

/* Rank 0 greets well, and then rank 1 with the change. */
#define EXPECT_REFUSED(f, change, cause)                                         \
    do {                                                                         \
        Pb__FromWorker *message = make_hello(&(f)->arena, 1, RANK_COUNT);        \
        message->change; /* NOLINT(bugprone-macro-parentheses): an assignment */ \
        expect_refused(f, message, cause);                                       \
    } while (0)

static void expect_refused(Fixture *f, const Pb__FromWorker *message, const char *cause)
{
    handshake_release(&f->handshake);
    f->handshake = handshake_begin(RANK_COUNT, TIMEOUT_SECONDS, 0);
    greet(f, 0, 32);
    expect_error(f, handshake_take(&f->handshake, 1, message, 0, &f->error), cause);
}

static void a_differing_field_is_named_with_both_values(void **state)
{
    Fixture *f = *state;
    EXPECT_REFUSED(f, hello->capacity->dtype = "float16", "dtype: rank 0 has bfloat16, and rank 1 has float16");
    EXPECT_REFUSED(f, hello->capacity->page_tokens = 8, "page_size: rank 0 has 4, and rank 1 has 8");
    EXPECT_REFUSED(f, hello->capacity->step_tokens = 32, "chunked_prefill_size");
    EXPECT_REFUSED(f, hello->capacity->settings_digest = 1, "config.json");
    EXPECT_REFUSED(f, hello->model_digest = 1, "the model");
    EXPECT_REFUSED(f, hello->build->protocol = 0, "rank 1 runs Sluice");
    EXPECT_REFUSED(f, hello->rank = 0, "takes itself for rank 0");
    EXPECT_REFUSED(f, hello->rank_count = 2, "--tp-size");
    EXPECT_REFUSED(f, hello->capacity->page_count = 1, "cannot hold a request");
    EXPECT_REFUSED(f, hello = NULL, "out of turn");
}

#define TEST(name) cmocka_unit_test_setup_teardown(name, set_up, tear_down)

int main(void)
{
    const struct CMUnitTest tests[] = {
        TEST(the_ranks_take_the_smallest_pool),
        TEST(missing_ranks_are_named_at_the_deadline),
        TEST(many_missing_ranks_are_counted),
        TEST(a_differing_field_is_named_with_both_values),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
