#include "tokenizer_proc/text/tokenizer.h"

#include <pthread.h>

#include "tests/unit/text/small_tokenizer.h"

static void *encode_repeatedly(void *tokenizer)
{
    static const int32_t expected[] = {SMALL_MARK_A, SMALL_MARK_A, SMALL_B, SMALL_BOS, SMALL_A_B, 0xc3, 0xa9, 0};
    TokenIds ids = {0};
    Error error;
    bool ok = true;
    for (int i = 0; ok && i < 2000; i++) {
        ids.count = 0;
        ok = tokenizer_encode(tokenizer, TEXT("a ab<s>abé\0"), true, &ids, &error) && ids.count == COUNT_OF(expected) &&
             memcmp(ids.items, expected, sizeof expected) == 0;
    }
    free(ids.items);
    return ok ? tokenizer : NULL;
}

static void threads_get_the_same_ids(void **state)
{
    pthread_t threads[4];
    for (size_t i = 0; i < COUNT_OF(threads); i++)
        assert_int_equal(pthread_create(&threads[i], NULL, encode_repeatedly, *state), 0);
    for (size_t i = 0; i < COUNT_OF(threads); i++) {
        void *result = NULL;
        pthread_join(threads[i], &result);
        assert_non_null(result);
    }
}

static void broken_text_is_refused(void **state)
{
    TokenIds ids = {0};
    Error error;
    assert_false(tokenizer_encode(*state, TEXT("a\xe2\x96"), true, &ids, &error));
    assert_int_equal(error.kind, ERROR_BAD_REQUEST);
    assert_int_equal(ids.count, 0);
}

static void tokens_can_be_looked_up(void **state)
{
    const Tokenizer *tokenizer = *state;
    assert_int_equal(tokenizer_size(tokenizer), SMALL_SIZE);
    assert_true(text_is(tokenizer_token_bytes(tokenizer, SMALL_MARK_A), " a"));
    assert_true(text_is(tokenizer_token_bytes(tokenizer, 0xe2), "\xe2"));
    assert_true(text_is(tokenizer_token_spelling(tokenizer, 0xe2), "<0xE2>"));
    assert_int_equal(tokenizer_token_bytes(tokenizer, SMALL_SIZE).length, 0);
    assert_int_equal(tokenizer_token_id(tokenizer, TEXT("<s>")), SMALL_BOS);
    assert_int_equal(tokenizer_token_id(tokenizer, TEXT("ba")), TOKEN_NONE);
    assert_true(tokenizer_is_special(tokenizer, SMALL_BOS));
    assert_false(tokenizer_is_special(tokenizer, SMALL_A));
    assert_int_equal(tokenizer_eos_id(tokenizer), TOKEN_NONE);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(threads_get_the_same_ids),
        cmocka_unit_test(broken_text_is_refused),
        cmocka_unit_test(tokens_can_be_looked_up),
    };
    return cmocka_run_group_tests(tests, small_tokenizer_set_up, small_tokenizer_tear_down);
}
