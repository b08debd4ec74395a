/* The "WordPiece" model of a tokenizer.json: a word is cut into the longest pieces there are, from the left. */
#pragma once

#include "tokenizer_proc/text/tokenizer.h"

typedef struct WordPiece WordPiece;

/* Borrows the vocabulary. */
WordPiece *word_piece_create(const Json *model, const Vocabulary *vocabulary, Error *error);
void word_piece_destroy(WordPiece *model);

/* Appends the tokens of `word`, which is valid UTF-8. A word that cannot be cut whole is one unknown token. */
void word_piece_encode(const WordPiece *model, Text word, TokenIds *ids);
