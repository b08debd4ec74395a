#include "tp_worker/grammar/schema.h"

#include <string.h>

#include "tp_worker/grammar/grammar.h"
#include "tp_worker/grammar/regex.h"

enum {
    NORMAL_BYTES_MAX = 4 * GRAMMAR_SOURCE_BYTES_MAX,
};

/* XGrammar's own allows leading zeros. */
#define IPV4_BYTE "(25[0-5]|2[0-4][0-9]|1[0-9][0-9]|[1-9]?[0-9])"
#define IPV4_PATTERN "^(" IPV4_BYTE "\\.){3}" IPV4_BYTE "$"

#define IS_AMONG(key, ...) is_among(key, (const char *const[]){__VA_ARGS__, NULL})
#define HAS_ANY(schema, ...) has_any(schema, (const char *const[]){__VA_ARGS__, NULL})

static bool is_among(const char *key, const char *const *keys)
{
    while (*keys && strcmp(key, *keys) != 0)
        keys++;
    return *keys != NULL;
}

static bool has_any(const Json *schema, const char *const *keys)
{
    while (*keys && !json_has(schema, *keys))
        keys++;
    return *keys != NULL;
}

static bool write_members(JsonWriter *writer, const Json *schemas, Error *error)
{
    for (JsonMember member = {0}; json_next_member(schemas, &member);) {
        json_write_key(writer, text_of(member.key));
        if (!schema_write_normal(writer, member.value, error))
            return false;
    }
    return true;
}

/* A required member that is not described becomes a property, with the schema of an additional one. */
static bool write_properties(JsonWriter *writer, const Json *schema, Error *error)
{
    const Json *properties = json_get(schema, "properties"), *required = json_get(schema, "required");
    const Json *additional = json_get(schema, "additionalProperties");
    json_begin_object(writer, NULL);
    if (!write_members(writer, properties, error))
        return false;
    for (size_t i = 0; i < json_count(required); i++) {
        const Json *name = json_at(required, i);
        if (json_kind(name) != JSON_STRING || json_has(properties, json_text(name).bytes))
            continue;
        if (json_kind(additional) == JSON_BOOL && !json_is_true(additional))
            return error_set(error, ERROR_BAD_REQUEST, "\"%.200s\" is required, but is not among the properties.",
                             json_text(name).bytes);
        json_write_key(writer, json_text(name));
        if (json_kind(additional) == JSON_OBJECT)
            json_write_value(writer, NULL, additional); /* as it is, or nested copies would multiply */
        else
            json_write_bool(writer, NULL, true);
        if (writer->out->length > NORMAL_BYTES_MAX)
            return error_set(error, ERROR_BAD_REQUEST, "It has too many required members that it does not describe.");
    }
    json_end_object(writer);
    return true;
}

static bool write_pattern(JsonWriter *writer, Text pattern, Error *error)
{
    TextBuffer normal = {0};
    bool ok = regex_normalize(pattern, true, &normal, error) || error_prefix(error, "pattern");
    json_write_text(writer, NULL, text_buffer_view(&normal));
    text_buffer_release(&normal);
    return ok;
}

static bool write_keyword(JsonWriter *writer, const char *key, const Json *value, Error *error)
{
    JsonType kind = json_kind(value);
    bool ok = true;
    if (kind == JSON_STRING && strcmp(key, "pattern") == 0)
        return write_pattern(writer, json_text(value), error);
    if (IS_AMONG(key, "items", "additionalProperties", "propertyNames"))
        return schema_write_normal(writer, value, error);
    if (kind == JSON_OBJECT && IS_AMONG(key, "properties", "patternProperties", "$defs", "definitions")) {
        json_begin_object(writer, NULL);
        ok = write_members(writer, value, error);
        json_end_object(writer);
    } else if (kind == JSON_ARRAY && IS_AMONG(key, "prefixItems", "anyOf", "oneOf", "allOf")) {
        json_begin_array(writer, NULL);
        for (size_t i = 0; ok && i < json_count(value); i++)
            ok = schema_write_normal(writer, json_at(value, i), error);
        json_end_array(writer);
    } else {
        json_write_value(writer, NULL, value);
    }
    return ok;
}

bool schema_write_normal(JsonWriter *writer, const Json *schema, Error *error)
{
    if (json_kind(schema) != JSON_OBJECT) {
        json_write_value(writer, NULL, schema);
        return true;
    }
    const Json *required = json_get(schema, "required"), *properties = json_get(schema, "properties");
    bool adds_required = json_kind(required) == JSON_ARRAY && json_count(required) > 0 &&
                         (!properties || json_kind(properties) == JSON_OBJECT) &&
                         !json_has(schema, "patternProperties");
    json_begin_object(writer, NULL);
    for (JsonMember member = {0}; json_next_member(schema, &member);) {
        if (adds_required && strcmp(member.key, "properties") == 0)
            continue;
        if (strcmp(member.key, "format") == 0 && text_is(json_text(member.value), "ipv4") &&
            !json_has(schema, "pattern")) {
            json_write_string(writer, "pattern", IPV4_PATTERN);
            continue;
        }
        json_write_key(writer, text_of(member.key));
        if (!write_keyword(writer, member.key, member.value, error))
            return false;
    }
    if (adds_required) {
        json_write_key(writer, TEXT("properties"));
        if (!write_properties(writer, schema, error))
            return false;
    }
    if (HAS_ANY(schema, "minItems", "maxItems") && !HAS_ANY(schema, "items", "prefixItems", "unevaluatedItems"))
        json_write_bool(writer, "items", true);
    if (HAS_ANY(schema, "required", "minProperties", "maxProperties") &&
        !HAS_ANY(schema, "properties", "patternProperties", "additionalProperties", "unevaluatedProperties"))
        json_write_bool(writer, "additionalProperties", true);
    json_end_object(writer);
    return true;
}

bool schema_normalize(Text source, TextBuffer *normal, Error *error)
{
    Json *schema;
    if (!json_parse(source, &schema, &(Error){0})) {
        text_buffer_append(normal, source);
        return true;
    }
    bool ok = schema_write_normal(&(JsonWriter){.out = normal}, schema, error);
    json_release(schema);
    return ok;
}
