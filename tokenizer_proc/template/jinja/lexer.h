/* Cuts a template into tokens, with all white-space control applied and comments dropped. */
#pragma once

#include "common/arena.h"
#include "common/error.h"
#include "common/memory.h"

typedef enum {
    LEXEME_END,
    LEXEME_TEXT,
    LEXEME_PRINT_OPEN,
    LEXEME_PRINT_CLOSE,
    LEXEME_TAG_OPEN,
    LEXEME_TAG_CLOSE,
    LEXEME_NAME,
    LEXEME_SYMBOL,
    LEXEME_STRING, /* its text is unescaped */
    LEXEME_INTEGER,
    LEXEME_REAL,
} LexemeKind;

typedef struct {
    LexemeKind kind;
    int line;
    Text text;
} Lexeme;

typedef ARRAY(Lexeme) Lexemes;

/* Appends the lexemes, LEXEME_END last. Their text lives in `arena`. */
bool lexemes_read(Text source, Arena *arena, Lexemes *lexemes, Error *error);
