/* One request's tokens, turned into text as they arrive.
 *
 * Whatever is appended is valid UTF-8: the start of a character waits for its end, and bytes that can form no
 * character become U+FFFD. The text does not depend on how the ids are divided among calls. An id with no token (a
 * padding row of the model's head) adds nothing. */
#pragma once

#include "tokenizer_proc/text/tokenizer.h"

/* Owns no memory. The members are private. */
typedef struct {
    const Tokenizer *tokenizer;
    bool skip_special_tokens;
    bool is_at_start;
    uint8_t pending_length;
    char pending[4];
} Detokenizer;

/* The prompt gives no text. It decides whether the first token's leading space is kept, which SentencePiece-style
 * decoders drop at the very start of a text only. */
void detokenizer_start(Detokenizer *detokenizer, const Tokenizer *tokenizer, const int32_t *prompt, size_t prompt_count,
                       bool skip_special_tokens);

void detokenizer_push(Detokenizer *detokenizer, const int32_t *ids, size_t count, TextBuffer *out);

/* Appends U+FFFD if the output ended inside a character. */
void detokenizer_finish(Detokenizer *detokenizer, TextBuffer *out);
