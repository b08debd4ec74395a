/* Failures that a caller can act on. A function that can fail takes an `Error *` last and returns false or NULL.
 * A broken invariant is not one of these: CHECK aborts, in release builds too. */
#pragma once

#include <stdbool.h>

typedef enum {
    ERROR_NONE,
    ERROR_BAD_REQUEST, /* a request, flag or file is wrong */
    ERROR_NOT_FOUND,
    ERROR_UNSUPPORTED, /* valid, but not something that Sluice does */
    ERROR_UNAVAILABLE, /* may work later: a full queue, a peer that is gone */
    ERROR_SYSTEM,      /* the operating system, the device or a library failed */
} ErrorKind;

typedef struct {
    ErrorKind kind;
    char message[1024]; /* whole sentences for the user; may quote their input, so escape it on the way out */
} Error;

#define PRINTF_LIKE(format_index) __attribute__((format(printf, format_index, (format_index) + 1)))

void error_write(Error *error, ErrorKind kind, const char *format, ...) PRINTF_LIKE(3);
void error_write_prefix(Error *error, const char *format, ...) PRINTF_LIKE(2);

static inline bool error_failure(void)
{
    return false;
}

/* Both yield false, for `return error_set(...)`. They are macros so that static analysis sees that too.
 * error_prefix puts "context: " before the message that a callee left. */
#define error_set(error, kind, ...) (error_write(error, kind, __VA_ARGS__), error_failure())
#define error_prefix(error, ...) (error_write_prefix(error, __VA_ARGS__), error_failure())

__attribute__((noreturn)) void check_failed(const char *file, int line, const char *condition);

#define CHECK(condition) (__builtin_expect(!!(condition), 1) ? (void)0 : check_failed(__FILE__, __LINE__, #condition))
