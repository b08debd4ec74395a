/* What the worker's tests share: cmocka, and a folder of files that lasts for one test. */
#pragma once

#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>

#include <cmocka.h>

#include "common/error.h"

typedef struct {
    char folder[256];
    char path[512]; /* of the last file written */
} Scratch;

int scratch_setup(void **state);
int scratch_teardown(void **state);
#define SCRATCH_TEST(test) cmocka_unit_test_setup_teardown(test, scratch_setup, scratch_teardown)

/* JSON in tests is written with ' for ". Release the result with free(). */
char *with_double_quotes(const char *json);

void scratch_write(Scratch *scratch, const char *name, const void *bytes, size_t length);
void scratch_write_json(Scratch *scratch, const char *name, const char *format, ...) PRINTF_LIKE(3);
/* `data` may be NULL for zeros. */
void scratch_write_safetensors(Scratch *scratch, const char *name, const char *header, const void *data, size_t bytes);

void assert_mentions(const Error *error, const char *part);
#define assert_succeeds(call, error)          \
    do {                                      \
        if (!(call))                          \
            fail_msg("%s", (error)->message); \
    } while (0)
