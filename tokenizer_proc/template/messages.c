#include "tokenizer_proc/template/messages.h"

#include "common/json_size.h"
#include "common/memory.h"

enum {
    SHORT_ID_CHARACTERS = 9,
};

static bool names_role(Text source, Text role)
{
    for (size_t at = 0; role.length && (at = text_find(source, role, at + 1)) != TEXT_NOT_FOUND;) {
        char quote = source.bytes[at - 1];
        if ((quote == '"' || quote == '\'') && at + role.length < source.length &&
            source.bytes[at + role.length] == quote)
            return true;
    }
    return false;
}

static bool write_role(JsonWriter *writer, const Json *message, const MessageStyle *style, Error *error)
{
    static const char *const roles[] = {"system", "user", "assistant", "tool"};
    Text role = json_text(json_get(message, "role"));
    bool known = false;
    for (size_t i = 0; i < COUNT_OF(roles); i++)
        known |= text_is(role, roles[i]);
    if (known || names_role(style->source, role))
        json_write_text(writer, "role", role);
    else if (text_is(role, "developer") || text_is(role, "function"))
        json_write_string(writer, "role", text_is(role, "developer") ? "system" : "tool");
    else
        return error_set(error, ERROR_BAD_REQUEST,
                         "role must be system, developer, user, assistant or tool, not \"%.*s\".",
                         TEXT_ARGUMENTS(role));
    return true;
}

static bool append_part(TextBuffer *text, const Json *part, Error *error)
{
    Text type = json_text(json_get(part, "type"));
    const Json *value =
        json_kind(part) == JSON_STRING ? part : json_get(part, text_is(type, "refusal") ? "refusal" : "text");
    if (json_kind(value) == JSON_STRING) {
        text_buffer_append(text, json_text(value));
        return true;
    }
    if (type.length && !text_is(type, "text"))
        return error_set(error, ERROR_BAD_REQUEST, "This model takes no content of the type \"%.*s\".",
                         TEXT_ARGUMENTS(type));
    return error_set(error, ERROR_BAD_REQUEST, "A content part needs a string in \"text\".");
}

/* Parts become lines. */
static bool append_content(TextBuffer *text, const Json *content, Error *error)
{
    if (json_kind(content) == JSON_NULL || json_kind(content) == JSON_STRING) {
        text_buffer_append(text, json_text(content));
        return true;
    }
    if (json_kind(content) != JSON_ARRAY)
        return error_set(error, ERROR_BAD_REQUEST, "content must be a string or an array of parts, not %s.",
                         json_kind_name(content));
    for (size_t i = 0; i < json_count(content); i++) {
        text_buffer_append_string(text, i ? "\n" : "");
        if (!append_part(text, json_at(content, i), error))
            return false;
    }
    return true;
}

static void write_content(JsonWriter *writer, Text text, bool has_calls, const MessageStyle *style)
{
    if (has_calls && !text.length && style->null_beside_calls) {
        json_write_null(writer, "content");
    } else if (style->content_as_parts) {
        json_begin_array(writer, "content");
        json_begin_object(writer, NULL);
        json_write_string(writer, "type", "text");
        json_write_text(writer, "text", text);
        json_end_object(writer);
        json_end_array(writer);
    } else {
        json_write_text(writer, "content", text);
    }
}

static bool is_image(const Json *part)
{
    return text_is(json_text(json_get(part, "type")), "image_url");
}

static bool has_images(const Json *content)
{
    for (size_t i = 0; i < json_count(content); i++)
        if (is_image(json_at(content, i)))
            return true;
    return false;
}

static bool write_parts(JsonWriter *writer, const Json *content, Text ending, Error *error)
{
    size_t count = json_count(content);
    bool ok = !ending.length || !is_image(json_at(content, count - 1)) ||
              error_set(error, ERROR_BAD_REQUEST, "A message that is to be continued must end with text.");
    json_begin_array(writer, "content");
    for (size_t i = 0; ok && i < count; i++) {
        const Json *part = json_at(content, i);
        json_begin_object(writer, NULL);
        json_write_string(writer, "type", is_image(part) ? "image" : "text");
        if (!is_image(part)) {
            TextBuffer text = {0};
            ok = append_part(&text, part, error);
            text_buffer_append(&text, i + 1 == count ? ending : TEXT(""));
            json_write_text(writer, "text", text_buffer_view(&text));
            text_buffer_release(&text);
        }
        json_end_object(writer);
    }
    json_end_array(writer);
    return ok;
}

static bool convert_content(JsonWriter *writer, const Json *content, bool has_calls, const MessageStyle *style,
                            Text ending, Error *error)
{
    if (style->takes_images && has_images(content))
        return write_parts(writer, content, ending, error);
    TextBuffer text = {0};
    bool ok = append_content(&text, content, error);
    text_buffer_append(&text, ending);
    write_content(writer, text_buffer_view(&text), has_calls, style);
    text_buffer_release(&text);
    return ok;
}

/* Clients send back null for what a reply lacked, but templates test for the key. */
static void write_member(JsonWriter *writer, JsonMember member, const MessageStyle *style)
{
    Text text = json_text(member.value);
    bool is_id = strcmp(member.key, "id") == 0 || strcmp(member.key, "tool_call_id") == 0;
    if (is_id && style->short_ids && text.length > SHORT_ID_CHARACTERS)
        json_write_text(writer, member.key, text_slice(text, text.length - SHORT_ID_CHARACTERS, text.length));
    else if (member.value)
        json_write_value(writer, member.key, member.value);
}

static bool write_arguments(JsonWriter *writer, const Json *given, const MessageStyle *style, Error *error)
{
    TextBuffer text = {0};
    if (given && json_kind(given) != JSON_STRING)
        json_write_value(&(JsonWriter){.out = &text}, NULL, given);
    else
        text_buffer_append(&text, json_text(given).length ? json_text(given) : TEXT("{}"));

    Json *parsed;
    bool ok = json_parse(text_buffer_view(&text), &parsed, error) || error_prefix(error, "function.arguments");
    if (ok && json_kind(parsed) != JSON_OBJECT)
        ok = error_set(error, ERROR_BAD_REQUEST, "function.arguments must hold an object, not %s.",
                       json_kind_name(parsed));
    if (style->arguments_as_text)
        json_write_text(writer, "arguments", text_buffer_view(&text));
    else
        json_write_value(writer, "arguments", parsed);
    json_release(parsed);
    text_buffer_release(&text);
    return ok;
}

static bool write_call(JsonWriter *writer, const Json *call, const MessageStyle *style, Error *error)
{
    const Json *function = json_get(call, "function");
    if (json_kind(json_get(function, "name")) != JSON_STRING)
        return error_set(error, ERROR_BAD_REQUEST, "function.name must be a string.");
    json_begin_object(writer, NULL);
    json_write_string(writer, "type", "function");
    for (JsonMember member = {0}; json_next_member(call, &member);)
        if (strcmp(member.key, "function") != 0 && strcmp(member.key, "type") != 0)
            write_member(writer, member, style);
    json_begin_object(writer, "function");
    json_write_value(writer, "name", json_get(function, "name"));
    bool ok = write_arguments(writer, json_get(function, "arguments"), style, error);
    json_end_object(writer);
    json_end_object(writer);
    return ok;
}

static bool write_calls(JsonWriter *writer, const Json *calls, const MessageStyle *style, Error *error)
{
    if (calls && json_kind(calls) != JSON_ARRAY)
        return error_set(error, ERROR_BAD_REQUEST, "tool_calls must be an array, not %s.", json_kind_name(calls));
    if (!json_count(calls))
        return true;
    json_begin_array(writer, "tool_calls");
    for (size_t i = 0; i < json_count(calls); i++)
        if (!write_call(writer, json_at(calls, i), style, error))
            return error_prefix(error, "tool_calls[%zu]", i);
    json_end_array(writer);
    return true;
}

/* Beside calls, a template that reads `thinking` takes that or content, and refuses both. */
static void write_thinking(JsonWriter *writer, const Json *message)
{
    const Json *reasoning = json_get(message, "reasoning_content"), *content = json_get(message, "content");
    bool has_content = json_text(content).length > 0 || json_count(content) > 0;
    if (reasoning && !json_get(message, "thinking") && !(has_content && json_count(json_get(message, "tool_calls"))))
        json_write_value(writer, "thinking", reasoning);
}

static bool write_message(JsonWriter *writer, const Json *message, const MessageStyle *style, Text ending, Error *error)
{
    if (json_kind(message) != JSON_OBJECT)
        return error_set(error, ERROR_BAD_REQUEST, "A message must be an object, not %s.", json_kind_name(message));
    const Json *calls = json_get(message, "tool_calls");
    json_begin_object(writer, NULL);
    bool ok = write_role(writer, message, style, error) &&
              convert_content(writer, json_get(message, "content"), json_count(calls) > 0, style, ending, error);
    for (JsonMember member = {0}; json_next_member(message, &member);)
        if (strcmp(member.key, "role") != 0 && strcmp(member.key, "content") != 0 &&
            strcmp(member.key, "tool_calls") != 0)
            write_member(writer, member, style);
    if (style->reads_thinking)
        write_thinking(writer, message);
    ok = ok && write_calls(writer, calls, style, error);
    json_end_object(writer);
    return ok;
}

static bool check_size_of_arguments(const Json *messages, Error *error)
{
    JsonSize size = {0};
    for (size_t i = 0; i < json_count(messages); i++) {
        const Json *calls = json_get(json_at(messages, i), "tool_calls");
        for (size_t call = 0; call < json_count(calls); call++) {
            const Json *arguments = json_get(json_get(json_at(calls, call), "function"), "arguments");
            if (!json_size_add(&size, json_text(arguments), "The text of the tool calls' arguments", error))
                return false;
        }
    }
    return true;
}

bool messages_write(JsonWriter *writer, const Json *messages, const MessageStyle *style, Text ending, Error *error)
{
    size_t count = json_count(messages);
    if (json_kind(messages) != JSON_ARRAY || !count)
        return error_set(error, ERROR_BAD_REQUEST, "messages must be an array of at least one message.");
    if (!check_size_of_arguments(messages, error))
        return false;
    json_begin_array(writer, "messages");
    for (size_t i = 0; i < count; i++)
        if (!write_message(writer, json_at(messages, i), style, i + 1 == count ? ending : TEXT(""), error))
            return error_prefix(error, "messages[%zu]", i);
    json_end_array(writer);
    return true;
}
