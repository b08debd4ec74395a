/* Pieces of JSON that the replies of several routes share. */
#pragma once

#include "tokenizer_proc/api/call.h"

void reply_write_tokens(JsonWriter *writer, const char *key, const int32_t *tokens, size_t count);
/* `state` is one of the choice's hidden states, or NULL for null. */
void reply_write_hidden_state(JsonWriter *writer, const char *key, const Choice *choice, const float *state);
/* The stop token's id, the stop string, or null. */
void reply_write_matched_stop(JsonWriter *writer, const char *key, const Choice *choice);

typedef struct {
    int64_t prompt_tokens;
    int64_t cached_tokens;
    int64_t completion_tokens;
    int64_t reasoning_tokens; /* left at 0 by the two functions that count */
} Usage;

Usage usage_of_choice(const Choice *choice);
/* A prompt counts once, however many choices it has. */
Usage usage_of_call(const Call *call);
/* The members of OpenAI's `usage`. */
void usage_write_members(JsonWriter *writer, const Call *call, Usage usage);
void usage_write(JsonWriter *writer, const Call *call, Usage usage);
