/* Finds added tokens in a text: the leftmost, and of those the longest. */
#pragma once

#include "common/vocabulary.h"
#include "tokenizer_proc/text/pattern.h"

typedef struct AddedTokens AddedTokens;

AddedTokens *added_tokens_create(void);
void added_tokens_destroy(AddedTokens *tokens);

/* Borrows `token`. */
void added_tokens_insert(AddedTokens *tokens, Text text, const AddedToken *token);

/* Returns the first token at or after `from`, and the span that it takes, with any white space that it strips. With
 * none, returns TOKEN_NONE and the empty span at the end of the text. */
int32_t added_tokens_find(const AddedTokens *tokens, Text text, size_t from, Span *span);
