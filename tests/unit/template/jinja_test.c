/* The interpreter's bounds. tests/template/ compares what it renders with Python. */
#include "tests/unit/expect.h"

#include <pthread.h>

#include "common/memory.h"
#include "tokenizer_proc/template/jinja/jinja.h"

static Json *parse(const char *text)
{
    Json *json;
    Error error;
    assert_true(json_parse(text_of(text), &json, &error));
    return json;
}

static bool render(const char *source, TextBuffer *out, Error *error)
{
    Json *variables = parse("{}");
    Jinja *jinja = jinja_compile(text_of(source), error);
    bool ok = jinja && jinja_render(jinja, variables, out, error);
    jinja_destroy(jinja);
    json_release(variables);
    return ok;
}

static void expect_failure(const char *source, const char *cause)
{
    TextBuffer out = {0};
    text_buffer_append_string(&out, "before");
    Error error;
    EXPECT(!render(source, &out, &error), "%.80s was rendered", source);
    EXPECT(strstr(error.message, cause), "%.80s: \"%s\" lacks \"%s\"", source, error.message, cause);
    assert_int_equal(error.kind, ERROR_BAD_REQUEST);
    assert_string_equal(out.bytes, "before");
    text_buffer_release(&out);
}

static void errors_name_the_line(void **state)
{
    (void)state;
    expect_failure("a\n{# b\n#}\n{{ 'c\n' + }}", "Line 5: Expected an expression, not '}}'");
    expect_failure("{% if 1 %}\na", "Line 2: Expected endif");
    expect_failure("a\n\n{{ user.name }}", "'user' is undefined. (line 3");
    expect_failure("\xff", "UTF-8");
    expect_failure("{{ 2 ** 63 }}", "64 bits");
    expect_failure("{{ 9223372036854775808 }}", "64-bit");
}

static void rendering_is_bounded(void **state)
{
    (void)state;
    expect_failure("{% set r = range(100000) %}{% for a in r %}{% for b in r %}{% endfor %}{% endfor %}", "steps");
    expect_failure("{% set s = 'a' * 100000 %}{% for a in range(100000) %}{{ 'b' in s }}{% endfor %}", "steps");
    expect_failure("{% macro m() %}{{ m() }}{% endmacro %}{{ m() }}", "deep");
    expect_failure("{% set n = namespace(x=[]) %}{% for a in range(5000) %}{% set n.x = [n.x] %}{% endfor %}{{ n.x }}",
                   "deep");
    expect_failure("{{ 'a' * 10000 * 1000000000 }}", "longer than");
    expect_failure("{% set n = namespace(x='a') %}{% for a in range(64) %}{% set n.x = n.x + n.x %}{% endfor %}",
                   "memory");
}

static void nesting_is_bounded(void **state)
{
    (void)state;
    /* The second and the third of each are repeated. */
    static const char *const cases[][4] = {
        {"{{", "(", ")", "}}"},
        {"{{ ", "-", "", "1 }}"},
        {"{{", " not", "", " 1 }}"},
        {"{{ 0", " if 0 else 0", "", "}}"},
        {"{{ 1", "+1", "", "}}"},
        {"{{ 1", "|abs", "", "}}"},
        {"{% set ", "(", ")", "%}"},
        {"", "{% if 1 %}", "{% endif %}", ""},
        {"{% if 0 %}", "{% elif 0 %}", "", "{% endif %}"},
    };
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        TextBuffer source = {0};
        for (size_t part = 0; part < COUNT_OF(cases[i]); part++)
            for (int repeats = part == 1 || part == 2 ? 50000 : 1; repeats > 0; repeats--)
                text_buffer_append_string(&source, cases[i][part]);
        expect_failure(source.bytes, "nest");
        text_buffer_release(&source);
    }
}

static void a_prompt_can_grow_piece_by_piece(void **state)
{
    (void)state;
    TextBuffer out = {0};
    Error error;
    EXPECT(render("{% set n = namespace(x='') %}{% set piece = 'a' * 100 %}"
                  "{% for a in range(20000) %}{% set n.x = n.x + piece + 'b' %}{% endfor %}{{ n.x.count('ab') }}",
                  &out, &error),
           "%s", error.message);
    assert_string_equal(out.bytes, "20000");
    text_buffer_release(&out);
}

typedef struct {
    const Jinja *jinja;
    Json *variables;
    TextBuffer out;
} Job;

static void *run_job(void *argument)
{
    Job *job = argument;
    Error error;
    jinja_render(job->jinja, job->variables, &job->out, &error);
    return NULL;
}

static void threads_share_a_template(void **state)
{
    (void)state;
    Error error;
    Jinja *jinja = jinja_compile(
        TEXT("{% set n = namespace(x=0) %}{% for a in range(50000) %}{% set n.x = n.x + k %}{% endfor %}{{ n.x }}"),
        &error);
    Job jobs[] = {{jinja, parse("{\"k\": 1}"), {0}}, {jinja, parse("{\"k\": 2}"), {0}}};
    pthread_t thread;
    assert_int_equal(pthread_create(&thread, NULL, run_job, &jobs[0]), 0);
    run_job(&jobs[1]);
    pthread_join(thread, NULL);
    assert_string_equal(text_buffer_view(&jobs[0].out).bytes, "50000");
    assert_string_equal(text_buffer_view(&jobs[1].out).bytes, "100000");
    for (size_t i = 0; i < COUNT_OF(jobs); i++) {
        json_release(jobs[i].variables);
        text_buffer_release(&jobs[i].out);
    }
    jinja_destroy(jinja);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(errors_name_the_line),     cmocka_unit_test(rendering_is_bounded),
        cmocka_unit_test(nesting_is_bounded),       cmocka_unit_test(a_prompt_can_grow_piece_by_piece),
        cmocka_unit_test(threads_share_a_template),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
