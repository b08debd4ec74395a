/* One line of a batch's input: {"custom_id": ..., "method": "POST", "url": ..., "body": {...}}. */
#pragma once

#include "common/json.h"

typedef struct {
    Json *document;
    const Json *custom_id; /* a string, or NULL if the line has none */
    const char *route;
    const Json *body;
} BatchRequest;

/* Even after a failure, `custom_id` may be set and the request must be released. */
bool batch_request_parse(BatchRequest *request, Text line, Error *error);
void batch_request_release(BatchRequest *request);

/* The body to send. It never asks for a stream, and names `model` if it names none and that is not NULL. */
void batch_request_write_body(const BatchRequest *request, const char *model, TextBuffer *out);
