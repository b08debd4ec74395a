/* Regular expressions as users write them, put so that XGrammar reads them the same way. */
#pragma once

#include "common/error.h"
#include "common/text.h"

/* With `is_in_json`, the expression describes a JSON string's value, and the result describes its escaped text. */
bool regex_normalize(Text source, bool is_in_json, TextBuffer *normal, Error *error);
