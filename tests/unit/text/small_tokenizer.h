/* A byte-fallback tokenizer in SentencePiece's style, as a cmocka group's state. Ids below 256 are the bytes. */
#pragma once

#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>

#include <cmocka.h>

enum {
    SMALL_MARK = 256,
    SMALL_A,
    SMALL_B,
    SMALL_MARK_A,
    SMALL_A_B,
    SMALL_MARK_A_B, /* in the vocabulary, but the merges give SMALL_MARK_A and SMALL_B */
    SMALL_BOS,
    SMALL_SIZE,
};

int small_tokenizer_set_up(void **state);
int small_tokenizer_tear_down(void **state);
