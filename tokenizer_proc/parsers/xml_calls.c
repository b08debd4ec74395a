/* The formats that write each argument as an element, with no quotes around its value. */
#include "common/json_writer.h"
#include "tokenizer_proc/parsers/syntax.h"

static bool find_lone_json(Text value, Text *json)
{
    Scanner scanner = {.text = value};
    return scanner_take_json(&scanner, json) && scanner_take_end(&scanner);
}

/* Qwen3-Coder: <function=NAME><parameter=KEY>value</parameter></function>. The types come from the tool's schema. */

static bool admits(const Json *schema, const char *type)
{
    const Json *types = json_get(schema, "type");
    if (text_is(json_text(types), type))
        return true;
    for (size_t i = 0; json_kind(types) == JSON_ARRAY && i < json_count(types); i++)
        if (text_is(json_text(json_at(types, i)), type))
            return true;
    const Json *choices = json_get(schema, json_has(schema, "anyOf") ? "anyOf" : "oneOf");
    for (size_t i = 0; json_kind(choices) == JSON_ARRAY && i < json_count(choices); i++)
        if (admits(json_at(choices, i), type))
            return true;
    return false;
}

static const Json *parameter_schema(const Json *function, Text key)
{
    const Json *properties = json_get(json_get(function, "parameters"), "properties");
    for (JsonMember member = {0}; json_next_member(properties, &member);)
        if (text_is(key, member.key))
            return member.value;
    return NULL;
}

/* The template shows the model its past calls with Python's spelling of the constants. */
static Text respell(Text value)
{
    if (text_is(value, "None"))
        return TEXT("null");
    return text_is(value, "True") ? TEXT("true") : text_is(value, "False") ? TEXT("false") : value;
}

static void write_value(JsonWriter *writer, const Json *schema, Text value)
{
    Text json;
    if (find_lone_json(respell(value), &json) && schema &&
        (!admits(schema, "string") || (text_is(json, "null") && admits(schema, "null"))))
        json_write_verbatim(writer, NULL, json);
    else
        json_write_text(writer, NULL, value);
}

static Text without_framing_newlines(Text value)
{
    value = text_slice(value, text_starts_with(value, TEXT("\n")), value.length);
    return text_slice(value, 0, value.length - text_ends_with(value, TEXT("\n")));
}

bool call_read_qwen3_coder(Scanner *scanner, ToolCall *call)
{
    if (!scanner_take_token(scanner, "<function=") || !call_take_name(scanner, call) || !scanner_take(scanner, ">"))
        return false;
    JsonWriter writer = {.out = &call->arguments};
    json_begin_object(&writer, NULL);
    while (scanner_take_token(scanner, "<parameter=")) {
        Text key;
        Text value;
        if (!scanner_take_through(scanner, ">", &key) || !scanner_take_through(scanner, "</parameter>", &value))
            return false;
        json_write_key(&writer, key);
        write_value(&writer, parameter_schema(call->function, key), without_framing_newlines(value));
    }
    json_end_object(&writer);
    return scanner_take_token(scanner, "</function>") && call_take_closer(scanner, "</tool_call>");
}

/* DeepSeek-V3.2: <invoke name="NAME"><parameter name="KEY" string="true">value</parameter></invoke>, with DSML in each
 * tag. A value that is not marked as a string is JSON. */

static bool take_dsml_parameter(Scanner *scanner, JsonWriter *writer)
{
    Text key, value, json;
    if (!scanner_take_through(scanner, "\"", &key) || !scanner_take_token(scanner, "string=\""))
        return false;
    bool is_string = scanner_take(scanner, "true");
    if ((!is_string && !scanner_take(scanner, "false")) || !scanner_take(scanner, "\">") ||
        !scanner_take_through(scanner, "</" DSML "parameter>", &value))
        return false;
    json_write_key(writer, key);
    if (!is_string && find_lone_json(value, &json))
        json_write_verbatim(writer, NULL, json);
    else
        json_write_text(writer, NULL, value);
    return true;
}

static bool take_dsml_parameters(Scanner *scanner, ToolCall *call)
{
    JsonWriter writer = {.out = &call->arguments};
    json_begin_object(&writer, NULL);
    while (scanner_take_token(scanner, "<" DSML "parameter name=\""))
        if (!take_dsml_parameter(scanner, &writer))
            return false;
    json_end_object(&writer);
    return true;
}

/* The model sometimes writes one JSON object in the parameters' place. */
bool call_read_deepseek_v32(Scanner *scanner, ToolCall *call)
{
    if (!scanner_take_token(scanner, "<" DSML "invoke name=\"") || !call_take_name(scanner, call) ||
        !scanner_take(scanner, "\">"))
        return false;
    scanner_skip_space(scanner);
    return (scanner_peek(scanner) == '{' ? call_take_arguments : take_dsml_parameters)(scanner, call) &&
           scanner_take_token(scanner, "</" DSML "invoke>");
}
