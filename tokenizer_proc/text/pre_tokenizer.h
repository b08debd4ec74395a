/* The "pre_tokenizer" of a tokenizer.json: cuts a text into words, which no token crosses, and respells them in the
 * vocabulary's alphabet. */
#pragma once

#include "common/error.h"
#include "common/json.h"
#include "tokenizer_proc/text/pattern.h"

typedef struct PreTokenizer PreTokenizer;

/* Takes each word in order. A word is never empty, and lasts only for the call. */
typedef struct {
    void (*take)(void *target, Text word);
    void *target;
} WordSink;

PreTokenizer *pre_tokenizer_create(const Json *description, Error *error);
void pre_tokenizer_destroy(PreTokenizer *pre_tokenizer);

/* `text` is valid UTF-8. `is_first` says that nothing, not even an added token, came before it. */
bool pre_tokenizer_run(const PreTokenizer *pre_tokenizer, PatternScratch *scratch, Text text, bool is_first,
                       WordSink sink, Error *error);
