/* Finds one request's stop strings and stop regexes in its growing output, and says how much of that output can no
 * longer become part of a match and so may be streamed.
 *
 * Scan after every token: then the result does not depend on how many tokens a step yields. */
#pragma once

#include "common/error.h"
#include "common/text.h"

typedef struct Stops Stops;

typedef struct {
    bool has_matched;
    /* Output before this offset is final. With a match, it is where the match starts. Without one, the rest is held
     * back; send that too if the request ends for another reason. It never decreases or splits a character. */
    size_t settled_bytes;
    size_t match_end; /* where to cut instead, to keep the stop in the text */
    Text stop;        /* the string or pattern that matched, owned by the Stops */
} StopScan;

/* Copies its arguments; both counts may be 0. Empty strings and patterns are ignored. A regex that does not compile,
 * and too many or too long stops, are ERROR_BAD_REQUEST. */
Stops *stops_create(const Text *strings, size_t string_count, const Text *regexes, size_t regex_count, Error *error);
void stops_destroy(Stops *stops);

/* `output` is all of the request's text so far, as valid UTF-8; only what is new or held back is read. Of several
 * matches the one that starts first wins. Fails, with ERROR_BAD_REQUEST, only if a regex backtracks without bound. */
bool stops_scan(Stops *stops, Text output, StopScan *scan, Error *error);
