/* A conversation and the replies to it, under chat completions, the Responses API and Anthropic's Messages.
 *
 * The `turn` that is read here is a chat completion's body; the other two APIs translate theirs into one. Only these of
 * its members count: messages, tools, tool_choice, parallel_tool_calls, response_format, reasoning_effort,
 * continue_final_message and add_generation_prompt. */
#pragma once

#include "tokenizer_proc/api/chat_reply.h"
#include "tokenizer_proc/api/parameters.h"
#include "tokenizer_proc/api/reply_parts.h"

typedef struct {
    ChatReply *replies; /* for each choice */
    size_t reply_count;
} Chat;

/* Makes the call's one prompt. `body` is the client's own, for the sampling fields and SGLang's extra ones. */
bool chat_read(Call *call, Chat *chat, const Json *turn, const Json *body, const ParameterStyle *style, Error *error);
/* The same for the APIs that have no `n`. */
bool chat_read_single(Call *call, Chat *chat, const Json *turn, const Json *body, const ParameterStyle *style,
                      Error *error);
void chat_release(Chat *chat);

/* A request's `tools`, which may be NULL. */
bool chat_check_tools(const Json *tools, Error *error);

/* The prompt's tokens alone. */
bool chat_tokenize(Call *call, const Json *turn, const Json *body, TokenList *tokens, Error *error);

/* The reply of one choice, brought up to date. */
ChatReply *chat_reply_of(Chat *chat, const Choice *choice);
Usage chat_usage(const Call *call, const Chat *chat);
