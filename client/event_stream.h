/* Reads server-sent events that have one line of data each, as all the streams of SGLang's and OpenAI's APIs do. */
#pragma once

#include "common/text.h"

/* EventStream stream = {.take = ..., .context = ...}; */
typedef struct {
    void (*take)(void *context, Text data); /* for each event but the closing [DONE]; a NUL or a newline follows it */
    void *context;
    TextBuffer unread;
} EventStream;

void event_stream_receive(EventStream *stream, Text bytes);
/* Takes a last line that lacks its newline, if `is_whole`, and frees the stream. */
void event_stream_finish(EventStream *stream, bool is_whole);
