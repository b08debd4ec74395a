/* JSON schemas, put so that XGrammar enforces what they say. It allows only the members and items that a schema
 * describes, and requires only those. */
#pragma once

#include "common/json_writer.h"

bool schema_write_normal(JsonWriter *writer, const Json *schema, Error *error);
/* Text that is not JSON is passed on, for XGrammar to refuse. */
bool schema_normalize(Text source, TextBuffer *normal, Error *error);
