/* UTF-8, strictly: no surrogates, no overlong forms, nothing past U+10FFFF. */
#pragma once

#include <stdint.h>

#include "common/text.h"

enum {
    UTF8_INVALID = -1,    /* these bytes begin no character */
    UTF8_INCOMPLETE = -2, /* the input ends inside a character that could still be valid */
    UTF8_REPLACEMENT = 0xfffd,
};

/* Reads one character from `length` > 0 bytes and returns how many it took. For broken input, `code_point` is one of
 * the negative values above and the count covers the bytes that one U+FFFD stands for, as in Python and Rust. */
size_t utf8_decode(const char *bytes, size_t length, int32_t *code_point);

bool utf8_is_valid(Text text);
size_t utf8_count(Text text);
void utf8_append(TextBuffer *buffer, int32_t code_point);
