#include "tokenizer_proc/text/stops.h"

#include <pcre2.h>

#include "common/arena.h"
#include "common/arithmetic.h"
#include "common/memory.h"
#include "common/utf8.h"

enum {
    STRINGS_MAX = 1024,
    REGEXES_MAX = 32,
    STOP_BYTES_MAX = 8192,
    BACKTRACKS_MAX = 1000000, /* for one scan, which runs beside other requests' streams */
    QUOTED_BYTES_MAX = 200,
};

/* Knuth-Morris-Pratt, so each byte of output is read once. */
typedef struct {
    Text text;
    uint16_t *borders; /* by length: the longest shorter prefix that also ends this prefix */
    size_t matched_bytes;
} StopString;

typedef struct {
    Text text;
    pcre2_code *code;
    size_t resume_offset; /* no match can start before it */
} StopRegex;

struct Stops {
    ARRAY(StopString) strings;
    ARRAY(StopRegex) regexes;
    pcre2_match_data *match;
    pcre2_match_context *limits;
    size_t scanned_bytes;
    StopScan last;
    Arena arena;
};

static bool check_stops(const char *field, const Text *stops, size_t count, size_t count_max, Error *error)
{
    if (count > count_max)
        return error_set(error, ERROR_BAD_REQUEST, "%s has %zu entries; the limit is %zu.", field, count, count_max);
    for (size_t i = 0; i < count; i++) {
        if (stops[i].length > STOP_BYTES_MAX)
            return error_set(error, ERROR_BAD_REQUEST, "An entry of %s has %zu bytes; the limit is %d.", field,
                             stops[i].length, STOP_BYTES_MAX);
        if (!utf8_is_valid(stops[i]))
            return error_set(error, ERROR_BAD_REQUEST, "An entry of %s is not valid UTF-8.", field);
    }
    return true;
}

static size_t extend_match(const StopString *stop, size_t matched, char byte)
{
    while (matched && stop->text.bytes[matched] != byte)
        matched = stop->borders[matched];
    return matched + (stop->text.bytes[matched] == byte);
}

static void add_string(Stops *stops, Text text)
{
    StopString stop = {arena_text(&stops->arena, text), ARENA_ARRAY(&stops->arena, uint16_t, text.length + 1), 0};
    for (size_t length = 2; length <= text.length; length++)
        stop.borders[length] = (uint16_t)extend_match(&stop, stop.borders[length - 1], text.bytes[length - 1]);
    array_push(&stops->strings, stop);
}

static bool refuse_regex(Text regex, const char *problem, int status, Error *error)
{
    PCRE2_UCHAR reason[256];
    pcre2_get_error_message(status, reason, sizeof reason);
    return error_set(error, ERROR_BAD_REQUEST, "The stop_regex \"%.*s\" %s: %s.",
                     (int)MIN(regex.length, QUOTED_BYTES_MAX), regex.bytes, problem, reason);
}

static bool add_regex(Stops *stops, Text text, Error *error)
{
    /* ALT_BSUX reads \uXXXX, as Python does. */
    const uint32_t options = PCRE2_UTF | PCRE2_UCP | PCRE2_ALT_BSUX | PCRE2_NEVER_BACKSLASH_C;
    int status;
    size_t offset;
    pcre2_code *code = pcre2_compile((PCRE2_SPTR)text.bytes, text.length, options, &status, &offset, NULL);
    if (!code)
        return refuse_regex(text, "is not valid", status, error);
    pcre2_jit_compile(code, PCRE2_JIT_PARTIAL_SOFT); /* if this fails, the interpreter runs it */
    array_push(&stops->regexes, (StopRegex){arena_text(&stops->arena, text), code, 0});
    if (!stops->match) {
        stops->match = pcre2_match_data_create(1, NULL);
        stops->limits = pcre2_match_context_create(NULL);
        CHECK(stops->match && stops->limits);
        pcre2_set_match_limit(stops->limits, BACKTRACKS_MAX);
    }
    return true;
}

Stops *stops_create(const Text *strings, size_t string_count, const Text *regexes, size_t regex_count, Error *error)
{
    if (!check_stops("stop", strings, string_count, STRINGS_MAX, error) ||
        !check_stops("stop_regex", regexes, regex_count, REGEXES_MAX, error))
        return NULL;
    Stops *stops = NEW(Stops);
    for (size_t i = 0; i < string_count; i++)
        if (strings[i].length)
            add_string(stops, strings[i]);
    for (size_t i = 0; i < regex_count; i++) {
        if (regexes[i].length && !add_regex(stops, regexes[i], error)) {
            stops_destroy(stops);
            return NULL;
        }
    }
    return stops;
}

void stops_destroy(Stops *stops)
{
    if (!stops)
        return;
    for (size_t i = 0; i < stops->regexes.count; i++)
        pcre2_code_free(stops->regexes.items[i].code);
    pcre2_match_data_free(stops->match);
    pcre2_match_context_free(stops->limits);
    free(stops->strings.items);
    free(stops->regexes.items);
    arena_release(&stops->arena);
    free(stops);
}

static void note_match(StopScan *scan, Text stop, size_t start, size_t end)
{
    if (!scan->has_matched || start < scan->settled_bytes)
        *scan = (StopScan){.has_matched = true, .settled_bytes = start, .match_end = end, .stop = stop};
}

static void note_possible_match(StopScan *scan, size_t start)
{
    if (!scan->has_matched)
        scan->settled_bytes = MIN(scan->settled_bytes, start);
}

static void scan_string(StopString *stop, Text output, size_t from, StopScan *scan)
{
    for (size_t at = from; at < output.length; at++) {
        stop->matched_bytes = extend_match(stop, stop->matched_bytes, output.bytes[at]);
        if (stop->matched_bytes == stop->text.length) {
            note_match(scan, stop->text, at + 1 - stop->text.length, at + 1);
            return;
        }
    }
    note_possible_match(scan, output.length - stop->matched_bytes);
}

static int match_regex(const Stops *stops, const StopRegex *stop, Text output, uint32_t options)
{
    return pcre2_match(stop->code, (PCRE2_SPTR)output.bytes, output.length, stop->resume_offset,
                       options | PCRE2_PARTIAL_SOFT | PCRE2_NOTEMPTY | PCRE2_NO_UTF_CHECK, stops->match, stops->limits);
}

static bool scan_regex(const Stops *stops, StopRegex *stop, Text output, StopScan *scan, Error *error)
{
    int status = match_regex(stops, stop, output, 0);
    if (status == PCRE2_ERROR_JIT_STACKLIMIT)
        status = match_regex(stops, stop, output, PCRE2_NO_JIT);
    const size_t *offsets = pcre2_get_ovector_pointer(stops->match);
    if (status >= 0) {
        note_match(scan, stop->text, offsets[0], offsets[1]);
        return true;
    }
    if (status != PCRE2_ERROR_PARTIAL && status != PCRE2_ERROR_NOMATCH)
        return refuse_regex(stop->text, "is too costly to match", status, error);
    stop->resume_offset = status == PCRE2_ERROR_PARTIAL ? MAX(offsets[0], stop->resume_offset) : output.length;
    note_possible_match(scan, stop->resume_offset);
    return true;
}

bool stops_scan(Stops *stops, Text output, StopScan *scan, Error *error)
{
    CHECK(output.length >= stops->scanned_bytes || stops->last.has_matched);
    if (!stops->last.has_matched && output.length > stops->scanned_bytes) {
        StopScan found = {.settled_bytes = output.length};
        for (size_t i = 0; i < stops->regexes.count; i++)
            if (!scan_regex(stops, &stops->regexes.items[i], output, &found, error))
                return false;
        for (size_t i = 0; i < stops->strings.count; i++)
            scan_string(&stops->strings.items[i], output, stops->scanned_bytes, &found);
        stops->scanned_bytes = output.length;
        stops->last = found;
    }
    *scan = stops->last;
    return true;
}
