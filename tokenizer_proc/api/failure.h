/* An Error, in the shape that each family of clients expects. */
#pragma once

#include "common/error.h"
#include "tokenizer_proc/http/http.h"

typedef enum {
    DIALECT_NATIVE,
    DIALECT_OPENAI,
    DIALECT_RESPONSES,
    DIALECT_ANTHROPIC,
} Dialect;

/* Each ends the exchange. The status follows from the error's kind. */
void failure_reply(HttpExchange *exchange, Dialect dialect, const Error *error);
void failure_end_stream(HttpExchange *exchange, Dialect dialect, const Error *error);

void failure_reply_unauthorized(HttpExchange *exchange, Dialect dialect);
void failure_reply_wrong_method(HttpExchange *exchange, Dialect dialect, const char *allowed_methods);

/* For HttpHandler.write_refusal. The route is not known then. */
void failure_write_unreadable(TextBuffer *body, int status, const Error *error);
