/* The "Precompiled" normalizer: SentencePiece's table of replacements, a double-array trie over UTF-8. */
#pragma once

#include "common/error.h"
#include "common/text.h"

typedef struct CharacterMap CharacterMap;

/* An empty table changes nothing. */
CharacterMap *character_map_create(Text base64, Error *error);
void character_map_destroy(CharacterMap *map);

/* `text` is valid UTF-8, and so is what is appended. */
void character_map_append(const CharacterMap *map, Text text, TextBuffer *out);
