/* The "model" of a tokenizer.json: byte-pair encoding of one word. Safe to use from several threads. */
#pragma once

#include "tokenizer_proc/text/merges.h"

typedef struct Bpe Bpe;

/* Borrows the vocabulary. */
Bpe *bpe_create(const Json *model, const Vocabulary *vocabulary, Error *error);
void bpe_destroy(Bpe *bpe);

/* Appends the tokens of `word`, which is valid UTF-8. */
void bpe_encode(const Bpe *bpe, MergeScratch *scratch, Text word, TokenIds *ids);
