/* The tokens of a tokenizer.json: how the file spells each one, and the bytes that it stands for.
 * The tokenizer builds on it, and the workers' grammar engine reads it alone. It does not change once loaded. */
#pragma once

#include <stdint.h>

#include "common/error.h"
#include "common/json.h"
#include "common/text.h"

typedef struct Vocabulary Vocabulary;

/* Reads tokenizer.json in `folder`. */
Vocabulary *vocabulary_load(const char *folder, Error *error);
/* The same from the parsed file, which it does not keep. */
Vocabulary *vocabulary_create(const Json *tokenizer, Error *error);
void vocabulary_destroy(Vocabulary *vocabulary);

/* One more than the highest id. A model may have more embedding rows than this, or fewer. */
int32_t vocabulary_size(const Vocabulary *vocabulary);

/* These take any id. One with no token is empty and not special. */
Text vocabulary_bytes(const Vocabulary *vocabulary, int32_t id); /* in the middle of a text; may hold NUL */
Text vocabulary_spelling(const Vocabulary *vocabulary, int32_t id);
bool vocabulary_is_special(const Vocabulary *vocabulary, int32_t id); /* a control token, such as EOS */

/* Whether decoding drops a space at the very start of a text, as SentencePiece does. */
bool vocabulary_drops_leading_space(const Vocabulary *vocabulary);
