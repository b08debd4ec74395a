/* Splits generated text into reasoning, content and tool calls. One parser serves one choice, streamed or not: the
 * joined deltas are the same however the text is cut.
 *
 * Text is held back only while it may belong to a mark or a call. A call is delivered whole, once it is known to be
 * well formed and to name an offered tool; any other comes back as content, so nothing is lost. */
#pragma once

#include <stdint.h>

#include "common/json.h"
#include "common/text.h"
#include "tokenizer_proc/parsers/formats.h"

typedef struct ReplyParser ReplyParser;

typedef enum {
    REPLY_REASONING,
    REPLY_CONTENT,
    REPLY_TOOL_CALL,
} ReplyPart;

/* Valid only during the sink's call. Pieces that end on whole characters give deltas that do too. */
typedef struct {
    ReplyPart part;
    Text text;          /* never empty; for a tool call, all of its arguments as a JSON object */
    Text tool_name;     /* for a tool call */
    int32_t tool_index; /* for a tool call: 0, 1, ... */
} ReplyDelta;

typedef void ReplySink(void *context, const ReplyDelta *delta);

/* With all but the sink zeroed, text passes through as content. */
typedef struct {
    const ReasoningFormat *reasoning_format;
    bool starts_in_reasoning;      /* from reasoning_format_starts_inside */
    const ToolFormat *tool_format; /* NULL when tool_choice is "none" */
    const Json *tools;             /* the request's array, or NULL; the parser retains it */
    bool tools_forced;             /* the reply is bound to tool_choice_write_schema's schema, whatever tool_format */
    ReplySink *sink;
    void *context;
} ReplyParserSetup;

ReplyParser *reply_parser_create(const ReplyParserSetup *setup);
void reply_parser_destroy(ReplyParser *parser);

void reply_parser_feed(ReplyParser *parser, Text piece);
/* Delivers what was held back. Call it once, whatever the reason that the reply ended. */
void reply_parser_finish(ReplyParser *parser);
