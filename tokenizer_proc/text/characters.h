/* Character classes as Hugging Face's tokenizers define them. All text here is valid UTF-8. */
#pragma once

#include <stdint.h>

#include "common/text.h"

/* Where the character that ends at `end` > 0 starts. */
size_t character_start(Text text, size_t end);

/* Where the white space that starts at `start` ends, and where that which ends at `end` starts. */
size_t white_space_end(Text text, size_t start);
size_t white_space_start(Text text, size_t end);

/* Whether the character that starts at `start`, or ends at `end`, can be part of a word. False at the text's edge. */
bool is_word_at(Text text, size_t start);
bool is_word_before(Text text, size_t end);
