/* /parse_function_call and /separate_reasoning: the parsers of chat replies, on a text that the client brings. */
#include "tokenizer_proc/api/chat.h"
#include "tokenizer_proc/api/endpoints.h"
#include "tokenizer_proc/api/fields.h"

/* `*name` comes in as the server's own parser, which "auto" also means. */
static bool read_text_and_parser(const Json *body, const char *parser_key, const char **name, Error *error)
{
    Text given = TEXT("auto");
    if (!fields_require_kind(json_get(body, "text"), "text", JSON_STRING, error) ||
        !json_field_text(body, parser_key, &given, error))
        return false;
    if (!text_is(given, "auto"))
        *name = given.bytes;
    return strcmp(*name, "none") != 0 ||
           error_set(error, ERROR_BAD_REQUEST, "%s must name a parser, unless the server has one.", parser_key);
}

static void parse(Call *call, const Json *body, ReplyParserSetup setup, ChatReply *reply)
{
    chat_reply_start(reply, setup, &call->arena);
    chat_reply_parse_whole(reply, json_text(json_get(body, "text")));
}

static void write_part(JsonWriter *writer, const char *key, const ChatReply *reply, ReplyPart part)
{
    TextBuffer text = {0};
    chat_reply_join(reply, part, &text);
    json_write_text(writer, key, text_buffer_view(&text));
    text_buffer_release(&text);
}

static int64_t find_tool(const Json *tools, Text name)
{
    for (size_t i = 0; i < json_count(tools); i++) {
        const Json *tool = json_at(tools, i), *function = json_get(tool, "function");
        if (text_equal(json_text(json_get(function ? function : tool, "name")), name))
            return (int64_t)i;
    }
    return -1;
}

static bool parse_function_call(Call *call, const Json *body, Error *error)
{
    const char *name = tool_format_name(call->model->tool_format);
    ReplyParserSetup setup = {.tools = json_get(body, "tools")};
    if (!read_text_and_parser(body, "tool_call_parser", &name, error) ||
        !tool_format_choose(name, TEXT(""), &setup.tool_format, error) || !chat_check_tools(setup.tools, error))
        return false;
    ChatReply reply;
    parse(call, body, setup, &reply);
    JsonWriter writer = {.out = &call->out};
    json_begin_object(&writer, NULL);
    write_part(&writer, "normal_text", &reply, REPLY_CONTENT);
    json_begin_array(&writer, "calls");
    for (size_t i = 0; i < reply.blocks.count; i++) {
        const Block *block = &reply.blocks.items[i];
        if (block->part != REPLY_TOOL_CALL)
            continue;
        json_begin_object(&writer, NULL);
        json_write_integer(&writer, "tool_index", find_tool(setup.tools, block->tool_name));
        json_write_text(&writer, "name", block->tool_name);
        json_write_text(&writer, "parameters", text_buffer_view(&block->text));
        json_end_object(&writer);
    }
    json_end_array(&writer);
    json_end_object(&writer);
    chat_reply_release(&reply);
    return true;
}

const Endpoint parse_function_call_endpoint = {.read = parse_function_call};

static bool separate_reasoning(Call *call, const Json *body, Error *error)
{
    const char *name = reasoning_format_name(call->model->reasoning_format);
    ReplyParserSetup setup = {0};
    if (!read_text_and_parser(body, "reasoning_parser", &name, error) ||
        !reasoning_format_choose(name, TEXT(""), &setup.reasoning_format, error))
        return false;
    setup.starts_in_reasoning = reasoning_format_starts_inside(setup.reasoning_format, TEXT(""));
    ChatReply reply;
    parse(call, body, setup, &reply);
    JsonWriter writer = {.out = &call->out};
    json_begin_object(&writer, NULL);
    write_part(&writer, "reasoning_text", &reply, REPLY_REASONING);
    write_part(&writer, "text", &reply, REPLY_CONTENT);
    json_end_object(&writer);
    chat_reply_release(&reply);
    return true;
}

const Endpoint separate_reasoning_endpoint = {.read = separate_reasoning};
