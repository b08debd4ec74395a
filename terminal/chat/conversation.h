/* The turns of a chat and its settings, and the request that they make. */
#pragma once

#include "common/command_flags.h"
#include "common/text.h"

/* NaN, 0 tokens and a seed of -1 leave the choice to the server. */
typedef struct {
    double temperature;
    double top_p;
    double min_p;
    double frequency_penalty;
    double presence_penalty;
    double repetition_penalty;
    int32_t top_k;
    int32_t max_tokens;
    int32_t seed;
} Sampling;

typedef struct {
    TextBuffer question;
    TextBuffer answer;
} Turn;

typedef struct {
    Sampling sampling;
    const char *extra_body; /* a JSON object to lay over each request, or NULL */
    TextBuffer system;
    ARRAY(Turn) turns;
} Conversation;

Conversation conversation_make(void);
void conversation_release(Conversation *conversation);

void sampling_add_flags(Sampling *sampling, CommandFlags *flags);

/* Asks for a streamed answer to `question`, after the first `turn_count` turns. */
void conversation_write_request(const Conversation *conversation, size_t turn_count, const char *model, Text question,
                                TextBuffer *body);

/* Takes over the turn's buffers. */
void conversation_add(Conversation *conversation, Turn turn);
/* Keeps only the first `turn_count` turns. */
void conversation_truncate(Conversation *conversation, size_t turn_count);
void turn_release(Turn *turn);
