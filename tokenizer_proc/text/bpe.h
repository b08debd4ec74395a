/* The "model" of a tokenizer.json: byte-pair encoding of one word. Safe to use from several threads. */
#pragma once

#include "tokenizer_proc/text/tokenizer.h"

typedef struct Bpe Bpe;
typedef struct BpeScratch BpeScratch;

/* Borrows the vocabulary. */
Bpe *bpe_create(const Json *model, const Vocabulary *vocabulary, Error *error);
void bpe_destroy(Bpe *bpe);

/* One thread's working memory. The model keeps those that come back, with the words that they remember. */
BpeScratch *bpe_borrow_scratch(Bpe *bpe);
void bpe_return_scratch(Bpe *bpe, BpeScratch *scratch);

/* Appends the tokens of `word`, which is valid UTF-8. */
void bpe_encode(const Bpe *bpe, BpeScratch *scratch, Text word, TokenIds *ids);
