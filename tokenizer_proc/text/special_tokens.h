/* The tokens that have a role, and those that go around a prompt. */
#pragma once

#include "tokenizer_proc/text/tokenizer.h"

/* Empty when zeroed. */
typedef struct {
    ARRAY(NamedToken) named;
    TokenFrame single;
    TokenFrame pair;
} SpecialTokens;

/* Reads the roles in tokenizer_config.json and special_tokens_map.json, either of which may be NULL, and adds their
 * tokens to the vocabulary. The result borrows from both files and from the vocabulary. */
void special_tokens_read_roles(SpecialTokens *tokens, Vocabulary *vocabulary, const Json *config, const Json *map);

/* Reads the "post_processor" of tokenizer.json. */
bool special_tokens_read_frame(SpecialTokens *tokens, const Json *post_processor, const Json *config, Error *error);

int32_t special_tokens_find(const SpecialTokens *tokens, const char *name); /* or TOKEN_NONE */
void special_tokens_release(SpecialTokens *tokens);
