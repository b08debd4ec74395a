/* A batch's input file. It is read twice, so that memory holds a small entry for each line and not the requests. */
#pragma once

#include <xxhash.h>

#include "common/memory.h"
#include "terminal/batch/request.h"
#include "terminal/line_reader.h"

enum {
    BATCH_ID_DIGITS = 32,
};

/* A line that is not blank. */
typedef struct {
    int64_t line_number;
    uint64_t line_hash;
    XXH128_hash_t key;            /* of its custom_id */
    int64_t earlier_line_number;  /* of a request with the same custom_id, or 0 */
    char id[BATCH_ID_DIGITS + 1]; /* a hash of all that it asks, however the line spaces and escapes that */
    bool is_bad;

    int64_t result_start; /* where the output has its result */
    int64_t result_bytes; /* 0 while it has none */
} BatchEntry;

typedef struct {
    LineReader reader;
    ARRAY(BatchEntry) entries;
    ARRAY(BatchEntry *) by_key; /* the well-formed ones, sorted */
} BatchInput;

BatchInput *batch_input_open(const char *path, Error *error);
void batch_input_close(BatchInput *input);

/* The entry whose request has this custom_id, or NULL. */
BatchEntry *batch_input_find(const BatchInput *input, Text custom_id);

/* Reads the entry's line again; entries must come in the file's order. `problem` says what is wrong with a bad one.
 * Release the request either way. */
bool batch_input_read(BatchInput *input, const BatchEntry *entry, BatchRequest *request, Error *problem, Error *error);
