/* The ways in which models mark their reasoning and their tool calls. Formats are constants; NULL means none. */
#pragma once

#include "common/error.h"
#include "common/text.h"

typedef struct ReasoningFormat ReasoningFormat;
typedef struct ToolFormat ToolFormat;

/* `name` is the value of --reasoning-parser or --tool-call-parser. "auto" looks at the chat template's source, and may
 * find none. */
bool reasoning_format_choose(const char *name, Text chat_template, const ReasoningFormat **format, Error *error);
bool tool_format_choose(const char *name, Text chat_template, const ToolFormat **format, Error *error);

/* "none" for NULL. */
const char *reasoning_format_name(const ReasoningFormat *format);
const char *tool_format_name(const ToolFormat *format);

/* Whether a reply to this rendered prompt begins inside its reasoning, with no opening mark. False for NULL. */
bool reasoning_format_starts_inside(const ReasoningFormat *format, Text prompt);

Text reasoning_format_end_mark(const ReasoningFormat *format);
/* When a reply starts inside its reasoning, its grammar must bind only after this mark's token. */
Text reasoning_format_answer_mark(const ReasoningFormat *format);
/* Opens the reasoning in a prompt whose reply a grammar could not otherwise follow. NULL does nothing. */
void reasoning_format_prepare_for_grammar(const ReasoningFormat *format, TextBuffer *prompt);

/* Whether the parser needs to see this special token, which must then survive skip_special_tokens. */
bool formats_need_token(const ReasoningFormat *reasoning, const ToolFormat *tools, Text token);
