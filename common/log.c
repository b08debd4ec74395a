#include "common/log.h"

#include <stdarg.h>
#include <stdio.h>
#include <string.h>
#include <time.h>

#include "common/utf8.h"

enum {
    MESSAGE_BYTES_MAX = 4096,
    PREFIX_BYTES_MAX = 128,
    ESCAPE_BYTES = 4, /* \xNN */
};

static struct {
    char process[48];
    LogLevel threshold;
} settings = {"sluice", LOG_LEVEL_INFO};

void log_start(const char *process, LogLevel threshold)
{
    snprintf(settings.process, sizeof settings.process, "%s", process);
    settings.threshold = threshold;
}

static size_t write_prefix(char *line, LogLevel level)
{
    static const char *const labels[] = {"debug: ", "", "warning: ", "error: "};
    time_t now = time(NULL);
    struct tm calendar;
    size_t length = strftime(line, PREFIX_BYTES_MAX, "[%F %T ", localtime_r(&now, &calendar));
    return length + (size_t)sprintf(line + length, "%s] %s", settings.process, labels[level]);
}

static bool is_printable(int32_t code_point)
{
    return code_point >= 0x20 && (code_point < 0x7f || code_point > 0x9f) && code_point != 0x2028 &&
           code_point != 0x2029;
}

void log_write(LogLevel level, const char *format, ...)
{
    if (level < settings.threshold)
        return;
    char message[MESSAGE_BYTES_MAX];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(message, sizeof message, format, arguments);
    va_end(arguments);

    char line[PREFIX_BYTES_MAX + ESCAPE_BYTES * MESSAGE_BYTES_MAX];
    size_t length = write_prefix(line, level);
    for (size_t at = 0, end = strlen(message); at < end;) {
        int32_t code_point;
        size_t width = utf8_decode(message + at, end - at, &code_point);
        if (is_printable(code_point)) {
            memcpy(line + length, message + at, width);
            length += width;
            at += width;
        } else {
            length += (size_t)sprintf(line + length, "\\x%02x", (unsigned char)message[at++]);
        }
    }
    line[length++] = '\n';
    fwrite(line, 1, length, stderr);
}
