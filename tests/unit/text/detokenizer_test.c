#include "tokenizer_proc/text/detokenizer.h"

#include "common/utf8.h"
#include "tests/unit/text/small_tokenizer.h"

static void append_repaired(Text bytes, TextBuffer *out)
{
    for (size_t at = 0; at < bytes.length;) {
        int32_t character;
        at += utf8_decode(bytes.bytes + at, bytes.length - at, &character);
        utf8_append(out, character < 0 ? UTF8_REPLACEMENT : character);
    }
}

static void every_byte_sequence_streams_as_it_decodes(void **state)
{
    static const uint8_t kinds[] = {0x00, 'x', 0x80, 0x9f, 0xa9, 0xc3, 0xe0, 0xed, 0xf0, 0xff};
    TextBuffer streamed = {0}, expected = {0};
    for (size_t number = 0; number < 100000; number++) {
        Detokenizer detokenizer;
        detokenizer_start(&detokenizer, *state, NULL, 0, true);
        text_buffer_truncate(&streamed, 0);
        char bytes[5];
        for (size_t i = 0, rest = number; i < sizeof bytes; i++, rest /= COUNT_OF(kinds)) {
            int32_t id = kinds[rest % COUNT_OF(kinds)];
            bytes[i] = (char)id;
            detokenizer_push(&detokenizer, &id, 1, &streamed);
            assert_true(utf8_is_valid(text_buffer_view(&streamed)));
        }
        detokenizer_finish(&detokenizer, &streamed);
        text_buffer_truncate(&expected, 0);
        append_repaired((Text){bytes, sizeof bytes}, &expected);
        assert_true(text_equal(text_buffer_view(&streamed), text_buffer_view(&expected)));
    }
    text_buffer_release(&streamed);
    text_buffer_release(&expected);
}

static void expect_output(const Tokenizer *tokenizer, int32_t prompt, bool skips, const char *expected)
{
    const int32_t ids[] = {SMALL_MARK_A, 0xc3, SMALL_SIZE, 0xa9, SMALL_BOS, SMALL_MARK_A};
    Detokenizer detokenizer;
    TextBuffer out = {0};
    detokenizer_start(&detokenizer, tokenizer, &prompt, 1, skips);
    detokenizer_push(&detokenizer, ids, COUNT_OF(ids), &out);
    assert_string_equal(out.bytes, expected);
    text_buffer_release(&out);
}

static void the_first_space_is_kept_only_after_text(void **state)
{
    expect_output(*state, SMALL_B, true, " aé a");
    expect_output(*state, SMALL_BOS, true, "aé a");
    expect_output(*state, SMALL_BOS, false, " aé<s> a");
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(every_byte_sequence_streams_as_it_decodes),
        cmocka_unit_test(the_first_space_is_kept_only_after_text),
    };
    return cmocka_run_group_tests(tests, small_tokenizer_set_up, small_tokenizer_tear_down);
}
