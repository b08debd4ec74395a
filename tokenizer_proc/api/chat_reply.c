#include "tokenizer_proc/api/chat_reply.h"

enum {
    ID_DIGITS = 24,
};

static void take_delta(void *context, const ReplyDelta *delta)
{
    ChatReply *reply = context;
    size_t count = reply->blocks.count;
    if (count == 0 || delta->part == REPLY_TOOL_CALL || reply->blocks.items[count - 1].part != delta->part)
        array_push(&reply->blocks, (Block){.part = delta->part,
                                           .id = request_random_id(reply->arena, "", ID_DIGITS),
                                           .tool_name = arena_text(reply->arena, delta->tool_name),
                                           .tool_index = delta->tool_index});
    text_buffer_append(&reply->blocks.items[reply->blocks.count - 1].text, delta->text);
    reply->tool_call_count += delta->part == REPLY_TOOL_CALL;
}

void chat_reply_start(ChatReply *reply, ReplyParserSetup setup, Arena *arena)
{
    setup.sink = take_delta;
    setup.context = reply;
    *reply = (ChatReply){.arena = arena, .parser = reply_parser_create(&setup)};
}

void chat_reply_release(ChatReply *reply)
{
    for (size_t i = 0; i < reply->blocks.count; i++)
        text_buffer_release(&reply->blocks.items[i].text);
    free(reply->blocks.items);
    reply_parser_destroy(reply->parser);
}

/* The tokens up to and including the one that completes the mark which ends the reasoning; all, if there is none. */
static int32_t count_tokens_through_mark(const Choice *choice)
{
    Text mark = reasoning_format_end_mark(choice->request->reasoning_format);
    TextBuffer bytes = {0};
    size_t count = 0;
    for (bool is_found = false; !is_found && count < choice->tokens.count; count++) {
        size_t from = bytes.length > mark.length ? bytes.length - mark.length : 0;
        text_buffer_append(&bytes, tokenizer_token_bytes(choice->model->tokenizer, choice->tokens.items[count]));
        is_found = text_find(text_buffer_view(&bytes), mark, from) != TEXT_NOT_FOUND;
    }
    text_buffer_release(&bytes);
    return (int32_t)count;
}

static void count_reasoning(ChatReply *reply, const Choice *choice)
{
    if (reply->has_left_reasoning || reply->blocks.count == 0 || reply->blocks.items[0].part != REPLY_REASONING)
        return;
    reply->has_left_reasoning = reply->blocks.count > 1 || reply->is_complete;
    reply->reasoning_tokens =
        reply->has_left_reasoning ? count_tokens_through_mark(choice) : (int32_t)choice->tokens.count;
}

void chat_reply_update(ChatReply *reply, const Choice *choice)
{
    if (reply->is_complete)
        return;
    Text text = choice_text(choice);
    reply_parser_feed(reply->parser, text_slice(text, reply->parsed_bytes, text.length));
    reply->parsed_bytes = text.length;
    reply->is_complete = choice->finish != FINISH_NONE;
    if (reply->is_complete)
        reply_parser_finish(reply->parser);
    count_reasoning(reply, choice);
}

void chat_reply_parse_whole(ChatReply *reply, Text text)
{
    reply_parser_feed(reply->parser, text);
    reply_parser_finish(reply->parser);
    reply->is_complete = true;
}

void chat_reply_join(const ChatReply *reply, ReplyPart part, TextBuffer *out)
{
    for (size_t i = 0; i < reply->blocks.count; i++)
        if (reply->blocks.items[i].part == part)
            text_buffer_append(out, text_buffer_view(&reply->blocks.items[i].text));
}

bool chat_reply_step(ChatReply *reply, BlockStep *step)
{
    if (reply->stepped_blocks == reply->blocks.count)
        return false;
    const Block *block = &reply->blocks.items[reply->stepped_blocks];
    *step = (BlockStep){.change = BLOCK_OPENED, .block = block, .index = reply->stepped_blocks, .text = TEXT("")};
    if (!reply->is_block_open) {
        reply->is_block_open = true;
        reply->stepped_bytes = 0;
        return true;
    }
    if (reply->stepped_bytes < block->text.length) {
        step->change = BLOCK_GREW;
        step->text = text_slice(text_buffer_view(&block->text), reply->stepped_bytes, block->text.length);
        reply->stepped_bytes = block->text.length;
        return true;
    }
    bool may_grow = !reply->is_complete && block->part != REPLY_TOOL_CALL && step->index + 1 == reply->blocks.count;
    if (may_grow)
        return false;
    step->change = BLOCK_CLOSED;
    reply->is_block_open = false;
    reply->stepped_blocks++;
    return true;
}
