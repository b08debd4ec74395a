/* What a benchmark request looks like in SGLang's and OpenAI's APIs, and how its reply is read. */
#pragma once

#include "bench/dataset.h"
#include "client/event_stream.h"

typedef enum {
    API_GENERATE,
    API_COMPLETIONS,
    API_CHAT,
} Api;

typedef struct {
    Api api;
    const char *model;
    bool is_streamed;
    bool stops_at_eos;
    bool returns_logprobs;
    int32_t logprob_start;
    const char *adapters;       /* names with commas between, which the requests take in turn; or NULL */
    const char *extra_body;     /* a JSON object to lay over each body, or NULL */
    bool extra_is_for_sampling; /* over the body's sampling_params instead */
} RequestShape;

/* Sets the defaults too. */
void protocol_add_flags(RequestShape *shape, CommandFlags *flags);
bool protocol_check(const RequestShape *shape, Error *error);

const char *protocol_route(const RequestShape *shape);
/* The shape has passed protocol_check. */
void protocol_write_body(const RequestShape *shape, const Prompt *prompt, size_t number, TextBuffer *body);

/* One reply as it arrives: `Reply reply = {.shape = shape};`. */
typedef struct {
    const RequestShape *shape;
    int32_t streamed_tokens; /* so far; OpenAI's chunks do not say, so each one with text counts as one */
    bool has_counts;         /* the server gave the next three */
    int32_t input_tokens;
    int32_t output_tokens;
    int32_t cached_tokens;
    bool is_complete;
    char *failure;
    EventStream stream;
    TextBuffer body; /* unless it is streamed */
} Reply;

void reply_receive(Reply *reply, Text bytes);
/* Frees all but `failure`, which the caller frees. That is NULL only if the request succeeded. */
void reply_finish(Reply *reply, const char *transport_failure);
