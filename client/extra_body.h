/* --extra-request-body: a JSON object that is laid over the body of each request. */
#pragma once

#include "common/error.h"
#include "common/text.h"

/* NULL passes. */
bool extra_body_check(const char *extra, Error *error);

/* Lays a checked `extra` over the object in `body`, or over its `member` unless that is NULL. */
void extra_body_merge(const char *extra, const char *member, TextBuffer *body);
