#include "tokenizer_proc/parsers/tool_choice.h"

#include "common/json_writer.h"
#include "common/memory.h"
#include "tokenizer_proc/parsers/syntax.h"

const Json *tool_function(const Json *tool)
{
    return json_has(tool, "function") ? json_get(tool, "function") : tool;
}

Text function_name(const Json *function)
{
    return json_text(json_get(function, "name"));
}

const Json *tools_find_function(const Json *tools, Text name)
{
    for (size_t i = 0; i < json_count(tools); i++)
        if (text_equal(function_name(tool_function(json_at(tools, i))), name))
            return tool_function(json_at(tools, i));
    return NULL;
}

static bool check_type(const Json *type, Error *error)
{
    static const char *const types[] = {"array", "boolean", "integer", "null", "number", "object", "string"};
    for (size_t i = 0; i < COUNT_OF(types); i++)
        if (text_is(json_text(type), types[i]))
            return true;
    return error_set(error, ERROR_BAD_REQUEST, "\"%.*s\" is not a type of JSON Schema.",
                     TEXT_ARGUMENTS(json_text(type)));
}

static bool check_string(const Json *value, Error *error)
{
    return json_kind(value) == JSON_STRING ||
           error_set(error, ERROR_BAD_REQUEST, "Expected a string, not %s.", json_kind_name(value));
}

static bool check_schema(const Json *schema, Error *error);

typedef enum {
    HOLDS_ONE = 1,
    HOLDS_ARRAY = 2,
    HOLDS_OBJECT = 4,
} Holds;

typedef struct {
    const char *name;
    Holds holds;
    bool (*check)(const Json *value, Error *error);
} Keyword;

static bool check_keyword(const Keyword *keyword, const Json *value, Error *error)
{
    if (json_kind(value) == JSON_ARRAY && (keyword->holds & HOLDS_ARRAY)) {
        for (size_t i = 0; keyword->check && i < json_count(value); i++)
            if (!keyword->check(json_at(value, i), error))
                return false;
        return true;
    }
    if (json_kind(value) == JSON_OBJECT && (keyword->holds & HOLDS_OBJECT)) {
        for (JsonMember member = {0}; json_next_member(value, &member);)
            if (!keyword->check(member.value, error))
                return error_prefix(error, "%s", member.key);
        return true;
    }
    if (keyword->holds & HOLDS_ONE)
        return keyword->check(value, error);
    return error_set(error, ERROR_BAD_REQUEST, "Expected %s, not %s.",
                     keyword->holds & HOLDS_ARRAY ? "an array" : "an object", json_kind_name(value));
}

static bool check_schema(const Json *schema, Error *error)
{
    static const Keyword keywords[] = {
        {"type", HOLDS_ONE | HOLDS_ARRAY, check_type},
        {"required", HOLDS_ARRAY, check_string},
        {"enum", HOLDS_ARRAY, NULL},
        {"$ref", HOLDS_ONE, check_string},
        {"items", HOLDS_ONE | HOLDS_ARRAY, check_schema},
        {"additionalProperties", HOLDS_ONE, check_schema},
        {"properties", HOLDS_OBJECT, check_schema},
        {"$defs", HOLDS_OBJECT, check_schema},
        {"definitions", HOLDS_OBJECT, check_schema},
        {"prefixItems", HOLDS_ARRAY, check_schema},
        {"allOf", HOLDS_ARRAY, check_schema},
        {"anyOf", HOLDS_ARRAY, check_schema},
        {"oneOf", HOLDS_ARRAY, check_schema},
    };
    if (json_kind(schema) != JSON_OBJECT && json_kind(schema) != JSON_BOOL)
        return error_set(error, ERROR_BAD_REQUEST, "A schema must be an object, not %s.", json_kind_name(schema));
    for (size_t i = 0; i < COUNT_OF(keywords); i++) {
        const Json *value = json_get(schema, keywords[i].name);
        if (value && !check_keyword(&keywords[i], value, error))
            return error_prefix(error, "%s", keywords[i].name);
    }
    return true;
}

static bool check_tool(const Json *tool, Error *error)
{
    const Json *type = json_get(tool, "type");
    if (type && !text_is(json_text(type), "function"))
        return error_set(error, ERROR_BAD_REQUEST, "Only tools of the type \"function\" are supported, not \"%.*s\".",
                         TEXT_ARGUMENTS(json_text(type)));
    const Json *function = tool_function(tool);
    if (!function_name(function).length)
        return error_set(error, ERROR_BAD_REQUEST, "A function needs a name.");
    const Json *parameters = json_get(function, "parameters");
    return !parameters || check_schema(parameters, error) || error_prefix(error, "parameters");
}

bool tools_check(const Json *tools, Error *error)
{
    if (tools && json_kind(tools) != JSON_ARRAY)
        return error_set(error, ERROR_BAD_REQUEST, "tools must be an array, not %s.", json_kind_name(tools));
    for (size_t i = 0; i < json_count(tools); i++)
        if (!check_tool(json_at(tools, i), error))
            return error_prefix(error, "tools[%zu]", i);
    return true;
}

static void write_moved(JsonWriter *writer, const char *key, const Json *value, const char *root);

/* A schema that is moved under `root` must have its own references moved too. */
static void write_moved_members(JsonWriter *writer, const Json *object, const char *root)
{
    for (JsonMember member = {0}; json_next_member(object, &member);) {
        Text reference = json_text(member.value);
        if (strcmp(member.key, "$ref") != 0 || !text_starts_with(reference, TEXT("#"))) {
            write_moved(writer, member.key, member.value, root);
            continue;
        }
        char *moved = string_format("%s%s", root, reference.bytes + 1);
        json_write_string(writer, member.key, moved);
        free(moved);
    }
}

static void write_moved(JsonWriter *writer, const char *key, const Json *value, const char *root)
{
    if (json_kind(value) == JSON_OBJECT) {
        json_begin_object(writer, key);
        write_moved_members(writer, value, root);
        json_end_object(writer);
    } else if (json_kind(value) == JSON_ARRAY) {
        json_begin_array(writer, key);
        for (size_t i = 0; i < json_count(value); i++)
            write_moved(writer, NULL, json_at(value, i), root);
        json_end_array(writer);
    } else {
        json_write_value(writer, key, value);
    }
}

static void write_parameters(JsonWriter *writer, const Json *parameters, size_t index)
{
    char *root = string_format("#/$defs/tool%zu", index);
    json_begin_object(writer, strrchr(root, '/') + 1);
    if (!json_has(parameters, "type"))
        json_write_string(writer, "type", "object");
    if (!json_count(parameters))
        json_write_bool(writer, "additionalProperties", false);
    write_moved_members(writer, parameters, root);
    json_end_object(writer);
    free(root);
}

static void write_call_schema(JsonWriter *writer, const Json *function, size_t index)
{
    TextBuffer text = {0};
    text_buffer_append_string(&text, "{\"type\":\"object\",\"properties\":{\"name\":{\"enum\":[");
    json_write_text(&(JsonWriter){.out = &text}, NULL, function_name(function));
    text_buffer_format(&text,
                       "]},\"parameters\":{\"$ref\":\"#/$defs/tool%zu\"}},"
                       "\"required\":[\"name\",\"parameters\"],\"additionalProperties\":false}",
                       index);
    json_write_verbatim(writer, NULL, text_buffer_view(&text));
    text_buffer_release(&text);
}

bool tool_choice_write_schema(const Json *tools, Text only_name, bool parallel, TextBuffer *schema, Error *error)
{
    if (!json_count(tools))
        return error_set(error, ERROR_BAD_REQUEST, "tool_choice asks for a call, but there are no tools.");
    const Json *only = only_name.length ? tools_find_function(tools, only_name) : NULL;
    if (only_name.length && !only)
        return error_set(error, ERROR_BAD_REQUEST, "tool_choice names \"%.*s\", which is not among the tools.",
                         TEXT_ARGUMENTS(only_name));
    size_t count = only ? 1 : json_count(tools);

    JsonWriter writer = {.out = schema};
    json_begin_object(&writer, NULL);
    json_write_string(&writer, "type", "array");
    json_write_integer(&writer, "minItems", 1);
    if (only || !parallel)
        json_write_integer(&writer, "maxItems", 1);
    json_begin_object(&writer, "items");
    json_begin_array(&writer, "anyOf");
    for (size_t i = 0; i < count; i++)
        write_call_schema(&writer, only ? only : tool_function(json_at(tools, i)), i);
    json_end_array(&writer);
    json_end_object(&writer);
    json_begin_object(&writer, "$defs");
    for (size_t i = 0; i < count; i++)
        write_parameters(&writer, json_get(only ? only : tool_function(json_at(tools, i)), "parameters"), i);
    json_end_object(&writer);
    json_end_object(&writer);
    return true;
}
