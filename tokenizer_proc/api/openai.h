/* What OpenAI's completions and chat completions have in common: a few fields, and the envelope around the choices. */
#pragma once

#include "tokenizer_proc/api/reply_parts.h"

typedef struct {
    const char *object; /* the type of the reply, or of each chunk */
    Text model_name;    /* as the client gave it */
    bool ends_with_usage;
    bool repeats_usage;
    bool returns_token_ids;
} OpenAiEnvelope;

/* `model`, which is echoed unchecked, and `stream`. Also refuses the fields that Sluice does not support. */
bool openai_read_basics(Call *call, const Json *body, Text *model_name, Error *error);
/* Those, stream_options and return_token_ids. */
bool openai_read_envelope(Call *call, const Json *body, OpenAiEnvelope *envelope, Error *error);

/* A whole reply. Its choices go between the two. */
void openai_begin_reply(JsonWriter *writer, const Call *call, const OpenAiEnvelope *envelope);
void openai_end_reply(JsonWriter *writer, const Call *call, Usage usage);

/* An event with one choice. That choice's members, less its index, go between the two. */
JsonWriter openai_begin_chunk(Call *call, const OpenAiEnvelope *envelope, const Choice *choice);
void openai_end_chunk(JsonWriter *writer, const Call *call, const OpenAiEnvelope *envelope, Usage usage);
void openai_end_stream(Call *call, const OpenAiEnvelope *envelope, Usage usage);

/* A choice's last members: `finish_reason` (NULL while it runs), and what comes with the end. */
void openai_write_ending(JsonWriter *writer, const OpenAiEnvelope *envelope, const Choice *choice,
                         const char *finish_reason);
