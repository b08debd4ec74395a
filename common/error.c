#include "common/error.h"

#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "common/log.h"

void error_write(Error *error, ErrorKind kind, const char *format, ...)
{
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(error->message, sizeof error->message, format, arguments);
    va_end(arguments);
    error->kind = kind;
}

void error_write_prefix(Error *error, const char *format, ...)
{
    char context[sizeof error->message / 2];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(context, sizeof context, format, arguments);
    va_end(arguments);

    Error cause = *error;
    error_write(error, cause.kind, "%s: %s", context, cause.message);
}

void check_failed(const char *file, int line, const char *condition)
{
    log_error("Broken invariant at %s:%d: %s", file, line, condition);
    abort();
}
