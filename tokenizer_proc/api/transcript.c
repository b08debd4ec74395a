#include "tokenizer_proc/api/transcript.h"

static const char assistant[] = "assistant";

void transcript_release(Transcript *transcript)
{
    text_buffer_release(&transcript->messages);
    text_buffer_release(&transcript->parts);
    text_buffer_release(&transcript->reasoning);
    text_buffer_release(&transcript->tool_calls);
}

static JsonWriter begin_item(TextBuffer *items)
{
    JsonWriter writer = {.out = items, .needs_comma = items->length > 0};
    json_begin_object(&writer, NULL);
    return writer;
}

static void move_items(JsonWriter *writer, const char *key, TextBuffer *items)
{
    json_begin_array(writer, key);
    json_write_verbatim(writer, NULL, text_buffer_view(items));
    json_end_array(writer);
    text_buffer_truncate(items, 0);
}

void transcript_end_message(Transcript *transcript)
{
    if (!transcript->role)
        return;
    JsonWriter writer = begin_item(&transcript->messages);
    json_write_string(&writer, "role", transcript->role);
    if (transcript->parts.length)
        move_items(&writer, "content", &transcript->parts);
    else
        json_write_string(&writer, "content", "");
    if (transcript->reasoning.length)
        json_write_text(&writer, "reasoning_content", text_buffer_view(&transcript->reasoning));
    if (transcript->tool_calls.length)
        move_items(&writer, "tool_calls", &transcript->tool_calls);
    if (transcript->tool_call_id.length)
        json_write_text(&writer, "tool_call_id", transcript->tool_call_id);
    json_end_object(&writer);
    text_buffer_truncate(&transcript->reasoning, 0);
    transcript->tool_call_id = TEXT("");
    transcript->role = NULL;
}

static void take_role(Transcript *transcript, const char *role)
{
    if (transcript->role && strcmp(transcript->role, role) != 0)
        transcript_end_message(transcript);
    transcript->role = role;
}

void transcript_add_text(Transcript *transcript, const char *role, Text text)
{
    take_role(transcript, role);
    JsonWriter writer = begin_item(&transcript->parts);
    json_write_string(&writer, "type", "text");
    json_write_text(&writer, "text", text);
    json_end_object(&writer);
}

void transcript_add_image(Transcript *transcript, const char *role, const Json *part)
{
    const Json *source = json_get(part, "source");
    take_role(transcript, role);
    JsonWriter writer = begin_item(&transcript->parts);
    json_write_string(&writer, "type", "image_url");
    json_write_value(&writer, "image_url",
                     source ? json_get(source, json_get(source, "url") ? "url" : "data") : json_get(part, "image_url"));
    json_end_object(&writer);
}

void transcript_add_reasoning(Transcript *transcript, Text text)
{
    take_role(transcript, assistant);
    text_buffer_append(&transcript->reasoning, text);
}

void transcript_add_tool_call(Transcript *transcript, Text id, Text name, Text arguments)
{
    take_role(transcript, assistant);
    JsonWriter writer = begin_item(&transcript->tool_calls);
    json_write_text(&writer, "id", id);
    json_write_string(&writer, "type", "function");
    json_begin_object(&writer, "function");
    json_write_text(&writer, "name", name);
    json_write_text(&writer, "arguments", arguments);
    json_end_object(&writer);
    json_end_object(&writer);
}

bool transcript_add_content(Transcript *transcript, const char *role, const Json *content, const char *key,
                            Error *error)
{
    take_role(transcript, role);
    if (json_kind(content) == JSON_STRING)
        transcript_add_text(transcript, role, json_text(content));
    else if (json_kind(content) != JSON_ARRAY)
        return error_set(error, ERROR_BAD_REQUEST, "%s must be a string or an array, not %s.", key,
                         json_kind_name(content));
    for (size_t i = 0; i < json_count(content); i++) {
        const Json *part = json_at(content, i), *text = json_get(part, "text");
        Text type = json_text(json_get(part, "type"));
        if (text_is(type, "input_image") || text_is(type, "image"))
            transcript_add_image(transcript, role, part);
        else if (json_kind(text) == JSON_STRING)
            transcript_add_text(transcript, role, json_text(text));
        else
            return error_set(error, ERROR_UNSUPPORTED,
                             "%s has a part of type \"%.64s\" with no text; Sluice reads only text and images.", key,
                             type.bytes);
    }
    return true;
}

bool transcript_add_tool_result(Transcript *transcript, Text call_id, const Json *content, const char *key,
                                Error *error)
{
    transcript_end_message(transcript);
    take_role(transcript, "tool");
    transcript->tool_call_id = call_id;
    bool ok = !content || transcript_add_content(transcript, "tool", content, key, error);
    transcript_end_message(transcript);
    return ok;
}

void transcript_write(Transcript *transcript, JsonWriter *writer)
{
    transcript_end_message(transcript);
    if (transcript->messages.length)
        json_write_verbatim(writer, NULL, text_buffer_view(&transcript->messages));
}

void transcript_write_tool(JsonWriter *writer, const Json *definition, const char *schema_key)
{
    json_begin_object(writer, NULL);
    json_write_string(writer, "type", "function");
    json_begin_object(writer, "function");
    json_write_value(writer, "name", json_get(definition, "name"));
    if (json_get(definition, "description"))
        json_write_value(writer, "description", json_get(definition, "description"));
    if (json_get(definition, schema_key))
        json_write_value(writer, "parameters", json_get(definition, schema_key));
    json_end_object(writer);
    json_end_object(writer);
}
