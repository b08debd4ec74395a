/* The "decoder" of a tokenizer.json, reduced to what one token's spelling stands for. A decoder whose result depends
 * on a token's neighbours, beyond a space at the start of the text, is refused. */
#pragma once

#include "common/arena.h"
#include "common/error.h"
#include "common/json.h"

typedef enum {
    LEADING_SPACE_KEPT,
    LEADING_SPACE_DROP_ONE,
    LEADING_SPACE_DROP_ALL, /* all of those in the first token */
} LeadingSpace;

typedef struct {
    Text replaced; /* empty if nothing is */
    Text replacement;
    bool is_byte_level;
    bool has_byte_fallback;
    bool is_fused;
    bool separates_tokens;  /* with a space, which is what having no decoder means */
    Text continuing_prefix; /* WordPiece: a token with it gets no such space; empty for other decoders */
    bool joins_punctuation; /* nor then does one that begins with a full stop, a comma or the like */
    LeadingSpace leading_space;
} TokenDecoder;

/* The decoder's texts live in `arena`. */
bool token_decoder_read(TokenDecoder *decoder, const Json *description, Arena *arena, Error *error);

void token_decoder_append(const TokenDecoder *decoder, Text spelling, TextBuffer *bytes);
