/* The normalizers that treat each character by itself. All text here is valid UTF-8. */
#pragma once

#include <stdint.h>

#include "common/text.h"

/* Appends what becomes of one character. */
typedef void CharacterRule(int32_t character, TextBuffer *out);

CharacterRule character_lowercase;
CharacterRule character_drop_marks;
CharacterRule character_drop_accents; /* the marks that take no space */
CharacterRule character_clean;        /* drops controls, and makes all white space a space */
CharacterRule character_space_ideographs;

void character_rule_append(CharacterRule *rule, Text text, TextBuffer *out);
