/* The process's log, on standard error. Each call is one line and one write, so processes do not interleave.
 * Control characters and broken UTF-8 are escaped, so a message may quote a user's text. */
#pragma once

#include "common/error.h"

typedef enum {
    LOG_LEVEL_DEBUG,
    LOG_LEVEL_INFO,
    LOG_LEVEL_WARNING,
    LOG_LEVEL_ERROR,
} LogLevel;

/* Call once, before any thread starts. `process` is copied and marks every line. */
void log_start(const char *process, LogLevel threshold);

void log_write(LogLevel level, const char *format, ...) PRINTF_LIKE(2);

#define log_debug(...) log_write(LOG_LEVEL_DEBUG, __VA_ARGS__)
#define log_info(...) log_write(LOG_LEVEL_INFO, __VA_ARGS__)
#define log_warning(...) log_write(LOG_LEVEL_WARNING, __VA_ARGS__)
#define log_error(...) log_write(LOG_LEVEL_ERROR, __VA_ARGS__)
