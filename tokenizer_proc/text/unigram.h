/* The "Unigram" model of a tokenizer.json: a word is cut into the pieces whose scores have the highest sum. */
#pragma once

#include "tokenizer_proc/text/tokenizer.h"

typedef struct Unigram Unigram;

/* Borrows the vocabulary. */
Unigram *unigram_create(const Json *model, const Vocabulary *vocabulary, Error *error);
void unigram_destroy(Unigram *model);

/* Appends the tokens of `word`, which is valid UTF-8. A run of characters that no piece covers is one unknown token,
 * or with byte_fallback its bytes. */
void unigram_encode(const Unigram *model, Text word, TokenIds *ids);
