/* Lines typed at the terminal, with libedit's editing and history. The history is never written to a file. */
#pragma once

#include "common/text.h"

typedef struct Editor Editor;

typedef enum {
    TYPED_LINE,
    TYPED_INTERRUPT,
    TYPED_END,
} Typed;

/* Reads standard input, and draws on standard error. */
Editor *editor_create(void);
void editor_destroy(Editor *editor);

/* `*line` has no line end, and is valid until the next call. */
Typed editor_read(Editor *editor, const char *prompt, Text *line);
