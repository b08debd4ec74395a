#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>

#include <cmocka.h>

#include "launch/facts.h"
#include "proto/link.h"

static void another_build_is_named(void **state)
{
    (void)state;
    Pb__Build ours = link_build();
    Pb__Build theirs = ours;
    theirs.version = "99.0.0";
    Error error;
    assert_true(facts_compare(&(Pb__Join){.build = &ours}, &(Pb__Join){.build = &ours}, 3, &error));
    assert_false(facts_compare(&(Pb__Join){.build = &ours}, &(Pb__Join){.build = &theirs}, 3, &error));
    assert_non_null(strstr(error.message, "99.0.0"));
    assert_non_null(strstr(error.message, "on node 3"));
}

static void fact_that_only_one_side_has_is_named(void **state)
{
    (void)state;
    Pb__Build build = link_build();
    Pb__Fact *shard = &(Pb__Fact){.name = "A shard", .value = "1 byte"};
    Pb__Join with = {.build = &build, .n_facts = 1, .facts = &shard};
    Pb__Join without = {.build = &build};
    Error error;
    assert_false(facts_compare(&with, &without, 1, &error));
    assert_string_equal(error.message, "A shard differs between nodes: 1 byte on node 0, but absent on node 1.");
    assert_false(facts_compare(&without, &with, 1, &error));
    assert_string_equal(error.message, "A shard differs between nodes: absent on node 0, but 1 byte on node 1.");
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(another_build_is_named),
        cmocka_unit_test(fact_that_only_one_side_has_is_named),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
