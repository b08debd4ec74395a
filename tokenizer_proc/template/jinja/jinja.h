/* Jinja, as Transformers sets it up for chat templates: trim_blocks, lstrip_blocks, loop controls, the generation tag,
 * immutable lists and dictionaries, and its own tojson, raise_exception and strftime_now. There is no loader, so no
 * include, import or extends. Integers have 64 bits.
 *
 * Templates come with downloaded models, so a render is bounded in steps, depth, memory and output. */
#pragma once

#include "common/error.h"
#include "common/json.h"
#include "common/text.h"

typedef struct Jinja Jinja;

/* `source` is copied. An error names the line. */
Jinja *jinja_compile(Text source, Error *error);
void jinja_destroy(Jinja *jinja);

/* `variables` is an object. Appends to `out`, or nothing on failure. Any number of threads may render at once. */
bool jinja_render(const Jinja *jinja, const Json *variables, TextBuffer *out, Error *error);
