#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>

#include <cmocka.h>

#include <math.h>

#include "common/json_writer.h"

static Json *parse(const char *text)
{
    Json *document;
    Error error;
    if (!json_parse(text_of(text), &document, &error))
        fail_msg("%s: %s", text, error.message);
    return document;
}

static void assert_written(TextBuffer *buffer, const char *expected)
{
    assert_string_equal(buffer->bytes, expected);
    text_buffer_release(buffer);
}

static void assert_writes_back(Json *document, const char *expected)
{
    TextBuffer buffer = {0};
    json_write_value(&(JsonWriter){.out = &buffer}, NULL, document);
    assert_written(&buffer, expected);
    json_release(document);
}

static void documents_survive_a_round_trip(void **state)
{
    (void)state;
    const char *documents[] = {
        "null",
        "7",
        "[]",
        "{\"z\":[1,-2.5,true,null],\"a\":{\"\":\"x\\u0000y\\n\"}}",
        "[18446744073709551615,-9223372036854775808]",
    };
    for (size_t i = 0; i < sizeof documents / sizeof *documents; i++)
        assert_writes_back(parse(documents[i]), documents[i]);
    assert_writes_back(parse(" [NaN, Infinity] \r\n"), "[null,null]");
}

static void broken_documents_are_refused(void **state)
{
    (void)state;
    char deep[2 * JSON_DEPTH_MAX];
    memset(deep, '[', sizeof deep);
    const Text texts[] = {TEXT(""),       TEXT("{"),        TEXT("[1,]"),       TEXT("{} x"),
                          TEXT("{}\0{}"), TEXT("\"\xff\""), {deep, sizeof deep}};
    for (size_t i = 0; i < sizeof texts / sizeof *texts; i++) {
        Json *document;
        Error error;
        assert_false(json_parse(texts[i], &document, &error));
        assert_null(document);
        assert_int_equal(error.kind, ERROR_BAD_REQUEST);
    }
}

static void fields_name_what_is_wrong(void **state)
{
    (void)state;
    Json *object = parse("{\"whole\":2.0,\"part\":2.5,\"huge\":99999999999,\"word\":\"2\",\"none\":null,\"nan\":NaN}");
    Error error;
    int32_t number = 5;
    double real;
    assert_true(json_field_int32(object, "none", 0, 9, &number, &error));
    assert_int_equal(number, 5);
    assert_true(json_field_int32(object, "whole", 0, 9, &number, &error));
    assert_int_equal(number, 2);
    assert_false(json_field_int32(object, "part", 0, 9, &number, &error));
    assert_false(json_field_int32(object, "word", 0, 9, &number, &error));
    assert_string_equal(error.message, "word must be an integer, not a string.");
    assert_false(json_field_int32(object, "huge", 0, 9, &number, &error));
    assert_string_equal(error.message, "huge must be between 0 and 9, got 99999999999.");
    assert_false(json_field_real(object, "nan", &real, &error));
    assert_true(json_has(object, "none"));
    json_release(object);
}

static void merging_descends_into_objects(void **state)
{
    (void)state;
    Json *object = parse("{\"a\":{\"b\":1,\"c\":2},\"d\":{\"e\":3}}");
    Json *overrides = parse("{\"a\":{\"c\":[4]},\"d\":null,\"f\":5}");
    json_merge(object, overrides);
    json_release(overrides);
    assert_writes_back(object, "{\"a\":{\"b\":1,\"c\":[4]},\"d\":null,\"f\":5}");
}

static void reals_print_as_python_does(void **state)
{
    (void)state;
    const struct {
        double value;
        const char *text;
    } cases[] = {
        {0.1, "0.1"},
        {2, "2.0"},
        {-0.0, "-0.0"},
        {1e-7, "1e-07"},
        {0.0001, "0.0001"},
        {1e16, "1e+16"},
        {1e15, "1000000000000000.0"},
        {0.1 + 0.2, "0.30000000000000004"},
        {5e-324, "5e-324"},
        {-1.5e300, "-1.5e+300"},
    };
    TextBuffer buffer = {0};
    for (size_t i = 0; i < sizeof cases / sizeof *cases; i++) {
        text_buffer_append_real(&buffer, cases[i].value);
        assert_written(&buffer, cases[i].text);
    }
    json_write_float(&(JsonWriter){.out = &buffer}, NULL, -0.3f);
    assert_written(&buffer, "-0.3");
}

static void any_bytes_make_a_valid_one_line_string(void **state)
{
    (void)state;
    TextBuffer buffer = {0};
    json_write_text(&(JsonWriter){.out = &buffer}, NULL, TEXT("\"\\\x01\xe2\x80\xa8\xc3\xa9\xff\xf0\x9f"));
    assert_written(&buffer, "\"\\\"\\\\\\u0001\\u2028\xc3\xa9\xef\xbf\xbd\xef\xbf\xbd\"");
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(documents_survive_a_round_trip), cmocka_unit_test(broken_documents_are_refused),
        cmocka_unit_test(fields_name_what_is_wrong),      cmocka_unit_test(merging_descends_into_objects),
        cmocka_unit_test(reals_print_as_python_does),     cmocka_unit_test(any_bytes_make_a_valid_one_line_string),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
