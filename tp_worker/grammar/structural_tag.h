/* SGLang takes a structural tag in two forms: XGrammar's own, with a `format`, and a flat one with `structures` and
 * `triggers`. */
#pragma once

#include "common/error.h"
#include "common/text.h"

/* Appends the tag in XGrammar's form, with its schemas as schema.h puts them. */
bool structural_tag_normalize(Text source, TextBuffer *normal, Error *error);
