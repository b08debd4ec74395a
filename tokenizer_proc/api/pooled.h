/* What the routes that embed and rerank share: prompts that yield one vector, and that vector. */
#pragma once

#include "tokenizer_proc/api/call.h"

/* Fails unless the model is a classifier, or with `classifies` false an embedder. */
bool pooled_require_model(const Call *call, bool classifies, Error *error);

/* A text as the model wants it, without its frame. */
bool pooled_tokenize(Call *call, Text text, TokenList *tokens, Error *error);
/* Frames one text, or a pair. Under --allow-auto-truncate, they are cut to fit the context with their frame whole. */
void pooled_frame(Call *call, TokenList first, const TokenList *second, Prompt *prompt);
/* Once the prompts have their tokens. It also reads the fields that all routes have. */
bool pooled_finish_prompts(Call *call, const Json *body, Error *error);

/* An embedding, or a score for each label. */
int32_t pooled_width(const ServedModel *model);
/* Fills in the first `count` values: of an embedding that is cut to that size and then normalized if it should be, or
 * of the scores. False for a choice that was aborted. */
bool pooled_values(const Choice *choice, int32_t count, float *values);
void pooled_write_meta_info(JsonWriter *writer, const Choice *choice);
