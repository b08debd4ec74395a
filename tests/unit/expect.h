/* cmocka, and an assertion that the compiler and the analyzer know not to return. */
#pragma once

#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>
#include <stdlib.h>

#include <cmocka.h>

#define EXPECT(condition, ...)     \
    do {                           \
        if (!(condition)) {        \
            fail_msg(__VA_ARGS__); \
            abort();               \
        }                          \
    } while (0)
