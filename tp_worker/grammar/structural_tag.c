#include "tp_worker/grammar/structural_tag.h"

#include <string.h>

#include "tp_worker/grammar/schema.h"

static void write_tag(JsonWriter *writer, const Json *structure)
{
    json_begin_object(writer, NULL);
    json_write_string(writer, "type", "tag");
    json_write_value(writer, "begin", json_get(structure, "begin"));
    json_begin_object(writer, "content");
    json_write_string(writer, "type", "json_schema");
    if (json_get(structure, "schema"))
        json_write_value(writer, "json_schema", json_get(structure, "schema"));
    else
        json_write_bool(writer, "json_schema", true);
    json_end_object(writer);
    json_write_value(writer, "end", json_get(structure, "end"));
    json_end_object(writer);
}

static void write_triggered_tags(JsonWriter *writer, const Json *flat)
{
    const Json *structures = json_get(flat, "structures");
    json_begin_object(writer, NULL);
    json_write_string(writer, "type", "structural_tag");
    json_begin_object(writer, "format");
    json_write_string(writer, "type", "triggered_tags");
    json_write_value(writer, "triggers", json_get(flat, "triggers"));
    json_write_bool(writer, "at_least_one", json_is_true(json_get(flat, "at_least_one")));
    json_begin_array(writer, "tags");
    for (size_t i = 0; i < json_count(structures); i++)
        write_tag(writer, json_at(structures, i));
    json_end_array(writer);
    json_end_object(writer);
    json_end_object(writer);
}

/* Copies `value`, with each schema in it made normal. */
static bool write_with_schemas(JsonWriter *writer, const Json *value, Error *error)
{
    bool ok = true;
    if (json_kind(value) == JSON_ARRAY) {
        json_begin_array(writer, NULL);
        for (size_t i = 0; ok && i < json_count(value); i++)
            ok = write_with_schemas(writer, json_at(value, i), error);
        json_end_array(writer);
    } else if (json_kind(value) == JSON_OBJECT) {
        json_begin_object(writer, NULL);
        for (JsonMember member = {0}; ok && json_next_member(value, &member);) {
            json_write_key(writer, text_of(member.key));
            bool is_schema = strcmp(member.key, "json_schema") == 0;
            ok = (is_schema ? schema_write_normal : write_with_schemas)(writer, member.value, error);
        }
        json_end_object(writer);
    } else {
        json_write_value(writer, NULL, value);
    }
    return ok;
}

bool structural_tag_normalize(Text source, TextBuffer *normal, Error *error)
{
    Json *tag;
    if (!json_parse(source, &tag, error))
        return false;
    bool ok;
    if (json_kind(json_get(tag, "structures")) == JSON_ARRAY) {
        TextBuffer nested = {0};
        write_triggered_tags(&(JsonWriter){.out = &nested}, tag);
        ok = structural_tag_normalize(text_buffer_view(&nested), normal, error);
        text_buffer_release(&nested);
    } else {
        ok = write_with_schemas(&(JsonWriter){.out = normal}, tag, error);
    }
    json_release(tag);
    return ok;
}
