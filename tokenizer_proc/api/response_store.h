/* The latest replies of /v1/responses, in memory, for GET and for previous_response_id. Any thread may use it. */
#pragma once

#include "common/error.h"
#include "common/text.h"

typedef struct ResponseStore ResponseStore;

enum {
    STORED_RESPONSES_MAX = 8192,
    STORED_BYTES_MAX = 256 << 20,
};

typedef enum {
    STORED_REPLY,    /* the JSON that the client got */
    STORED_MESSAGES, /* the conversation up to and including it, as Transcript.messages */
    STORED_PART_COUNT,
} StoredPart;

ResponseStore *response_store_create(void);
void response_store_destroy(ResponseStore *store);

/* Copies all three. Those used longest ago make room. */
void response_store_put(ResponseStore *store, Text id, Text reply, Text messages);
/* Appends the part to `out`. An unknown id is ERROR_NOT_FOUND, here and below. */
bool response_store_get(ResponseStore *store, Text id, StoredPart part, TextBuffer *out, Error *error);
bool response_store_delete(ResponseStore *store, Text id, Error *error);
