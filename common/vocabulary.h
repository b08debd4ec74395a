/* The tokens of a tokenizer.json: how the file spells each one, and the bytes that it stands for.
 * The tokenizer builds on it, and the workers' grammar engine reads it alone. It does not change once loaded. */
#pragma once

#include <stdint.h>

#include "common/error.h"
#include "common/json.h"
#include "common/text.h"

typedef struct Vocabulary Vocabulary;

enum {
    TOKEN_NONE = -1,
};

/* A token that is found in a text before the text is split into words. */
typedef struct {
    int32_t id;
    bool is_normalized; /* looked for after normalizing, not before */
    bool is_whole_word;
    bool strips_left; /* takes the white space on that side with it */
    bool strips_right;
} AddedToken;

/* Reads tokenizer.json in `folder`, and the added tokens of tokenizer_config.json if that is there. */
Vocabulary *vocabulary_load(const char *folder, Error *error);
/* The same from the parsed files, which it does not keep. `config` may be NULL. */
Vocabulary *vocabulary_create(const Json *tokenizer, const Json *config, Error *error);
void vocabulary_destroy(Vocabulary *vocabulary);

/* Makes a string, or an object with a "content", a special token unless it is an added token already. Returns its
 * id, or TOKEN_NONE if there is no text. This is for loading only. */
int32_t vocabulary_add_special(Vocabulary *vocabulary, const Json *token);

/* One more than the highest id. A model may have more embedding rows than this, or fewer. */
int32_t vocabulary_size(const Vocabulary *vocabulary);

/* These take any id. One with no token is empty and not special. */
Text vocabulary_bytes(const Vocabulary *vocabulary, int32_t id);         /* in the middle of a text; may hold NUL */
Text vocabulary_opening_bytes(const Vocabulary *vocabulary, int32_t id); /* as a text's first token */
Text vocabulary_spelling(const Vocabulary *vocabulary, int32_t id);
bool vocabulary_is_special(const Vocabulary *vocabulary, int32_t id); /* a control token, such as EOS */

/* The id with this spelling, or TOKEN_NONE. The second passes over tokens that exist only as added ones. */
int32_t vocabulary_find(const Vocabulary *vocabulary, Text spelling);
int32_t vocabulary_find_in_model(const Vocabulary *vocabulary, Text spelling);

const AddedToken *vocabulary_added_tokens(const Vocabulary *vocabulary, size_t *count);
