#include "common/json.h"

#include <json-c/json.h>
#include <limits.h>
#include <math.h>

#include "common/file.h"

bool json_parse(Text text, Json **document, Error *error)
{
    *document = NULL;
    if (text.length >= INT_MAX)
        return error_set(error, ERROR_BAD_REQUEST, "Invalid JSON: the text is longer than 2 GiB.");
    json_tokener *tokener = json_tokener_new_ex(JSON_DEPTH_MAX);
    CHECK(tokener);
    json_tokener_set_flags(tokener, JSON_TOKENER_STRICT | JSON_TOKENER_VALIDATE_UTF8);

    Json *value = json_tokener_parse_ex(tokener, text.length ? text.bytes : "", (int)text.length);
    size_t end = json_tokener_get_parse_end(tokener);
    /* A bare number or literal ends only when the parser is told that no more is coming. */
    if (json_tokener_get_error(tokener) == json_tokener_continue)
        value = json_tokener_parse_ex(tokener, "", 1);
    enum json_tokener_error status = json_tokener_get_error(tokener);
    json_tokener_free(tokener);

    if (status == json_tokener_success && end == text.length) {
        *document = value;
        return true;
    }
    json_object_put(value);
    if (status == json_tokener_error_depth)
        return error_set(error, ERROR_BAD_REQUEST, "Invalid JSON: nested more than %d deep.", JSON_DEPTH_MAX);
    return error_set(error, ERROR_BAD_REQUEST, "Invalid JSON at byte %zu: %s.", end,
                     status == json_tokener_success ? "unexpected character" : json_tokener_error_desc(status));
}

bool json_parse_file(const char *path, Json **document, Error *error)
{
    *document = NULL;
    TextBuffer contents = {0};
    bool ok = file_read_text(path, &contents, error) &&
              (json_parse(text_buffer_view(&contents), document, error) || error_prefix(error, "%s", path));
    text_buffer_release(&contents);
    if (ok && json_kind(*document) != JSON_OBJECT) {
        ok = error_set(error, ERROR_BAD_REQUEST, "%s holds %s, not a JSON object.", path, json_kind_name(*document));
        json_release(*document);
        *document = NULL;
    }
    return ok;
}

Json *json_retain(const Json *value)
{
    return json_object_get((Json *)value);
}

void json_release(Json *document)
{
    json_object_put(document);
}

void json_merge(Json *object, const Json *overrides)
{
    for (JsonMember member = {0}; json_next_member(overrides, &member);) {
        Json *present = (Json *)json_get(object, member.key);
        if (json_kind(present) == JSON_OBJECT && json_kind(member.value) == JSON_OBJECT)
            json_merge(present, member.value);
        else
            CHECK(json_object_object_add(object, member.key, json_object_get((Json *)member.value)) == 0);
    }
}

JsonType json_kind(const Json *value)
{
    static const JsonType kinds[] = {
        [json_type_null] = JSON_NULL,     [json_type_boolean] = JSON_BOOL,  [json_type_int] = JSON_INTEGER,
        [json_type_double] = JSON_REAL,   [json_type_string] = JSON_STRING, [json_type_array] = JSON_ARRAY,
        [json_type_object] = JSON_OBJECT,
    };
    return kinds[json_object_get_type(value)];
}

const char *json_kind_name(const Json *value)
{
    static const char *const names[] = {"null",     "a boolean", "an integer", "a number",
                                        "a string", "an array",  "an object"};
    return names[json_kind(value)];
}

bool json_is_number(const Json *value)
{
    return json_kind(value) == JSON_INTEGER || json_kind(value) == JSON_REAL;
}

bool json_is_true(const Json *value)
{
    return json_kind(value) == JSON_BOOL && json_object_get_boolean(value);
}

int64_t json_integer(const Json *value)
{
    return json_kind(value) == JSON_INTEGER ? json_object_get_int64(value) : 0;
}

uint64_t json_unsigned(const Json *value)
{
    return json_kind(value) == JSON_INTEGER ? json_object_get_uint64(value) : 0;
}

double json_number(const Json *value)
{
    return json_is_number(value) ? json_object_get_double(value) : 0;
}

Text json_text(const Json *value)
{
    if (json_kind(value) != JSON_STRING)
        return TEXT("");
    return (Text){json_object_get_string((Json *)value), (size_t)json_object_get_string_len(value)};
}

size_t json_count(const Json *array_or_object)
{
    if (json_kind(array_or_object) == JSON_ARRAY)
        return json_object_array_length(array_or_object);
    return json_kind(array_or_object) == JSON_OBJECT ? (size_t)json_object_object_length(array_or_object) : 0;
}

const Json *json_at(const Json *array, size_t index)
{
    return json_kind(array) == JSON_ARRAY ? json_object_array_get_idx(array, index) : NULL;
}

const Json *json_get(const Json *object, const char *key)
{
    Json *value = NULL;
    json_object_object_get_ex(object, key, &value);
    return value;
}

bool json_has(const Json *object, const char *key)
{
    return json_object_object_get_ex(object, key, NULL);
}

bool json_next_member(const Json *object, JsonMember *member)
{
    if (json_kind(object) != JSON_OBJECT)
        return false;
    const struct lh_entry *previous = member->position;
    const struct lh_entry *entry = previous ? previous->next : json_object_get_object(object)->head;
    if (entry)
        *member = (JsonMember){entry->k, entry->v, entry};
    return entry != NULL;
}

static bool refuse_kind(const char *key, const char *wanted, const Json *field, Error *error)
{
    return error_set(error, ERROR_BAD_REQUEST, "%s must be %s, not %s.", key, wanted, json_kind_name(field));
}

bool json_field_bool(const Json *object, const char *key, bool *value, Error *error)
{
    const Json *field = json_get(object, key);
    if (!field)
        return true;
    if (json_kind(field) != JSON_BOOL)
        return refuse_kind(key, "true or false", field, error);
    *value = json_is_true(field);
    return true;
}

bool json_field_int32(const Json *object, const char *key, int32_t lowest, int32_t highest, int32_t *value,
                      Error *error)
{
    const Json *field = json_get(object, key);
    if (!field)
        return true;
    double number = json_number(field);
    if (!json_is_number(field) || number != floor(number))
        return refuse_kind(key, "an integer", field, error);
    if (number < lowest || number > highest)
        return error_set(error, ERROR_BAD_REQUEST, "%s must be between %d and %d, got %.15g.", key, lowest, highest,
                         number);
    *value = (int32_t)number;
    return true;
}

bool json_field_real(const Json *object, const char *key, double *value, Error *error)
{
    const Json *field = json_get(object, key);
    if (!field)
        return true;
    if (!json_is_number(field))
        return refuse_kind(key, "a number", field, error);
    if (!isfinite(json_number(field)))
        return error_set(error, ERROR_BAD_REQUEST, "%s must be a finite number, got %g.", key, json_number(field));
    *value = json_number(field);
    return true;
}

bool json_field_text(const Json *object, const char *key, Text *value, Error *error)
{
    const Json *field = json_get(object, key);
    if (!field)
        return true;
    if (json_kind(field) != JSON_STRING)
        return refuse_kind(key, "a string", field, error);
    *value = json_text(field);
    return true;
}
