/* The whole process on a thread, between real links. The test plays the tokenizer process and one rank. */
#include "scheduler_proc/scheduler_proc.h"

#include <pthread.h>
#include <unistd.h>

#include "common/clock.h"
#include "proto/folding.h"
#include "proto/link.h"
#include "tests/unit/expect.h"
#include "tests/unit/scheduler/messages.h"

typedef struct {
    Options options;
    Topology topology;
    pthread_t thread;
    bool ok;
    Error outcome;
    Link *front;
    Link *worker;
    Arena arena;
    Error error;
} Fixture;

static int set_up(void **state)
{
    Fixture *f = *state = calloc(1, sizeof *f);
    options_set_defaults(&f->options);
    f->topology = (Topology){
        .rank_count = 1,
        .front = {arena_format(&f->arena, "ipc://@sluice-front-test-%d", getpid()), -1, NULL},
        .workers = {arena_format(&f->arena, "ipc://@sluice-workers-test-%d", getpid()), -1, NULL},
    };
    f->front = link_bind(&f->topology.front, 1, &f->error);
    f->worker = link_connect(&f->topology.workers, 0, &f->error);
    return !f->front || !f->worker;
}

static int tear_down(void **state)
{
    Fixture *f = *state;
    link_close(f->front);
    link_close(f->worker);
    arena_release(&f->arena);
    free(f);
    return 0;
}

static void *run(void *argument)
{
    Fixture *f = argument;
    f->ok = scheduler_proc_run(&f->options, &f->topology, &f->outcome);
    return NULL;
}

static void *await(Fixture *f, Link *link, const ProtobufCMessageDescriptor *type)
{
    ProtobufCMessage *message = NULL;
    EXPECT(link_wait(&link, 1, -1, 30 * NS_PER_SECOND) &&
               link_receive(link, type, &f->arena, &message, NULL, &f->error) == LINK_RECEIVED,
           "no %s came", type->short_name);
    return message;
}

static Pb__ToWorker *await_order(Fixture *f)
{
    return await(f, f->worker, &pb__to_worker__descriptor);
}

static Pb__FromScheduler *await_report(Fixture *f)
{
    Pb__FromScheduler *report = await(f, f->front, &pb__from_scheduler__descriptor);
    assert_true(outputs_unfold(report, &f->arena, &f->error));
    return report;
}

static void send_as_worker(Fixture *f, const Pb__FromWorker *message)
{
    assert_true(link_send(f->worker, LINK_BINDER, &message->base, &f->error));
}

static void send_as_front(Fixture *f, const Pb__ToScheduler *message)
{
    assert_true(link_send(f->front, 0, &message->base, &f->error));
}

static void start(Fixture *f)
{
    assert_int_equal(pthread_create(&f->thread, NULL, run, f), 0);
    send_as_worker(f, make_hello(&f->arena, 0, 1));
    assert_int_equal(await_order(f)->start->page_count, 32);
    send_as_worker(f, make_started(&f->arena));
    assert_int_equal(await_report(f)->ready->request_tokens_max, TEST_CONTEXT_TOKENS);
}

static void expect_failure(Fixture *f, const char *cause)
{
    pthread_join(f->thread, NULL);
    EXPECT(!f->ok && strstr(f->outcome.message, cause), "%s", f->outcome.message);
}

static void it_serves_past_a_stranger_and_shuts_down(void **state)
{
    Fixture *f = *state;
    start(f);
    Link *stranger = link_connect(&f->topology.workers, 0, &f->error);
    assert_true(link_send(stranger, LINK_BINDER, &make_result(&f->arena, 0, 99)->base, &f->error));
    link_close(stranger);

    send_as_front(f, make_submit(&f->arena, 5));
    assert_int_equal(await_report(f)->loads[0]->running_requests, 1);
    for (int32_t step = 0; step < 2; step++) {
        assert_int_equal(await_order(f)->step->number, step);
        send_as_worker(f, make_result(&f->arena, (uint64_t)step, 40 + step));
        const Pb__Output *output = await_report(f)->outputs[0];
        assert_int_equal(output->tokens[0], 40 + step);
        assert_int_equal(output->finish != NULL, step == 1);
    }
    send_as_front(f, make_control(&f->arena, PB__CONTROL__KIND__SHUT_DOWN));
    assert_true(await_order(f)->shut_down);
    pthread_join(f->thread, NULL);
    assert_true(f->ok);
}

static void a_missing_rank_ends_it(void **state)
{
    Fixture *f = *state;
    f->options.dist_timeout = 0.05;
    assert_int_equal(pthread_create(&f->thread, NULL, run, f), 0);
    expect_failure(f, "rank 0 did not connect");
}

static void a_stalled_step_ends_it(void **state)
{
    Fixture *f = *state;
    f->options.watchdog_timeout = 0.05;
    start(f);
    send_as_front(f, make_submit(&f->arena, 5));
    expect_failure(f, "Step 0 stalled: rank 0");
}

static void garbage_from_a_rank_ends_it(void **state)
{
    Fixture *f = *state;
    start(f);
    assert_true(link_send_bytes(f->worker, LINK_BINDER, "\xff\xff", 2, &f->error));
    expect_failure(f, "not a valid FromWorker");
}

static void a_broken_link_to_the_front_ends_it(void **state)
{
    Fixture *f = *state;
    start(f);
    link_close(f->front);
    f->front = NULL;
    Pb__FromWorker nothing = PB__FROM_WORKER__INIT;
    for (int64_t start_ns = clock_now_ns(); pthread_tryjoin_np(f->thread, NULL) != 0; usleep(10000)) {
        assert_true(clock_seconds_since(start_ns) < 30);
        send_as_worker(f, &nothing);
    }
    EXPECT(!f->ok && strstr(f->outcome.message, "tokenizer process"), "%s", f->outcome.message);
}

#define TEST(name) cmocka_unit_test_setup_teardown(name, set_up, tear_down)

int main(void)
{
    const struct CMUnitTest tests[] = {
        TEST(it_serves_past_a_stranger_and_shuts_down),
        TEST(a_missing_rank_ends_it),
        TEST(a_stalled_step_ends_it),
        TEST(garbage_from_a_rank_ends_it),
        TEST(a_broken_link_to_the_front_ends_it),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
