#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>
#include <string.h>

#include <cmocka.h>

#include "kernels/cpu/host_memory.h"

static void test_memory_is_taken_only_when_touched(void **state)
{
    (void)state;
    enum {
        BYTES = 64 << 20
    };
    HostMemory memory = {0};
    Error error;
    char *block = host_memory_allocate(&memory, BYTES, &error);
    assert_int_equal(host_memory_untouched_bytes(&memory), BYTES);
    memset(block, 1, BYTES / 4);
    assert_in_range(host_memory_untouched_bytes(&memory), BYTES / 2, BYTES - BYTES / 4);

    assert_null(host_memory_allocate(&memory, SIZE_MAX / 2, &error));
    assert_non_null(strstr(error.message, "Cannot allocate"));
    host_memory_release(&memory, block);
    assert_int_equal(host_memory_untouched_bytes(&memory), 0);
    host_memory_release_all(&memory);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(test_memory_is_taken_only_when_touched),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
