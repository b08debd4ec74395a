/* Lets pytest call the templates and the parsers. Each line of input is a JSON request, and each line of output is
 * {"text": ...} or {"error": ...}. */
#include <stdio.h>
#include <stdlib.h>

#include "common/json_writer.h"
#include "tokenizer_proc/parsers/formats.h"
#include "tokenizer_proc/parsers/reply_parser.h"
#include "tokenizer_proc/parsers/tool_choice.h"
#include "tokenizer_proc/template/chat_template.h"
#include "tokenizer_proc/template/jinja/jinja.h"

static const char *string_or_null(const Json *request, const char *key)
{
    return json_get(request, key) ? json_text(json_get(request, key)).bytes : NULL;
}

static bool render_jinja(const Json *request, TextBuffer *out, Error *error)
{
    Jinja *jinja = jinja_compile(json_text(json_get(request, "source")), error);
    bool ok = jinja && jinja_render(jinja, json_get(request, "variables"), out, error);
    jinja_destroy(jinja);
    return ok;
}

static bool render_chat(const Json *request, TextBuffer *out, Error *error)
{
    ChatTemplateSource source = {
        .folder = string_or_null(request, "folder"),
        .file = string_or_null(request, "file"),
        .name = string_or_null(request, "name"),
        .default_kwargs = string_or_null(request, "default_kwargs"),
    };
    Conversation conversation = {
        .messages = json_get(request, "messages"),
        .tools = json_get(request, "tools"),
        .kwargs = json_get(request, "kwargs"),
        .reasoning_effort = json_text(json_get(request, "reasoning_effort")),
        .add_generation_prompt = json_is_true(json_get(request, "add_generation_prompt")),
        .continue_final_message = json_is_true(json_get(request, "continue_final_message")),
    };
    ChatTemplate *chat_template = chat_template_load(&source, error);
    bool ok = chat_template && chat_template_render(chat_template, &conversation, out, error);
    chat_template_destroy(chat_template);
    return ok;
}

static void write_call(void *writer, const ReplyDelta *delta)
{
    if (delta->part != REPLY_TOOL_CALL)
        return;
    json_begin_object(writer, NULL);
    json_write_text(writer, "name", delta->tool_name);
    json_write_verbatim(writer, "arguments", delta->text);
    json_end_object(writer);
}

/* Detects the parsers from a template's source, and reads the calls in a reply. */
static bool parse_reply(const Json *request, TextBuffer *out, Error *error)
{
    JsonWriter writer = {.out = out};
    Text source = json_text(json_get(request, "source"));
    ReplyParserSetup setup = {.tools = json_get(request, "tools"), .sink = write_call, .context = &writer};
    if (!tool_format_choose("auto", source, &setup.tool_format, error) ||
        !reasoning_format_choose("auto", source, &setup.reasoning_format, error))
        return false;
    json_begin_object(&writer, NULL);
    json_write_string(&writer, "tool_parser", tool_format_name(setup.tool_format));
    json_write_string(&writer, "reasoning_parser", reasoning_format_name(setup.reasoning_format));
    json_begin_array(&writer, "calls");
    ReplyParser *parser = reply_parser_create(&setup);
    reply_parser_feed(parser, json_text(json_get(request, "reply")));
    reply_parser_finish(parser);
    reply_parser_destroy(parser);
    json_end_array(&writer);
    json_end_object(&writer);
    return true;
}

static bool write_schema(const Json *request, TextBuffer *out, Error *error)
{
    const Json *tools = json_get(request, "tools");
    return tools_check(tools, error) &&
           tool_choice_write_schema(tools, json_text(json_get(request, "name")),
                                    json_is_true(json_get(request, "parallel")), out, error);
}

static bool answer(const Json *request, TextBuffer *out, Error *error)
{
    Text action = json_text(json_get(request, "action"));
    if (text_is(action, "jinja"))
        return render_jinja(request, out, error);
    if (text_is(action, "chat"))
        return render_chat(request, out, error);
    if (text_is(action, "parse"))
        return parse_reply(request, out, error);
    CHECK(text_is(action, "schema"));
    return write_schema(request, out, error);
}

int main(void)
{
    char *line = NULL;
    size_t capacity = 0;
    for (ssize_t length; (length = getline(&line, &capacity, stdin)) > 0;) {
        Error error;
        Json *request;
        CHECK(json_parse((Text){line, (size_t)length - 1}, &request, &error));
        TextBuffer text = {0};
        TextBuffer reply = {0};
        JsonWriter writer = {.out = &reply};
        json_begin_object(&writer, NULL);
        if (answer(request, &text, &error))
            json_write_text(&writer, "text", text_buffer_view(&text));
        else
            json_write_string(&writer, "error", error.message);
        json_end_object(&writer);
        CHECK(puts(reply.bytes) >= 0 && fflush(stdout) == 0);
        text_buffer_release(&reply);
        text_buffer_release(&text);
        json_release(request);
    }
    free(line);
    return 0;
}
