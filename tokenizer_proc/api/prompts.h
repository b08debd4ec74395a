/* Making Request.prompts from a request's texts or token ids. The tokens live in the call's arena. */
#pragma once

#include "tokenizer_proc/api/call.h"

/* A string or an array of ids is one prompt; an array of either is a batch. */
bool prompts_are_batch(const Json *prompts);

/* Makes the prompts, with their tokens and otherwise at their defaults. */
bool prompts_read(Call *call, const Json *prompts, const char *key, Error *error);
/* The same, for a route with its own way from a text to Prompt.tokens. */
typedef bool PromptTokenizer(Call *call, Text text, Prompt *prompt, Error *error);
bool prompts_read_with(Call *call, const Json *prompts, const char *key, PromptTokenizer *tokenize, Error *error);

/* The parts of those. A route that uses them checks each prompt as it is made, so that the rest of a batch is not
 * tokenized in vain. */
bool prompts_add(Call *call, size_t count, const char *key, Error *error);
bool prompts_tokenize(Call *call, Text text, bool add_special_tokens, TokenList *tokens, Error *error);
bool prompts_check_length(const Call *call, size_t index, Error *error);
