#include "tokenizer_proc/text/stops.h"

#include <setjmp.h>
#include <stdarg.h>
#include <stdint.h>

#include <cmocka.h>

#include "common/memory.h"
#include "common/utf8.h"

typedef struct {
    const char *strings[2];
    const char *regex;
    const char *output;
    const char *settled;
    const char *matched; /* the text that matched, or NULL */
} Case;

static const Case cases[] = {
    {{"five, six"}, NULL, "four, five, six, seven", "four, ", "five, six"},
    {{"five, sixty"}, NULL, "four, five, six, seven", "four, five, six, seven", NULL},
    {{"five, sixty"}, NULL, "four, five, six", "four, ", NULL},
    {{"aab"}, NULL, "aaaab", "aa", "aab"},
    {{"ababc"}, NULL, "abababab", "abab", NULL},
    {{"cd", "bcd"}, NULL, "abcde", "a", "bcd"},
    {{"abcx", "c"}, NULL, "abcd", "ab", "c"},
    {{"🦩!"}, NULL, "é🦩🦩", "é🦩", NULL},
    {{"🦩"}, NULL, "🦪", "🦪", NULL},
    {{""}, "", "text", "text", NULL},
    {{NULL}, "\\d+\\.", "in 12 or 345. Then", "in 12 or ", "345."},
    {{NULL}, "\\d+\\.", "in 12 or 345", "in 12 or ", NULL},
    {{NULL}, "(?<=a)b", "b ab", "b a", "b"},
    {{NULL}, "^b", "ab", "ab", NULL},
    {{NULL}, "x*", "abc", "abc", NULL},
    {{NULL}, "(?s)<a>.*</a>", "é<a>1\n2</a>3", "é", "<a>1\n2</a>"},
    {{NULL}, "\\u00e9\\w", "café éé", "café ", "éé"},
    {{"b!"}, "a.!", "xab!", "x", "ab!"},
};

static Stops *create(const Case *test)
{
    Text strings[2], regex = text_of(test->regex ? test->regex : "");
    for (size_t i = 0; i < COUNT_OF(strings); i++)
        strings[i] = text_of(test->strings[i] ? test->strings[i] : "");
    Error error;
    Stops *stops = stops_create(strings, COUNT_OF(strings), &regex, 1, &error);
    assert_non_null(stops);
    return stops;
}

/* The output comes as `first` bytes and then `step` bytes at a time, as far as those end on a character. */
static void run_case(const Case *test, size_t first, size_t step)
{
    Stops *stops = create(test);
    Text output = text_of(test->output);
    StopScan scan = {0};
    Error error;
    for (size_t end = first, settled = 0; end < output.length + step; end += step, settled = scan.settled_bytes) {
        Text so_far = text_slice(output, 0, end < output.length ? end : output.length);
        if (utf8_is_valid(so_far))
            assert_true(stops_scan(stops, so_far, &scan, &error));
        assert_true(scan.settled_bytes >= settled);
        assert_true(utf8_is_valid(text_slice(output, 0, scan.settled_bytes)));
    }
    assert_int_equal(scan.settled_bytes, strlen(test->settled));
    assert_int_equal(scan.has_matched, test->matched != NULL);
    if (test->matched)
        assert_true(text_is(text_slice(output, scan.settled_bytes, scan.match_end), test->matched));
    stops_destroy(stops);
}

static void results_do_not_depend_on_the_cuts(void **state)
{
    (void)state;
    for (size_t i = 0; i < COUNT_OF(cases); i++)
        for (size_t length = strlen(cases[i].output), first = 0; first <= length; first++)
            for (size_t step = 1; step <= length; step++)
                run_case(&cases[i], first, step);
}

static void a_match_names_its_stop(void **state)
{
    (void)state;
    Error error;
    StopScan scan;
    Stops *stops = stops_create((Text[]){TEXT("zz"), TEXT("a\0b")}, 2, NULL, 0, &error);
    assert_true(stops_scan(stops, TEXT("a a\0b"), &scan, &error));
    assert_true(text_equal(scan.stop, TEXT("a\0b")));
    assert_int_equal(scan.settled_bytes, 2);
    stops_destroy(stops);
}

static void bad_stops_are_refused(void **state)
{
    (void)state;
    static const char long_stop[10000];
    static const Text many[2000];
    Error error;
    assert_null(stops_create(NULL, 0, (Text[]){TEXT("a"), TEXT("(ab")}, 2, &error));
    assert_non_null(strstr(error.message, "\"(ab\" is not valid"));
    assert_null(stops_create(&(Text){long_stop, sizeof long_stop}, 1, NULL, 0, &error));
    assert_non_null(strstr(error.message, "10000 bytes"));
    assert_null(stops_create(many, COUNT_OF(many), NULL, 0, &error));
    assert_non_null(strstr(error.message, "2000 entries"));
}

static void endless_backtracking_fails_the_request(void **state)
{
    (void)state;
    Error error;
    StopScan scan;
    Stops *stops = stops_create(NULL, 0, &TEXT("(a|aa)+[bc]"), 1, &error);
    assert_false(
        stops_scan(stops, TEXT("aaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaa!"), &scan, &error));
    assert_int_equal(error.kind, ERROR_BAD_REQUEST);
    stops_destroy(stops);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(results_do_not_depend_on_the_cuts),
        cmocka_unit_test(a_match_names_its_stop),
        cmocka_unit_test(bad_stops_are_refused),
        cmocka_unit_test(endless_backtracking_fails_the_request),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
