/* A model's tokenizer, read from its tokenizer.json: BPE, WordPiece or Unigram, with Hugging Face's ids.
 * Every function may be called from several threads at once. */
#pragma once

#include <stdint.h>

#include "common/error.h"
#include "common/json.h"
#include "common/memory.h"
#include "common/text.h"
#include "common/vocabulary.h"

typedef struct Tokenizer Tokenizer;
typedef ARRAY(int32_t) TokenIds;

/* A token with a role, from tokenizer_config.json or special_tokens_map.json. */
typedef struct {
    const char *name; /* "bos_token", "eos_token", "pad_token" and so on, as chat templates know it */
    Text text;
    int32_t id;
} NamedToken;

/* Reads tokenizer.json in `folder`, and tokenizer_config.json and special_tokens_map.json if they are there.
 * A part that Sluice does not implement is refused by name. */
Tokenizer *tokenizer_load(const char *folder, Error *error);
void tokenizer_destroy(Tokenizer *tokenizer);

/* Appends to `ids`. `add_special_tokens` adds what the model wants around a plain prompt, such as BOS; pass false for
 * a rendered chat template. Special tokens written in the text are always recognized. Broken UTF-8 is an error. */
bool tokenizer_encode(const Tokenizer *tokenizer, Text text, bool add_special_tokens, TokenIds *ids, Error *error);

/* What goes around one text or two, for a caller that encodes them without special tokens. */
typedef struct {
    TokenIds before;
    TokenIds between; /* empty for one text */
    TokenIds after;
    /* The second text has the token type 1, and so has all from between.items[first_of_second_type] on. */
    bool has_second_type;
    size_t first_of_second_type;
} TokenFrame;

const TokenFrame *tokenizer_frame(const Tokenizer *tokenizer, bool is_pair);

/* Appends valid UTF-8 to `out`: what a Detokenizer with no prompt gives for the same ids. */
void tokenizer_decode(const Tokenizer *tokenizer, const int32_t *ids, size_t count, bool skip_special_tokens,
                      TextBuffer *out);

const Vocabulary *tokenizer_vocabulary(const Tokenizer *tokenizer);

/* One more than the highest id. A model may have more embedding rows than this, or fewer. */
int32_t tokenizer_size(const Tokenizer *tokenizer);

/* What the token adds in the middle of a text, which may be part of a character. Empty for an id with no token.
 * json_write_text turns these bytes into the token's printable text. */
Text tokenizer_token_bytes(const Tokenizer *tokenizer, int32_t id);
/* The token as tokenizer.json spells it, such as "Ġthe" or "<0x0A>". Empty for an id with no token. */
Text tokenizer_token_spelling(const Tokenizer *tokenizer, int32_t id);
/* The id with that spelling, added tokens included, or TOKEN_NONE. */
int32_t tokenizer_token_id(const Tokenizer *tokenizer, Text spelling);
bool tokenizer_is_special(const Tokenizer *tokenizer, int32_t id);

int32_t tokenizer_bos_id(const Tokenizer *tokenizer); /* or TOKEN_NONE */
int32_t tokenizer_eos_id(const Tokenizer *tokenizer); /* or TOKEN_NONE */
const NamedToken *tokenizer_named_tokens(const Tokenizer *tokenizer, size_t *count);

/* tokenizer_config.json, or NULL if the folder has none. */
const Json *tokenizer_config(const Tokenizer *tokenizer);
