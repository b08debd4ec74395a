#include "tokenizer_proc/api/responses_input.h"

#include "tokenizer_proc/api/fields.h"

static bool add_message(Transcript *history, const Json *item, Error *error)
{
    static const struct {
        const char *given;
        const char *role;
    } roles[] = {{"user", "user"}, {"assistant", "assistant"}, {"system", "system"}, {"developer", "system"}};
    for (size_t i = 0; i < COUNT_OF(roles); i++) {
        if (!text_is(json_text(json_get(item, "role")), roles[i].given))
            continue;
        /* Only the reasoning that led to a message belongs with it. */
        if (history->parts.length || history->tool_calls.length)
            transcript_end_message(history);
        return transcript_add_content(history, roles[i].role, json_get(item, "content"), "content", error);
    }
    return error_set(error, ERROR_BAD_REQUEST, "role must be user, assistant, system or developer.");
}

static void add_reasoning(Transcript *history, const Json *item)
{
    const Json *parts = json_get(item, json_count(json_get(item, "content")) ? "content" : "summary");
    for (size_t i = 0; i < json_count(parts); i++)
        transcript_add_reasoning(history, json_text(json_get(json_at(parts, i), "text")));
}

static bool add_item(Transcript *history, const Json *item, Error *error)
{
    Text type = TEXT("message"), call_id = TEXT(""), name = TEXT(""), arguments = TEXT("{}");
    if (!fields_require_kind(item, "An item", JSON_OBJECT, error) || !json_field_text(item, "type", &type, error) ||
        !json_field_text(item, "call_id", &call_id, error) || !json_field_text(item, "name", &name, error) ||
        !json_field_text(item, "arguments", &arguments, error))
        return false;
    if (text_is(type, "message"))
        return add_message(history, item, error);
    if (text_is(type, "function_call_output"))
        return transcript_add_tool_result(history, call_id, json_get(item, "output"), "output", error);
    if (text_is(type, "function_call"))
        transcript_add_tool_call(history, call_id, name, arguments);
    else if (text_is(type, "reasoning"))
        add_reasoning(history, item);
    else
        return error_set(error, ERROR_UNSUPPORTED, "Sluice does not support items of type \"%.64s\".", type.bytes);
    return true;
}

static bool read_history(const Json *body, ResponseStore *store, Transcript *history, Error *error)
{
    Text previous = TEXT("");
    if (!json_field_text(body, "previous_response_id", &previous, error) ||
        (previous.length && !response_store_get(store, previous, STORED_MESSAGES, &history->messages, error)))
        return false;
    const Json *input = json_get(body, "input");
    if (json_kind(input) != JSON_ARRAY)
        return transcript_add_content(history, "user", input, "input", error);
    for (size_t i = 0; i < json_count(input); i++)
        if (!add_item(history, json_at(input, i), error))
            return error_prefix(error, "input[%zu]", i);
    return true;
}

static bool write_messages(JsonWriter *writer, const Json *body, Transcript *history, Error *error)
{
    Text instructions = TEXT("");
    if (!json_field_text(body, "instructions", &instructions, error))
        return false;
    json_begin_array(writer, "messages");
    if (instructions.length) {
        json_begin_object(writer, NULL);
        json_write_string(writer, "role", "system");
        json_write_text(writer, "content", instructions);
        json_end_object(writer);
    }
    transcript_write(history, writer);
    json_end_array(writer);
    return true;
}

static bool write_tools(JsonWriter *writer, const Json *tools, Error *error)
{
    if (tools && !fields_require_kind(tools, "tools", JSON_ARRAY, error))
        return false;
    json_begin_array(writer, "tools");
    for (size_t i = 0; i < json_count(tools); i++) {
        Text type = json_text(json_get(json_at(tools, i), "type"));
        if (!text_is(type, "function"))
            return error_set(error, ERROR_UNSUPPORTED,
                             "tools[%zu] has the type \"%.64s\"; Sluice supports only \"function\".", i, type.bytes);
        transcript_write_tool(writer, json_at(tools, i), "parameters");
    }
    json_end_array(writer);
    return true;
}

bool responses_translate(const Json *body, ResponseStore *store, Transcript *history, Json **turn, Error *error)
{
    *turn = NULL;
    if (json_number(json_get(body, "top_logprobs")) > 0)
        return error_set(error, ERROR_UNSUPPORTED,
                         "top_logprobs is set, but this route reports no logprobs. Use /v1/chat/completions.");
    TextBuffer text = {0};
    JsonWriter writer = {.out = &text};
    json_begin_object(&writer, NULL);
    json_write_value(&writer, "tool_choice", json_get(body, "tool_choice"));
    json_write_value(&writer, "parallel_tool_calls", json_get(body, "parallel_tool_calls"));
    json_write_value(&writer, "response_format", json_get(json_get(body, "text"), "format"));
    json_write_value(&writer, "reasoning_effort", json_get(json_get(body, "reasoning"), "effort"));
    bool ok = read_history(body, store, history, error) && write_messages(&writer, body, history, error) &&
              write_tools(&writer, json_get(body, "tools"), error);
    json_end_object(&writer);
    ok = ok && json_parse(text_buffer_view(&text), turn, error);
    text_buffer_release(&text);
    return ok;
}
