/* Hugging Face splits text by Unicode 16, and the PCRE2 of the supported systems may know only Unicode 14. So patterns
 * search a text in which each character added since then is replaced by an old one of the same category and length. */
#pragma once

#include "common/text.h"

/* Returns `text`, which is valid UTF-8, or a changed copy of it in `room`. */
Text recent_characters_disguise(Text text, TextBuffer *room);
