#include "launch/doctor/findings.h"

#include <stdarg.h>
#include <stdio.h>

#include "terminal/screen.h"

enum {
    VERDICT_COLUMNS = 9,
    SUBJECT_COLUMNS = 15,
    TEXT_COLUMNS = 76,
    MESSAGE_BYTES_MAX = 2048,
};

/* Where the first line of `text` ends: after its last word that fits, or else after its first. */
static size_t find_break(Text text)
{
    size_t end = text.length;
    for (size_t at = 0; text.length > TEXT_COLUMNS && at < text.length; at++)
        if (text.bytes[at] == ' ' && (at <= TEXT_COLUMNS || end == text.length))
            end = at;
    return end;
}

static void print_row(const char *verdict, const char *subject, const char *message)
{
    Text rest = text_of(message);
    for (; rest.length; verdict = subject = "") {
        size_t end = find_break(rest);
        printf("%-*s%-*s", VERDICT_COLUMNS, verdict, SUBJECT_COLUMNS, subject);
        screen_write(&(Screen){.file = stdout}, text_slice(rest, 0, end));
        putchar('\n');
        rest = text_slice(rest, end + (end < rest.length), rest.length);
    }
    fflush(stdout);
}

void findings_add(Findings *findings, Verdict verdict, const char *subject, const char *format, ...)
{
    static const char *const words[VERDICT_COUNT] = {"ok", "absent", "WARNING", "PROBLEM"};
    char message[MESSAGE_BYTES_MAX];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(message, sizeof message, format, arguments);
    va_end(arguments);
    findings->counts[verdict]++;
    print_row(words[verdict], subject, message);
}

void findings_advise(const char *format, ...)
{
    char message[MESSAGE_BYTES_MAX];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(message, sizeof message, format, arguments);
    va_end(arguments);
    print_row("", "", message);
}

void findings_sum_up(const Findings *findings)
{
    int32_t problems = findings->counts[VERDICT_PROBLEM], warnings = findings->counts[VERDICT_WARNING];
    if (problems || warnings)
        printf("\n%d problem%s and %d warning%s.\n", problems, problems == 1 ? "" : "s", warnings,
               warnings == 1 ? "" : "s");
    else
        printf("\nNothing needs mending.\n");
}
