#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>

#include <cmocka.h>

#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "common/file.h"
#include "common/log.h"
#include "common/utf8.h"

static void every_code_point_survives_a_round_trip(void **state)
{
    (void)state;
    TextBuffer buffer = {0};
    for (int32_t written = 0, read; written <= 0x10ffff; written++) {
        text_buffer_truncate(&buffer, 0);
        utf8_append(&buffer, written);
        assert_int_equal(utf8_decode(buffer.bytes, buffer.length, &read), buffer.length);
        assert_int_equal(read, written >= 0xd800 && written <= 0xdfff ? UTF8_REPLACEMENT : written);
    }
    text_buffer_release(&buffer);
}

static void broken_utf8_is_measured_as_python_does(void **state)
{
    (void)state;
    const struct {
        const char *bytes;
        int32_t verdict;
        size_t width;
    } cases[] = {
        {"\xc0\x80", UTF8_INVALID, 1},         {"\xe0\x80\x80", UTF8_INVALID, 1}, {"\xed\xa0\x80", UTF8_INVALID, 1},
        {"\xf4\x90\x80\x80", UTF8_INVALID, 1}, {"\xe2\x82!", UTF8_INVALID, 2},    {"\xf0\x9f\x98", UTF8_INCOMPLETE, 3},
    };
    for (size_t i = 0; i < sizeof cases / sizeof *cases; i++) {
        int32_t code_point;
        assert_int_equal(utf8_decode(cases[i].bytes, strlen(cases[i].bytes), &code_point), cases[i].width);
        assert_int_equal(code_point, cases[i].verdict);
        assert_false(utf8_is_valid(text_of(cases[i].bytes)));
    }
}

static void files_lose_their_byte_order_mark(void **state)
{
    (void)state;
    char path[] = "/tmp/sluice-file-XXXXXX";
    close(mkstemp(path));
    Error error;
    TextBuffer contents = {0};
    assert_true(file_replace(path, TEXT("\xef\xbb\xbf{}"), &error));
    assert_true(file_read_text(path, &contents, &error));
    assert_string_equal(contents.bytes, "{}");

    unlink(path);
    assert_false(file_read_text(path, &contents, &error));
    assert_int_equal(error.kind, ERROR_NOT_FOUND);
    assert_non_null(strstr(error.message, path));
    text_buffer_release(&contents);
}

static void a_log_message_stays_one_plain_line(void **state)
{
    (void)state;
    FILE *captured = tmpfile();
    int original = dup(STDERR_FILENO);
    dup2(fileno(captured), STDERR_FILENO);
    log_warning("%s", "caf\xc3\xa9\nforged\x1b[2J\xff");
    dup2(original, STDERR_FILENO);
    close(original);

    char line[256] = "";
    rewind(captured);
    assert_non_null(fgets(line, sizeof line, captured));
    assert_true(text_ends_with(text_of(line), TEXT("] warning: caf\xc3\xa9\\x0aforged\\x1b[2J\\xff\n")));
    fclose(captured);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(every_code_point_survives_a_round_trip),
        cmocka_unit_test(broken_utf8_is_measured_as_python_does),
        cmocka_unit_test(files_lose_their_byte_order_mark),
        cmocka_unit_test(a_log_message_stays_one_plain_line),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
