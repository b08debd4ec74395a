/* Values as text, byte for byte as Python gives them. */
#pragma once

#include "tokenizer_proc/template/jinja/value.h"

/* These write to the render's output: str(), repr() and json.dumps(). */
void value_print(Render *render, Value value);
void value_print_repr(Render *render, Value value);

typedef struct {
    bool ascii_only;
    bool sorts_keys;
    bool has_lines;
    Text indent;
    Text item_separator;
    Text key_separator;
} JsonStyle;

void value_print_json(Render *render, Value value, const JsonStyle *style);

/* str() */
Text value_text(Render *render, Value value);
/* Markup with HTML's special characters replaced, unless the value is markup already. */
Value value_escape(Render *render, Value value);

/* `pattern % values` and `pattern.format(...)` */
Value format_percent(Render *render, Text pattern, Value values);
Value format_braces(Render *render, Text pattern, const List *positional, const Dict *named);
