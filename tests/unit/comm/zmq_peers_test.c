#include "tp_worker/comm/zmq_peers.h"

#include <pthread.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

#include "tests/unit/expect.h"

enum {
    RANK_COUNT = 4,
    VALUE_COUNT = 5000,
};

/* cmocka is not for threads, so each rank only records what happened to it. */
typedef struct Rank {
    int32_t number;
    double timeout_seconds;
    bool (*work)(struct Rank *rank, Peers *peers);
    pthread_t thread;
    bool ok;
    Error error;
    int32_t gathered[RANK_COUNT][2];
    float sums[VALUE_COUNT];
} Rank;

static void *run_rank(void *argument)
{
    Rank *rank = argument;
    char endpoint[64];
    snprintf(endpoint, sizeof endpoint, "ipc://@sluice-peers-test-%d", getpid());
    Topology topology = {.rank = rank->number, .rank_count = RANK_COUNT, .peers = {endpoint, -1, NULL}};
    Peers *peers = zmq_peers_create(&topology, rank->timeout_seconds, &rank->error);
    if (peers) {
        rank->ok = rank->work(rank, peers);
        peers->destroy(peers);
    }
    return NULL;
}

static void run_ranks(Rank *ranks, int32_t count, double timeout_seconds, bool (*work)(Rank *, Peers *))
{
    for (int32_t i = count - 1; i >= 0; i--) {
        ranks[i] = (Rank){.number = i, .timeout_seconds = timeout_seconds, .work = work};
        assert_int_equal(pthread_create(&ranks[i].thread, NULL, run_rank, &ranks[i]), 0);
    }
    for (int32_t i = 0; i < count; i++)
        pthread_join(ranks[i].thread, NULL);
}

static void expect_failure(const Rank *rank, const char *cause)
{
    EXPECT(!rank->ok && strstr(rank->error.message, cause), "rank %d: %s", rank->number, rank->error.message);
}

/* Of sizes so different that their sum depends on the order. */
static float share_of(int32_t rank, int32_t index)
{
    static const float scales[RANK_COUNT] = {1e8F, 1.0F, -1e8F, 0.1F};
    return scales[rank] * (float)(index + 1);
}

static bool reduce(Rank *rank, Peers *peers, int32_t count)
{
    for (int32_t i = 0; i < count; i++)
        rank->sums[i] = share_of(rank->number, i);
    return peers->all_reduce(peers, rank->sums, (size_t)count, &rank->error);
}

static bool gather_and_reduce(Rank *rank, Peers *peers)
{
    for (int32_t round = 0; round < 20; round++)
        if (!peers->all_gather(peers, (int32_t[]){rank->number, round}, sizeof rank->gathered[0], rank->gathered,
                               &rank->error) ||
            !reduce(rank, peers, 0) || !reduce(rank, peers, VALUE_COUNT))
            return false;
    return true;
}

static void every_rank_gets_the_result_in_rank_order(void **state)
{
    (void)state;
    Rank ranks[RANK_COUNT];
    run_ranks(ranks, RANK_COUNT, 60, gather_and_reduce);
    float sums[VALUE_COUNT] = {0};
    for (int32_t rank = 0; rank < RANK_COUNT; rank++)
        for (int32_t i = 0; i < VALUE_COUNT; i++)
            sums[i] += share_of(rank, i);
    const int32_t gathered[RANK_COUNT][2] = {{0, 19}, {1, 19}, {2, 19}, {3, 19}};
    for (int32_t rank = 0; rank < RANK_COUNT; rank++) {
        EXPECT(ranks[rank].ok, "%s", ranks[rank].error.message);
        assert_memory_equal(ranks[rank].gathered, gathered, sizeof gathered);
        assert_memory_equal(ranks[rank].sums, sums, sizeof sums);
    }
}

static bool reduce_without_rank_2(Rank *rank, Peers *peers)
{
    return rank->number == 2 || reduce(rank, peers, 1);
}

static void a_rank_that_leaves_fails_the_others(void **state)
{
    (void)state;
    Rank ranks[RANK_COUNT];
    run_ranks(ranks, RANK_COUNT, 60, reduce_without_rank_2);
    expect_failure(&ranks[0], "Rank 2 has left");
    expect_failure(&ranks[1], "Rank 0 has left");
    expect_failure(&ranks[3], "Rank 0 has left");
}

static void a_rank_that_never_comes_is_named(void **state)
{
    (void)state;
    Rank rank;
    run_ranks(&rank, 1, 0.01, gather_and_reduce);
    expect_failure(&rank, "heard nothing from rank 1");
}

static bool reduce_unevenly(Rank *rank, Peers *peers)
{
    return reduce(rank, peers, rank->number == 3 ? 2 : 1);
}

static void a_share_of_the_wrong_size_is_refused(void **state)
{
    (void)state;
    Rank ranks[RANK_COUNT];
    run_ranks(ranks, RANK_COUNT, 60, reduce_unevenly);
    expect_failure(&ranks[0], "Rank 3 sent 8 bytes where rank 0 expected 4");
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(every_rank_gets_the_result_in_rank_order),
        cmocka_unit_test(a_rank_that_leaves_fails_the_others),
        cmocka_unit_test(a_rank_that_never_comes_is_named),
        cmocka_unit_test(a_share_of_the_wrong_size_is_refused),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
