/* A request's `tools`, and the grammar that makes a model call them.
 * A tool is {"type": "function", "function": {"name", "parameters", ...}}, or the inner object alone. */
#pragma once

#include "common/error.h"
#include "common/json.h"
#include "common/text.h"

/* Checks that `tools` is NULL or an array of named functions whose parameters, if any, are a well-formed schema. */
bool tools_check(const Json *tools, Error *error);

/* Appends the JSON schema of a reply that holds only calls: for tool_choice "required" (an empty `only_name`) one or,
 * if `parallel`, more; for a named function, exactly one. Fails if there are no tools or none has that name.
 * Parse the reply with ReplyParserSetup's tools_forced. */
bool tool_choice_write_schema(const Json *tools, Text only_name, bool parallel, TextBuffer *schema, Error *error);
