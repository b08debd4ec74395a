/* Plain text within a man page. */
#pragma once

#include "common/text.h"

/* Appends `text` and a newline, so that roff takes none of it for a request or an escape, and prints its dashes and
 * quotes as the ones that a shell reads. */
void roff_append_line(TextBuffer *out, const char *text);
