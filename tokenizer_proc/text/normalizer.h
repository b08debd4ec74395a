/* The "normalizer" of a tokenizer.json: the changes made to a text before it is split. */
#pragma once

#include "common/error.h"
#include "common/json.h"
#include "tokenizer_proc/text/pattern.h"

typedef struct Normalizer Normalizer;

/* One thread's working memory. The buffers start zeroed, and their owner releases them. */
typedef struct {
    PatternScratch *patterns;
    TextBuffer buffers[2];
} NormalizerScratch;

Normalizer *normalizer_create(const Json *description, Error *error);
void normalizer_destroy(Normalizer *normalizer);

/* Replaces `*text`, which is valid UTF-8. The result lasts until the scratch is next used. */
bool normalizer_apply(const Normalizer *normalizer, NormalizerScratch *scratch, Text *text, Error *error);
