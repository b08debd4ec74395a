#include <fcntl.h>
#include <poll.h>
#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>
#include <stdio.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cmocka.h>

#include "common/file.h"
#include "common/memory.h"
#include "tp_worker/grammar/guess_masks.h"

/* Ids below 128 are ASCII. The model has more ids than the tokenizer has tokens. */
enum {
    TOKEN_TRUE = 128,
    TOKEN_OPEN_KEY,
    TOKEN_END,
    TOKEN_CONTROL,
    TOKEN_THOUGHT,
    VOCABULARY_SIZE = 160,
    MASK_WORDS = VOCABULARY_SIZE / 32,
};

typedef struct {
    char folder[32];
    char *path;
    Grammars *grammars;
    uint64_t next_id;
} Fixture;

static void write_tokenizer(const char *path)
{
    TextBuffer json = {0};
    text_buffer_append_string(&json, "{\"decoder\": {\"type\": \"ByteLevel\"}, \"model\": {\"type\": \"BPE\", "
                                     "\"merges\": [], \"vocab\": {\"true\": 128, \"{\\\"\": 129");
    for (int byte = 0; byte < 127; byte++) /* as byte-level vocabularies spell them */
        text_buffer_format(&json, ", \"\\u%04x\": %d", byte <= ' ' ? 256 + byte : byte, byte);
    text_buffer_append_string(&json, "}}, \"added_tokens\": [{\"id\": 130, \"content\": \"<end>\", \"special\": true},"
                                     "{\"id\": 131, \"content\": \"<call>\", \"special\": true},"
                                     "{\"id\": 132, \"content\": \"</think>\", \"special\": false}]}");
    Error error;
    assert_true(file_replace(path, text_buffer_view(&json), &error));
    text_buffer_release(&json);
}

static void reopen(Fixture *fixture, double time_limit_seconds, bool compact_json)
{
    if (fixture->grammars)
        grammars_destroy(fixture->grammars);
    Error error;
    GrammarConfig config = {fixture->folder, VOCABULARY_SIZE, 2, time_limit_seconds, compact_json};
    fixture->grammars = grammars_create(&config, &error);
    assert_non_null(fixture->grammars);
}

static int set_up(void **state)
{
    Fixture *fixture = *state = NEW(Fixture);
    *fixture = (Fixture){.folder = "/tmp/sluice-grammar-XXXXXX"};
    assert_non_null(mkdtemp(fixture->folder));
    fixture->path = string_format("%s/tokenizer.json", fixture->folder);
    write_tokenizer(fixture->path);
    reopen(fixture, 120, false);
    return 0;
}

static int tear_down(void **state)
{
    Fixture *fixture = *state;
    grammars_destroy(fixture->grammars);
    unlink(fixture->path);
    rmdir(fixture->folder);
    free(fixture->path);
    free(fixture);
    return 0;
}

static bool is_signalled(const Fixture *fixture, int milliseconds)
{
    return poll(&(struct pollfd){grammars_descriptor(fixture->grammars), POLLIN, 0}, 1, milliseconds) == 1;
}

static GrammarOutcome await_outcome(const Fixture *fixture)
{
    GrammarOutcome outcome;
    while (!grammars_next_outcome(fixture->grammars, &outcome))
        assert_true(is_signalled(fixture, 200000));
    return outcome;
}

static GrammarSpec spec_of(GrammarKind kind, const char *source)
{
    static const int32_t stop_tokens[] = {TOKEN_END};
    return (GrammarSpec){kind, text_of(source), GRAMMAR_STARTS_AT_ONCE, stop_tokens, 1};
}

static GrammarOutcome compile(Fixture *fixture, GrammarSpec spec)
{
    grammars_prepare(fixture->grammars, ++fixture->next_id, &spec);
    GrammarOutcome outcome = await_outcome(fixture);
    assert_int_equal(outcome.id, fixture->next_id);
    return outcome;
}

/* The id is released at once, which the matcher must outlive. */
static Matcher *start(Fixture *fixture, GrammarSpec spec)
{
    GrammarOutcome outcome = compile(fixture, spec);
    if (!outcome.ok)
        fail_msg("%s", outcome.error.message);
    Matcher *matcher = matcher_create(fixture->grammars, outcome.id);
    grammars_release(fixture->grammars, outcome.id);
    return matcher;
}

static bool allows(const Fixture *fixture, Matcher *matcher, int32_t token)
{
    uint32_t mask[MASK_WORDS];
    grammars_fill_masks(fixture->grammars, &matcher, (uint32_t *[]){mask}, 1);
    return mask[token / 32] >> token % 32 & 1;
}

/* Also checks that the mask and the matcher agree. */
static bool accepts(const Fixture *fixture, Matcher *matcher, const char *text)
{
    for (; *text; text++) {
        bool is_allowed = allows(fixture, matcher, *text);
        assert_int_equal(matcher_accept(matcher, *text), is_allowed);
        if (!is_allowed)
            return false;
    }
    return true;
}

static void test_each_kind_binds_the_text(void **state)
{
    static const char tree[] = "{\"type\": \"object\", \"required\": [\"n\"], \"properties\": {\"n\": {\"type\": "
                               "\"integer\"}, \"kids\": {\"type\": \"array\", \"items\": {\"$ref\": \"#\"}}}}";
    static const struct {
        GrammarKind kind;
        const char *source, *whole, *unfinished, *wrong;
    } cases[] = {
        {GRAMMAR_JSON_SCHEMA, tree, "{\"n\": 1,\n \"kids\": [{\"n\": -2}]}", "{\"n\": 1", "{\"n\": 1.5"},
        {GRAMMAR_JSON_SCHEMA, "{\"type\": \"object\"}", "{\"any\": [1, null]}", "{", "[1]"},
        {GRAMMAR_REGEX, "[a-c]{2,3}-\\d+", "abc-42", "ab-", "abca"},
        {GRAMMAR_EBNF, "root ::= \"(\" root \")\" | \"x\"", "((x))", "((x)", "(())"},
        {GRAMMAR_STRUCTURAL_TAG,
         "{\"type\": \"structural_tag\", \"triggers\": [\"<f\"], \"structures\": [{\"begin\": \"<f=a>\", \"schema\": "
         "{\"type\": \"boolean\"}, \"end\": \"</f>\"}]}",
         "free <f=a>true</f> text", "free <f=a>true", "free <f=b"},
        {GRAMMAR_STRUCTURAL_TAG,
         "{\"type\": \"structural_tag\", \"format\": {\"type\": \"tag\", \"begin\": \"<a>\", \"content\": {\"type\": "
         "\"json_schema\", \"json_schema\": {\"type\": \"null\"}}, \"end\": \"</a>\"}}",
         "<a>null</a>", "<a>null", "free"},
    };
    Fixture *fixture = *state;
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        GrammarSpec spec = spec_of(cases[i].kind, cases[i].source);
        Matcher *whole = start(fixture, spec), *unfinished = start(fixture, spec), *wrong = start(fixture, spec);
        assert_true(accepts(fixture, whole, cases[i].whole));
        assert_true(accepts(fixture, unfinished, cases[i].unfinished));
        assert_false(accepts(fixture, wrong, cases[i].wrong));

        assert_false(matcher_is_finished(unfinished));
        assert_false(allows(fixture, unfinished, TOKEN_END));
        assert_false(matcher_accept(unfinished, TOKEN_END));
        assert_true(allows(fixture, whole, TOKEN_END));
        assert_true(matcher_accept(whole, TOKEN_END));
        assert_true(matcher_is_finished(whole));
        matcher_destroy(whole);
        matcher_destroy(unfinished);
        matcher_destroy(wrong);
    }
}

static void test_masks_are_exact_and_each_matcher_has_its_own(void **state)
{
    enum {
        COUNT = 24
    };
    Fixture *fixture = *state;
    Matcher *matchers[COUNT];
    uint32_t masks[COUNT][MASK_WORDS], *rows[COUNT];
    for (int i = 0; i < COUNT; i++) {
        matchers[i] = start(fixture, spec_of(GRAMMAR_REGEX, "a(true)?"));
        assert_true(accepts(fixture, matchers[i], (const char *[]){"", "a", "atr"}[i % 3]));
        rows[i] = masks[i];
    }
    grammars_fill_masks(fixture->grammars, matchers, rows, COUNT);
    const uint32_t expected[3][MASK_WORDS] = {
        {[3] = 1u << 'a' % 32},
        {[3] = 1u << 't' % 32, [4] = 1u << TOKEN_TRUE % 32 | 1u << TOKEN_END % 32},
        {[3] = 1u << 'u' % 32},
    };
    for (int i = 0; i < COUNT; i++) {
        assert_memory_equal(masks[i], expected[i % 3], sizeof masks[i]);
        matcher_destroy(matchers[i]);
    }
}

static void test_guesses_get_the_masks_of_their_paths_and_log_nothing(void **state)
{
    enum {
        TOKEN_WITHOUT_TEXT = VOCABULARY_SIZE - 1,
    };
    static const GuessNode nodes[] = {{0, -1}, {'a', 0}, {TOKEN_WITHOUT_TEXT, 0}, {'x', 1}, {'b', 1}, {'c', 4}};
    static const int32_t only_allowed[COUNT_OF(nodes)] = {'a', 'b', -1, -1, 'c', -1};
    Fixture *fixture = *state;
    Matcher *matcher = start(fixture, spec_of(GRAMMAR_REGEX, "abc"));
    uint32_t masks[COUNT_OF(nodes)][MASK_WORDS];
    grammars_fill_masks(fixture->grammars, &matcher, (uint32_t *[]){masks[0]}, 1);

    FILE *log = tmpfile();
    assert_non_null(log);
    int original = dup(STDERR_FILENO);
    dup2(fileno(log), STDERR_FILENO);
    grammars_fill_guess_masks(fixture->grammars, &(GuessMasks){matcher, nodes, COUNT_OF(nodes), (uint32_t *)masks}, 1);
    dup2(original, STDERR_FILENO);
    close(original);
    assert_int_equal(lseek(fileno(log), 0, SEEK_END), 0);
    fclose(log);

    for (size_t node = 0; node < COUNT_OF(nodes); node++)
        for (int32_t token = 0; token < VOCABULARY_SIZE; token++)
            assert_int_equal(masks[node][token / 32] >> token % 32 & 1, token == only_allowed[node]);
    assert_true(accepts(fixture, matcher, "abc"));
    matcher_destroy(matcher);
}

static void test_a_text_that_cannot_grow_finishes_without_a_stop_token(void **state)
{
    Fixture *fixture = *state;
    GrammarSpec spec = spec_of(GRAMMAR_REGEX, "ab?");
    spec.stop_token_count = 0;
    Matcher *matcher = start(fixture, spec);
    assert_true(accepts(fixture, matcher, "a"));
    assert_false(matcher_is_finished(matcher));
    assert_false(allows(fixture, matcher, TOKEN_END));
    assert_true(accepts(fixture, matcher, "b"));
    assert_true(matcher_is_finished(matcher));
    assert_true(accepts(fixture, matcher, "anything"));
    matcher_destroy(matcher);
}

static void test_the_grammar_waits_for_its_starting_token(void **state)
{
    Fixture *fixture = *state;
    GrammarSpec spec = spec_of(GRAMMAR_REGEX, "yes|no");
    spec.start_after_token = TOKEN_THOUGHT;
    Matcher *matcher = start(fixture, spec);
    assert_true(accepts(fixture, matcher, "no, hmm"));
    assert_false(matcher_is_finished(matcher));
    assert_true(matcher_accept(matcher, TOKEN_THOUGHT));
    assert_false(accepts(fixture, matcher, "h"));
    assert_true(accepts(fixture, matcher, "yes"));
    assert_true(matcher_is_finished(matcher));
    matcher_destroy(matcher);
}

static void test_control_tokens_are_text_only_where_the_grammar_spells_them(void **state)
{
    Fixture *fixture = *state;
    Matcher *string = start(fixture, spec_of(GRAMMAR_JSON_SCHEMA, "{\"type\": \"string\"}"));
    assert_true(accepts(fixture, string, "\""));
    assert_true(allows(fixture, string, TOKEN_THOUGHT));
    for (int32_t token = TOKEN_END; token < VOCABULARY_SIZE; token++)
        assert_int_equal(allows(fixture, string, token), token == TOKEN_THOUGHT);
    assert_false(matcher_accept(string, TOKEN_CONTROL));
    assert_false(matcher_accept(string, VOCABULARY_SIZE));
    matcher_destroy(string);

    Matcher *call = start(fixture, spec_of(GRAMMAR_EBNF, "root ::= \"<call>\" [a-z]"));
    assert_true(allows(fixture, call, TOKEN_CONTROL));
    assert_true(matcher_accept(call, TOKEN_CONTROL));
    matcher_destroy(call);
}

static void test_compact_json_has_no_free_whitespace(void **state)
{
    Fixture *fixture = *state;
    reopen(fixture, 120, true);
    Matcher *matcher = start(fixture, spec_of(GRAMMAR_JSON_SCHEMA, "{\"type\": \"array\", \"items\": true}"));
    assert_true(accepts(fixture, matcher, "[1, "));
    assert_false(accepts(fixture, matcher, "\n"));
    assert_false(accepts(fixture, matcher, " "));
    matcher_destroy(matcher);
}

static void expect_refusal(Fixture *fixture, GrammarSpec spec, const char *reason)
{
    GrammarOutcome outcome = compile(fixture, spec);
    const char *message = outcome.error.message;
    assert_false(outcome.ok);
    if (!strstr(message, reason) || strstr(message, ".cc") || strstr(message, "Check failed"))
        fail_msg("\"%s\" should say \"%s\", and nothing of XGrammar's source", message, reason);
}

static void test_bad_grammars_are_refused_with_the_reason(void **state)
{
    Fixture *fixture = *state;
    expect_refusal(fixture, spec_of(GRAMMAR_JSON_SCHEMA, "{\"type\": \"strnig\"}"), "strnig");
    expect_refusal(fixture, spec_of(GRAMMAR_JSON_SCHEMA, "{\"$ref\": \"#/$defs/nothing\"}"), "nothing");
    expect_refusal(fixture, spec_of(GRAMMAR_JSON_SCHEMA, "{\"enum\": []}"), "enum");
    expect_refusal(fixture, spec_of(GRAMMAR_JSON_SCHEMA, "{\"type\": "), "Cannot use the JSON schema");
    expect_refusal(fixture, spec_of(GRAMMAR_REGEX, "(ab"), "parenthes");
    expect_refusal(fixture, spec_of(GRAMMAR_EBNF, "root ::= missing"), "missing");
    expect_refusal(fixture, spec_of(GRAMMAR_STRUCTURAL_TAG, "{\"type\": \"structural_tag\"}"), "format");

    expect_refusal(fixture, (GrammarSpec){GRAMMAR_REGEX, .source = TEXT("a\0b")}, "NUL");

    char *huge = memset(NEW_ARRAY(char, GRAMMAR_SOURCE_BYTES_MAX + 2), 'a', GRAMMAR_SOURCE_BYTES_MAX + 1);
    expect_refusal(fixture, spec_of(GRAMMAR_REGEX, huge), "the limit is 1048576");
    free(huge);
}

static char *nest(const char *start, const char *open, const char *middle, const char *close)
{
    TextBuffer source = {0};
    size_t depth = (GRAMMAR_SOURCE_BYTES_MAX - 100) / (strlen(open) + strlen(close));
    text_buffer_append_string(&source, start);
    for (size_t i = 0; i <= 2 * depth; i++)
        text_buffer_append_string(&source, i < depth ? open : i == depth ? middle : close);
    return source.bytes;
}

static void test_the_deepest_nesting_is_refused_without_a_crash(void **state)
{
    const struct {
        GrammarKind kind;
        char *source;
    } cases[] = {
        {GRAMMAR_REGEX, nest("", "(", "a", ")")},
        {GRAMMAR_EBNF, nest("root ::= ", "(", "\"a\"", ")")},
        {GRAMMAR_JSON_SCHEMA, nest("", "{\"items\":", "true", "}")},
        {GRAMMAR_STRUCTURAL_TAG, nest("", "[", "1", "]")},
    };
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        expect_refusal(*state, spec_of(cases[i].kind, cases[i].source), "Cannot use the");
        free(cases[i].source);
    }
}

/* XGrammar has no limit of depth here, and would overflow an ordinary stack. */
static void test_a_deeply_nested_pattern_compiles(void **state)
{
    char *open = nest("{\"type\": \"string\", \"pattern\": \"", "(", "a", ")"), *schema = string_format("%s\"}", open);
    assert_true(compile(*state, spec_of(GRAMMAR_JSON_SCHEMA, schema)).ok);
    free(open);
    free(schema);
}

static void test_a_missing_tokenizer_is_reported_until_it_is_there(void **state)
{
    Fixture *fixture = *state;
    unlink(fixture->path);
    expect_refusal(fixture, spec_of(GRAMMAR_REGEX, "a"), "tokenizer.json");
    write_tokenizer(fixture->path);
    assert_true(compile(fixture, spec_of(GRAMMAR_REGEX, "a")).ok);
}

static void test_every_id_gets_one_outcome_and_a_repeat_needs_no_thread(void **state)
{
    enum {
        COUNT = 60
    };
    Fixture *fixture = *state;
    for (uint64_t id = 0; id < COUNT; id++) {
        char source[16];
        snprintf(source, sizeof source, "a{%d}", (int)id % 20 + 1);
        GrammarSpec spec = spec_of(GRAMMAR_REGEX, source);
        grammars_prepare(fixture->grammars, id, &spec);
        if (id % 7 == 0)
            grammars_release(fixture->grammars, id);
    }
    uint64_t seen = 0;
    for (int i = 0; i < COUNT; i++) {
        GrammarOutcome outcome = await_outcome(fixture);
        assert_true(outcome.ok);
        seen |= UINT64_C(1) << outcome.id;
        grammars_release(fixture->grammars, outcome.id);
    }
    assert_int_equal(seen, (UINT64_C(1) << COUNT) - 1);

    GrammarOutcome outcome;
    GrammarSpec spec = spec_of(GRAMMAR_REGEX, "a{3}");
    assert_false(grammars_next_outcome(fixture->grammars, &outcome));
    grammars_prepare(fixture->grammars, 0, &spec);
    assert_true(grammars_next_outcome(fixture->grammars, &outcome) && outcome.ok);
    assert_false(grammars_next_outcome(fixture->grammars, &outcome));
}

/* The tokenizer is a pipe, so the compilation cannot end until the test lets it. */
static void test_a_compilation_past_the_time_limit_is_given_up(void **state)
{
    Fixture *fixture = *state;
    reopen(fixture, 0.05, false);
    unlink(fixture->path);
    assert_int_equal(mkfifo(fixture->path, 0600), 0);
    expect_refusal(fixture, spec_of(GRAMMAR_REGEX, "a"), "did not compile within 0.05 seconds");

    GrammarOutcome outcome;
    assert_false(grammars_next_outcome(fixture->grammars, &outcome));
    assert_false(is_signalled(fixture, 0));
    close(open(fixture->path, O_WRONLY));
    assert_true(is_signalled(fixture, 200000));
    assert_false(grammars_next_outcome(fixture->grammars, &outcome));
}

#define TEST(name) cmocka_unit_test_setup_teardown(name, set_up, tear_down)

int main(void)
{
    const struct CMUnitTest tests[] = {
        TEST(test_each_kind_binds_the_text),
        TEST(test_masks_are_exact_and_each_matcher_has_its_own),
        TEST(test_guesses_get_the_masks_of_their_paths_and_log_nothing),
        TEST(test_a_text_that_cannot_grow_finishes_without_a_stop_token),
        TEST(test_the_grammar_waits_for_its_starting_token),
        TEST(test_control_tokens_are_text_only_where_the_grammar_spells_them),
        TEST(test_compact_json_has_no_free_whitespace),
        TEST(test_bad_grammars_are_refused_with_the_reason),
        TEST(test_the_deepest_nesting_is_refused_without_a_crash),
        TEST(test_a_deeply_nested_pattern_compiles),
        TEST(test_a_missing_tokenizer_is_reported_until_it_is_there),
        TEST(test_every_id_gets_one_outcome_and_a_repeat_needs_no_thread),
        TEST(test_a_compilation_past_the_time_limit_is_given_up),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
