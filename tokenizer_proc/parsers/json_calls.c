/* The formats whose arguments are JSON. These are passed on as the model wrote them, so no digit is lost. */
#include "tokenizer_proc/parsers/syntax.h"

bool call_take_name(Scanner *scanner, ToolCall *call)
{
    scanner_skip_space(scanner);
    size_t start = scanner->position;
    size_t end = start;
    call->function = NULL;
    for (size_t i = 0; i < json_count(call->tools); i++) {
        const Json *function = tool_function(json_at(call->tools, i));
        if (scanner_take(scanner, function_name(function).bytes) && scanner->position > end) {
            call->function = function;
            end = scanner->position;
        }
        scanner->position = start;
    }
    scanner->position = end;
    return call->function != NULL;
}

bool call_take_closer(Scanner *scanner, const char *closer)
{
    return scanner_take_token(scanner, closer) || scanner_take_end(scanner);
}

bool call_take_arguments(Scanner *scanner, ToolCall *call)
{
    Text object;
    if (!scanner_take_json(scanner, &object) || object.bytes[0] != '{')
        return false;
    text_buffer_append(&call->arguments, object);
    return true;
}

/* NULL for any other value, which may be too large to parse. */
static Json *parse_string(Text value)
{
    Json *string = NULL;
    if (value.bytes[0] == '"')
        json_parse(value, &string, &(Error){0});
    return string;
}

/* Some models put the object in a string, as OpenAI's API does. */
static bool set_arguments(ToolCall *call, Text value)
{
    Json *string = parse_string(value);
    Scanner scanner = {.text = string ? json_text(string) : value};
    bool ok = call_take_arguments(&scanner, call) && scanner_take_end(&scanner);
    json_release(string);
    return ok;
}

bool call_read_json(Scanner *scanner, ToolCall *call)
{
    if (!scanner_take_token(scanner, "{"))
        return false;
    Text name = TEXT("null");
    Text arguments = {0};
    bool has_other_members = false;
    do {
        Text key;
        Text value;
        if (!scanner_take_json(scanner, &key) || key.bytes[0] != '"' || !scanner_take_token(scanner, ":") ||
            !scanner_take_json(scanner, &value))
            return false;
        if (text_is(key, "\"name\""))
            name = value;
        else if (text_is(key, "\"arguments\"") || text_is(key, "\"parameters\""))
            arguments = text_is(value, "null") ? TEXT("{}") : value;
        else
            has_other_members = true;
    } while (scanner_take_token(scanner, ","));
    /* Arguments under some other key would be lost. */
    if (!scanner_take_token(scanner, "}") || (has_other_members && !arguments.length))
        return false;

    Json *decoded = parse_string(name);
    call->function = tools_find_function(call->tools, json_text(decoded));
    json_release(decoded);
    return call->function && set_arguments(call, arguments.length ? arguments : TEXT("{}"));
}

bool call_read_hermes(Scanner *scanner, ToolCall *call)
{
    return call_read_json(scanner, call) && call_take_closer(scanner, "</tool_call>");
}

/* Older models write a list of JSON objects, and newer ones NAME[ARGS]{...}. */
bool call_read_mistral(Scanner *scanner, ToolCall *call)
{
    if (!call_take_name(scanner, call))
        return call_read_json(scanner, call);
    Text id;
    bool has_mark = scanner_take(scanner, "[CALL_ID]") ? scanner_take_through(scanner, "[ARGS]", &id)
                                                       : scanner_take_token(scanner, "[ARGS]");
    return has_mark && call_take_arguments(scanner, call);
}

bool call_read_deepseek_v3(Scanner *scanner, ToolCall *call)
{
    return scanner_take_token(scanner, DEEPSEEK_CALL_BEGIN) && scanner_take_token(scanner, "function") &&
           scanner_take_token(scanner, DEEPSEEK_SEPARATOR) && call_take_name(scanner, call) &&
           scanner_take_token(scanner, "```json") && call_take_arguments(scanner, call) &&
           scanner_take_token(scanner, "```") && call_take_closer(scanner, DEEPSEEK_CALL_END);
}

bool call_read_deepseek_v31(Scanner *scanner, ToolCall *call)
{
    return scanner_take_token(scanner, DEEPSEEK_CALL_BEGIN) && call_take_name(scanner, call) &&
           scanner_take_token(scanner, DEEPSEEK_SEPARATOR) && call_take_arguments(scanner, call) &&
           call_take_closer(scanner, DEEPSEEK_CALL_END);
}
