#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>

#include <cmocka.h>

#include "tokenizer_proc/engine/router.h"

enum {
    REPLICAS = 3,
    PROMPT_TOKENS = 256,
    CACHE_TOKENS = 16 * PROMPT_TOKENS,
    UNPINNED = -1,
};

static const Backlog idle[REPLICAS];
/* Replica 0 would get whatever matches no prefix, though replica 2 is not too busy to be worth a match. */
static const Backlog uneven[REPLICAS] = {{0, 900, false}, {1, 10, false}, {2, 500, false}};

/* A prompt that starts with `shared_tokens` of family 0 and goes on as `family`. */
static int32_t place(Router *router, int32_t family, size_t shared_tokens, const Backlog *backlogs, int32_t pinned)
{
    int32_t tokens[PROMPT_TOKENS];
    for (size_t i = 0; i < PROMPT_TOKENS; i++)
        tokens[i] = (i < shared_tokens ? 0 : family * PROMPT_TOKENS) + (int32_t)i;
    return router_place(router, (RoutedPrompt){tokens, PROMPT_TOKENS, TEXT("")}, backlogs, pinned);
}

static Router *router_with_family_0_on_replica_2(const char *method, int64_t cache_tokens)
{
    Router *router = router_create(method, REPLICAS, cache_tokens);
    assert_int_equal(place(router, 0, 0, idle, 2), 2);
    return router;
}

static void each_method_weighs_its_own_thing(void **state)
{
    (void)state;
    static const struct {
        const char *method;
        int64_t cache_tokens;
        int32_t placed[3];
    } cases[] = {
        {"auto", CACHE_TOKENS, {2, 2, 2}},         {"auto", 0, {0, 0, 0}},
        {"round_robin", CACHE_TOKENS, {0, 1, 2}},  {"total_requests", CACHE_TOKENS, {0, 0, 0}},
        {"total_tokens", CACHE_TOKENS, {1, 1, 1}},
    };
    for (size_t i = 0; i < sizeof cases / sizeof *cases; i++) {
        Router *router = router_with_family_0_on_replica_2(cases[i].method, cases[i].cache_tokens);
        for (int turn = 0; turn < 3; turn++)
            assert_int_equal(place(router, 0, 0, uneven, UNPINNED), cases[i].placed[turn]);
        router_destroy(router);
    }
}

static void a_short_match_does_not_steer(void **state)
{
    (void)state;
    Router *router = router_with_family_0_on_replica_2("auto", CACHE_TOKENS);
    assert_int_equal(place(router, 1, PROMPT_TOKENS / 8, uneven, UNPINNED), 0);
    assert_int_equal(place(router, 2, PROMPT_TOKENS / 2, uneven, UNPINNED), 2);
    router_destroy(router);
}

static void a_shared_prefix_spreads_under_load(void **state)
{
    (void)state;
    Router *router = router_with_family_0_on_replica_2("auto", CACHE_TOKENS);
    Backlog backlogs[REPLICAS] = {0};
    for (int i = 0; i < 60; i++)
        backlogs[place(router, 0, 0, backlogs, UNPINNED)].sequences++;
    for (int i = 0; i < REPLICAS; i++)
        assert_int_equal(backlogs[i].sequences, 20);
    router_destroy(router);
}

static void evicted_and_flushed_prefixes_are_forgotten(void **state)
{
    (void)state;
    Router *router = router_with_family_0_on_replica_2("auto", CACHE_TOKENS);
    int32_t last_family = CACHE_TOKENS / PROMPT_TOKENS;
    for (int32_t family = 1; family <= last_family; family++)
        place(router, family, 0, idle, 2);
    assert_int_equal(place(router, 0, 0, uneven, UNPINNED), 0);
    assert_int_equal(place(router, last_family, 0, uneven, UNPINNED), 2);
    router_forget_prefixes(router, 1);
    assert_int_equal(place(router, last_family, 0, uneven, UNPINNED), 2);
    router_forget_prefixes(router, 2);
    assert_int_equal(place(router, last_family, 0, uneven, UNPINNED), 0);
    router_destroy(router);
}

static void a_replica_that_is_down_gets_nothing(void **state)
{
    (void)state;
    static const char *const methods[] = {"auto", "round_robin", "total_requests", "total_tokens"};
    static const Backlog backlogs[REPLICAS] = {{.is_down = true}, {50, 5000, false}, {.is_down = true}};
    for (size_t i = 0; i < sizeof methods / sizeof *methods; i++) {
        Router *router = router_with_family_0_on_replica_2(methods[i], CACHE_TOKENS);
        for (int turn = 0; turn < REPLICAS; turn++)
            assert_int_equal(place(router, 0, 0, backlogs, UNPINNED), 1);
        router_destroy(router);
    }
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(each_method_weighs_its_own_thing),
        cmocka_unit_test(a_short_match_does_not_steer),
        cmocka_unit_test(a_shared_prefix_spreads_under_load),
        cmocka_unit_test(evicted_and_flushed_prefixes_are_forgotten),
        cmocka_unit_test(a_replica_that_is_down_gets_nothing),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
