/* One choice's text as a list of blocks: reasoning, content and tool calls, in the order in which the model wrote them.
 * A whole reply reads the blocks; a stream steps through their changes. */
#pragma once

#include "tokenizer_proc/generation/choice.h"
#include "tokenizer_proc/parsers/reply_parser.h"

typedef struct {
    ReplyPart part;
    TextBuffer text; /* a tool call's arguments */
    Text id;         /* 24 hexadecimal digits, to which each API adds its prefix */
    Text tool_name;
    int32_t tool_index;
} Block;

typedef struct {
    ARRAY(Block) blocks;
    int32_t tool_call_count;
    int32_t reasoning_tokens;

    /* Private */
    Arena *arena;
    ReplyParser *parser;
    bool is_complete;
    size_t parsed_bytes;
    bool has_left_reasoning;
    size_t stepped_blocks;
    size_t stepped_bytes;
    bool is_block_open;
} ChatReply;

/* `setup` needs no sink. The reply must not move afterwards. */
void chat_reply_start(ChatReply *reply, ReplyParserSetup setup, Arena *arena);
void chat_reply_release(ChatReply *reply);

/* Parses what the choice has gained. */
void chat_reply_update(ChatReply *reply, const Choice *choice);
/* In place of updates, for a text that no choice wrote. It counts no tokens. */
void chat_reply_parse_whole(ChatReply *reply, Text text);

/* Appends the text of all blocks of one part. */
void chat_reply_join(const ChatReply *reply, ReplyPart part, TextBuffer *out);

typedef enum {
    BLOCK_OPENED,
    BLOCK_GREW,
    BLOCK_CLOSED,
} BlockChange;

/* Valid until the next update. */
typedef struct {
    BlockChange change;
    const Block *block;
    size_t index;
    Text text; /* what it grew by */
} BlockStep;

/* The next change that no earlier call has given. Each block opens, grows and closes before the next one opens. */
bool chat_reply_step(ChatReply *reply, BlockStep *step);
