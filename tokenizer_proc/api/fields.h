/* Reading the kinds of field that several routes share. What is read is copied into the call's arena. As in
 * common/json.h, a null field leaves its value as it was, and errors name the field. */
#pragma once

#include "tokenizer_proc/api/call.h"

/* An object within the limits. No text at all is an empty one. Release `*body` whether or not this succeeds. */
bool fields_parse_body(Text text, Json **body, Error *error);

/* Fails if a field asks for something that Sluice does not do. */
bool fields_refuse_unsupported(const Json *body, Error *error);
/* Whether a field asks for anything: it is not null, false or empty, nor a list of such. */
bool fields_is_set(const Json *value);

/* A short string, such as an id. */
bool fields_read_name(Call *call, const Json *value, const char *key, Text *name, Error *error);
/* An array of ids within the vocabulary. */
bool fields_read_tokens(Call *call, const Json *value, const char *key, size_t count_max, TokenList *tokens,
                        Error *error);
/* A string or an array of strings. */
bool fields_read_texts(Call *call, const Json *value, const char *key, TextList *texts, Error *error);
bool fields_require_kind(const Json *value, const char *key, JsonType kind, Error *error);

/* For a field that is one value for the whole batch, or an array with one for each prompt. */
bool fields_pick(const Call *call, const Json *body, const char *key, size_t prompt, const Json **value, Error *error);

/* rid, cache_salt, extra_key, priority and the data-parallel rank, for every prompt of the request. */
bool fields_read_routing(Call *call, const Json *body, Error *error);

bool fields_read_integer(const Json *value, const char *key, int64_t lowest, int64_t highest, int64_t *integer,
                         Error *error);
bool fields_read_bool(const Json *value, const char *key, bool *flag, Error *error);
