/* Looking inside values. What is not there is undefined; looking inside that is an error. */
#pragma once

#include "tokenizer_proc/template/jinja/value.h"

/* `subject.name` prefers a method and `subject[key]` an item, but each falls back on the other. */
Value value_attribute(Render *render, Value subject, Text name);
Value value_item(Render *render, Value subject, Value key);

/* Follows a filter's `attribute` argument, such as "function.name" or 0. If that is not given, yields `subject`. */
Value value_at_path(Render *render, Value subject, Value path);

/* An omitted bound is none. */
Value value_slice(Render *render, Value subject, Value start, Value stop, Value step);

/* What a loop visits: a list's items, a dictionary's keys, a string's characters, or nothing if it is undefined. */
const List *value_items(Render *render, Value iterable);
size_t value_length(Render *render, Value value);
