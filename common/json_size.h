/* A parsed document can take hundreds of times the room of its text, so a client's JSON is measured before it is
 * parsed. That goes for JSON within its strings too. */
#pragma once

#include "common/error.h"
#include "common/text.h"

enum {
    JSON_VALUES_MAX = 16 << 20,    /* a parsed value takes some 40 times the room of its shortest text */
    JSON_CONTAINERS_MAX = 1 << 20, /* and an array or object 300 times */
};

/* Of any number of texts. Empty when zeroed. */
typedef struct {
    size_t values;
    size_t containers;
} JsonSize;

/* Adds `text`, which need not be valid. Fails, naming `what`, if the sum is over a limit. */
bool json_size_add(JsonSize *size, Text text, const char *what, Error *error);
