#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>

#include <cmocka.h>

#include "tokenizer_proc/api/response_store.h"

static Text id_of(const int32_t *number)
{
    return (Text){(const char *)number, sizeof *number};
}

static bool holds(ResponseStore *store, int32_t number)
{
    TextBuffer messages = {0};
    Error error;
    bool is_found = response_store_get(store, id_of(&number), STORED_MESSAGES, &messages, &error);
    if (is_found)
        assert_string_equal(messages.bytes, "messages");
    else
        assert_int_equal(error.kind, ERROR_NOT_FOUND);
    text_buffer_release(&messages);
    return is_found;
}

static void the_response_used_longest_ago_makes_room(void **state)
{
    (void)state;
    ResponseStore *store = response_store_create();
    for (int32_t number = 0; number < STORED_RESPONSES_MAX; number++)
        response_store_put(store, id_of(&number), TEXT("reply"), TEXT("messages"));
    assert_true(holds(store, 0));
    response_store_put(store, TEXT("one more"), TEXT("reply"), TEXT("messages"));
    assert_true(holds(store, 0));
    assert_false(holds(store, 1));
    assert_true(holds(store, 2));
    response_store_destroy(store);
}

int main(void)
{
    const struct CMUnitTest tests[] = {cmocka_unit_test(the_response_used_longest_ago_makes_room)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
