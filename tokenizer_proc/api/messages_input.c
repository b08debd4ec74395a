#include "tokenizer_proc/api/messages_input.h"

#include "tokenizer_proc/api/fields.h"
#include "tokenizer_proc/api/transcript.h"

static Text text_at(const Json *object, const char *key)
{
    return json_text(json_get(object, key));
}

static bool add_tool_use(Transcript *transcript, const Json *block, Error *error)
{
    const Json *input = json_get(block, "input");
    if (!fields_require_kind(input, "The input of a tool_use block", JSON_OBJECT, error))
        return false;
    TextBuffer arguments = {0};
    json_write_value(&(JsonWriter){.out = &arguments}, NULL, input);
    transcript_add_tool_call(transcript, text_at(block, "id"), text_at(block, "name"), text_buffer_view(&arguments));
    text_buffer_release(&arguments);
    return true;
}

static bool add_block(Transcript *transcript, const char *role, const Json *block, Error *error)
{
    Text type = text_at(block, "type");
    if (text_is(type, "tool_use"))
        return add_tool_use(transcript, block, error);
    if (text_is(type, "tool_result"))
        return transcript_add_tool_result(transcript, text_at(block, "tool_use_id"), json_get(block, "content"),
                                          "A tool_result's content", error);
    if (text_is(type, "text")) {
        transcript_add_text(transcript, role, text_at(block, "text"));
        return fields_require_kind(json_get(block, "text"), "The text of a text block", JSON_STRING, error);
    }
    if (text_is(type, "image"))
        transcript_add_image(transcript, role, block);
    else if (text_is(type, "thinking"))
        transcript_add_reasoning(transcript, text_at(block, "thinking"));
    else if (!text_is(type, "redacted_thinking"))
        return error_set(error, ERROR_UNSUPPORTED, "Sluice does not support content blocks of type \"%.64s\".",
                         type.bytes);
    return true;
}

static bool add_message(Transcript *transcript, const Json *message, Error *error)
{
    static const char *const roles[] = {"user", "assistant", "system"};
    const char *role = NULL;
    for (size_t i = 0; i < COUNT_OF(roles); i++)
        if (text_is(text_at(message, "role"), roles[i]))
            role = roles[i];
    if (!role)
        return error_set(error, ERROR_BAD_REQUEST, "role must be user, assistant or system.");

    const Json *content = json_get(message, "content");
    if (json_kind(content) != JSON_ARRAY)
        return transcript_add_content(transcript, role, content, "content", error);
    for (size_t i = 0; i < json_count(content); i++)
        if (!add_block(transcript, role, json_at(content, i), error))
            return false;
    return true;
}

static bool write_messages(JsonWriter *writer, const Json *body, Error *error)
{
    const Json *system = json_get(body, "system"), *messages = json_get(body, "messages");
    Transcript transcript = {0};
    bool ok = fields_require_kind(messages, "messages", JSON_ARRAY, error) &&
              (json_count(messages) > 0 || error_set(error, ERROR_BAD_REQUEST, "messages must not be empty.")) &&
              (!fields_is_set(system) || transcript_add_content(&transcript, "system", system, "system", error));
    for (size_t i = 0; ok && i < json_count(messages); i++)
        ok = add_message(&transcript, json_at(messages, i), error) || error_prefix(error, "messages[%zu]", i);

    /* Here a last message from the assistant is the start of the reply. */
    json_write_bool(writer, "continue_final_message", transcript.role && strcmp(transcript.role, "assistant") == 0);
    json_begin_array(writer, "messages");
    transcript_write(&transcript, writer);
    json_end_array(writer);
    transcript_release(&transcript);
    return ok;
}

static bool write_tools(JsonWriter *writer, const Json *tools, Error *error)
{
    if (tools && !fields_require_kind(tools, "tools", JSON_ARRAY, error))
        return false;
    json_begin_array(writer, "tools");
    for (size_t i = 0; i < json_count(tools); i++) {
        const Json *tool = json_at(tools, i);
        Text type = text_at(tool, "type");
        if (type.length && !text_is(type, "custom"))
            return error_set(error, ERROR_UNSUPPORTED,
                             "tools[%zu] has the type \"%.64s\"; Sluice has no built-in tools.", i, type.bytes);
        transcript_write_tool(writer, tool, "input_schema");
    }
    json_end_array(writer);
    return true;
}

static bool write_tool_choice(JsonWriter *writer, const Json *choice, Error *error)
{
    Text type = text_at(choice, "type");
    if (!choice)
        return true;
    if (text_is(type, "auto") || text_is(type, "none"))
        json_write_text(writer, "tool_choice", type);
    else if (text_is(type, "any"))
        json_write_string(writer, "tool_choice", "required");
    else if (text_is(type, "tool"))
        json_write_value(writer, "tool_choice", choice);
    else
        return error_set(error, ERROR_BAD_REQUEST,
                         "tool_choice must be an object whose type is auto, any, tool or none.");
    json_write_bool(writer, "parallel_tool_calls", !json_is_true(json_get(choice, "disable_parallel_tool_use")));
    return true;
}

static void write_thinking(JsonWriter *writer, const Json *body)
{
    const Json *thinking = json_get(body, "thinking");
    if (!thinking)
        return;
    bool is_on = !text_is(text_at(thinking, "type"), "disabled");
    json_begin_object(writer, "chat_template_kwargs");
    json_write_bool(writer, "thinking", is_on);
    json_write_bool(writer, "enable_thinking", is_on);
    for (JsonMember member = {0}; json_next_member(json_get(body, "chat_template_kwargs"), &member);)
        json_write_value(writer, member.key, member.value);
    json_end_object(writer);
}

bool messages_translate(const Json *body, Json **turn, Error *error)
{
    *turn = NULL;
    TextBuffer text = {0};
    JsonWriter writer = {.out = &text};
    json_begin_object(&writer, NULL);
    json_write_value(&writer, "response_format", json_get(json_get(body, "output_config"), "format"));
    write_thinking(&writer, body);
    bool ok = write_messages(&writer, body, error) && write_tools(&writer, json_get(body, "tools"), error) &&
              write_tool_choice(&writer, json_get(body, "tool_choice"), error);
    json_end_object(&writer);
    ok = ok && json_parse(text_buffer_view(&text), turn, error);
    text_buffer_release(&text);
    return ok;
}
