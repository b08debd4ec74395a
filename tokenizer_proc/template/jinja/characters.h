/* Text as Python's str sees it: a sequence of code points. */
#pragma once

#include <stdint.h>

#include "common/text.h"

typedef enum {
    SIDE_LEFT = 1,
    SIDE_RIGHT = 2,
    SIDE_BOTH = SIDE_LEFT | SIDE_RIGHT,
} Side;

typedef struct {
    int32_t code;
    Text text;
} Character;

/* Takes one character off the non-empty `text`. A broken one reads as U+FFFD. */
Character characters_take_first(Text *text);
Character characters_take_last(Text *text);

/* The byte offset of the character `index`, or the length if there is none. */
size_t characters_offset(Text text, size_t index);

bool character_is_space(int32_t code);

/* Strips the characters of `set`, or white space if that is NULL. */
Text characters_strip(Text text, const Text *set, Side side);

/* Takes a line off the non-empty `text`, ending it where str.splitlines does. */
Text characters_take_line(Text *text, bool keep_end);
