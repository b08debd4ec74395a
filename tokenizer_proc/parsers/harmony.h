/* The pieces of gpt-oss's replies, which are runs of messages: a header, HARMONY_MESSAGE, a body and an end mark. The
 * header names a channel, and for a tool call a recipient. Private to this folder. */
#pragma once

#include "tokenizer_proc/parsers/syntax.h"

#define HARMONY_NAME "gpt-oss"
#define HARMONY_CHANNEL "<|channel|>"
#define HARMONY_MESSAGE "<|message|>"
#define HARMONY_END "<|end|>"
#define HARMONY_TURN "<|start|>assistant"

typedef struct {
    bool is_analysis;
    Text recipient; /* empty unless the message is a call */
} HarmonyHeader;

/* Steps over a header and its mark, or stays put if none is here. A header that ends the reply has no body. */
bool harmony_take_header(Scanner *scanner, HarmonyHeader *header);
/* Reads the body of a call to an offered tool, and its end mark. On failure the scanner may be anywhere. */
bool harmony_take_call(Scanner *scanner, Text recipient, ToolCall *call);
bool harmony_take_end_mark(Scanner *scanner);
/* Steps over at least one byte of a body, and up to what may be its end mark. */
void harmony_skip_body(Scanner *scanner);

bool harmony_is_mark(Text token);
