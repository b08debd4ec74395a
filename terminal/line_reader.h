/* Reads a file or a pipe line by line, in bounded memory. A byte-order mark, and the CR of a CRLF, are left out. */
#pragma once

#include <stdint.h>

#include "common/error.h"
#include "common/text.h"

enum {
    LINE_BLOCK_BYTES = 1 << 16,
};

typedef struct {
    Text text;      /* without its line end; valid until the next is read */
    int64_t number; /* from 1 */
    int64_t end;    /* the offset of the next line */
    bool has_newline;
    bool is_too_long; /* `text` is then only its start */
} Line;

/* LineReader reader = {.descriptor = ..., .name = ..., .line_bytes_max = ...}; reads from where the descriptor is. */
typedef struct {
    int descriptor;
    const char *name; /* for messages */
    size_t line_bytes_max;

    Line line;
    TextBuffer gathered;
    size_t block_start;
    size_t block_end;
    char block[LINE_BLOCK_BYTES];
} LineReader;

/* Sets `*line` to NULL at the end of the input. Refuses UTF-16. */
bool line_reader_next(LineReader *reader, const Line **line, Error *error);
bool line_reader_rewind(LineReader *reader, Error *error);
/* Leaves the descriptor open. */
void line_reader_release(LineReader *reader);

/* Without the spaces and tabs around it. */
Text line_trim(Text line);
