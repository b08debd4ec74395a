/* One line of a batch's output: {"id": ..., "custom_id": ..., "response": {...}, "error": {...}}. */
#pragma once

#include "common/json.h"

typedef struct {
    const char *id;        /* the entry's */
    const Json *custom_id; /* or NULL */
    int64_t line_number;   /* in the input */
    int32_t status;        /* 0 if the request was never sent */
    const Json *body;
    const char *error_code; /* NULL for a success */
    Text error_message;
} BatchResult;

/* With its newline. */
void batch_result_write(const BatchResult *result, TextBuffer *line);

typedef enum {
    RESULT_FOREIGN, /* not a line that batch_result_write makes */
    RESULT_SUCCESS,
    RESULT_FAILURE,
} ResultKind;

/* Unless the line is foreign, `*id` and `*custom_id` are borrowed from it. */
ResultKind batch_result_read(const Json *line, Text *id, Text *custom_id);

/* Whether this could be what a crash left of a result. */
bool batch_result_is_fragment(Text text);
