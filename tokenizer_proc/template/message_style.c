/* Learning which shapes of message a template reads, by trying them. */
#include "tokenizer_proc/template/messages.h"

static const char sample_text[] = "[{\"role\": \"user\", \"content\": \"sample_value\"}]";

/* Some templates cannot render without tools. */
static const char sample_tools[] =
    "[{\"type\": \"function\", \"function\": {\"name\": \"sample\", \"description\": \"Sample\", \"parameters\": {"
    "   \"type\": \"object\", \"required\": [],"
    "   \"properties\": {\"sample_key\": {\"type\": \"string\", \"description\": \"Key\"}}}}}]";

static const char sample_call[] =
    "[{\"role\": \"user\", \"content\": \"Hello\"},"
    " {\"role\": \"assistant\", \"tool_calls\": [{\"id\": \"call_0123456789\","
    "   \"function\": {\"name\": \"sample\", \"arguments\": {\"sample_key\": \"sample_value\"}}}]},"
    " {\"role\": \"tool\", \"tool_call_id\": \"call_0123456789\", \"name\": \"sample\", \"content\": \"Done\"}]";

static bool shows(Text prompt, Text part)
{
    return text_find(prompt, part, 0) != TEXT_NOT_FOUND;
}

/* Whether the sample's value comes through, with no Python object printed by accident. */
static bool renders_well(const Jinja *jinja, const char *sample, MessageStyle style)
{
    Error error;
    Json *messages;
    CHECK(json_parse(text_of(sample), &messages, &error));
    TextBuffer text = {0};
    JsonWriter writer = {.out = &text};
    json_begin_object(&writer, NULL);
    json_write_string(&writer, "bos_token", "");
    json_write_string(&writer, "eos_token", "");
    json_write_verbatim(&writer, "tools", text_of(sample_tools));
    json_write_bool(&writer, "add_generation_prompt", true);
    CHECK(messages_write(&writer, messages, &style, TEXT(""), &error));
    json_end_object(&writer);

    Json *variables;
    CHECK(json_parse(text_buffer_view(&text), &variables, &error));
    text_buffer_truncate(&text, 0);
    bool well = jinja_render(jinja, variables, &text, &error);
    Text prompt = text_buffer_view(&text);
    well = well && shows(prompt, TEXT("sample_value")) && !shows(prompt, TEXT("': 'sample_value'")) &&
           !(style.null_beside_calls && shows(prompt, TEXT("None")));
    json_release(variables);
    json_release(messages);
    text_buffer_release(&text);
    return well;
}

MessageStyle message_style_probe(const Jinja *jinja, Text source)
{
    MessageStyle plain = {.source = source,
                          .reads_thinking =
                              shows(source, TEXT("message.thinking")) && !shows(source, TEXT("reasoning_content"))};
    MessageStyle parts = plain;
    parts.content_as_parts = true;
    MessageStyle base =
        !renders_well(jinja, sample_text, plain) && renders_well(jinja, sample_text, parts) ? parts : plain;

    /* In order of preference: whole ids, arguments as an object, and the null that clients send. */
    for (int attempt = 0; attempt < 8; attempt++) {
        MessageStyle style = base;
        style.short_ids = attempt & 4;
        style.arguments_as_text = attempt & 2;
        style.null_beside_calls = !(attempt & 1);
        if (renders_well(jinja, sample_call, style))
            return style;
    }
    return base;
}
