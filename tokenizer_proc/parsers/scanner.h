/* Reading text that may not all have arrived.
 *
 * A reader is written as if the text were whole. If it ever looks past the end, the scanner is marked as starved, and
 * whatever it concluded is thrown away until there is more. That is why no result depends on how the text was cut. */
#pragma once

#include "common/text.h"

enum {
    SCANNER_END = -1,
};

typedef struct {
    Text text;
    size_t position;
    size_t furthest; /* the last position that was looked at, before any going back */
    bool starved;
} Scanner;

/* The next byte, or SCANNER_END. */
int scanner_peek(Scanner *scanner);
Text scanner_since(const Scanner *scanner, size_t start);

/* Each steps over what it names and returns true, or stays put. */
bool scanner_take(Scanner *scanner, const char *literal);
bool scanner_take_token(Scanner *scanner, const char *literal); /* after any white space */
bool scanner_take_end(Scanner *scanner);                        /* white space, and then nothing */
bool scanner_take_one_of(Scanner *scanner, const char *bytes);
bool scanner_take_run_of(Scanner *scanner, const char *bytes);
bool scanner_take_through(Scanner *scanner, const char *closer, Text *before);
/* After any white space, one value of strict JSON. */
bool scanner_take_json(Scanner *scanner, Text *value);

void scanner_skip_space(Scanner *scanner);

/* Steps to the first place where `mark` is, or where the text ends in a beginning of it, or else to the end. */
void scanner_seek(Scanner *scanner, const char *mark);
