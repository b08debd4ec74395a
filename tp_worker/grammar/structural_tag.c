#include "tp_worker/grammar/structural_tag.h"

#include "common/json_writer.h"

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

bool structural_tag_normalize(Text source, TextBuffer *normal, Error *error)
{
    Json *tag;
    if (!json_parse(source, &tag, error))
        return false;
    if (json_kind(json_get(tag, "structures")) == JSON_ARRAY)
        write_triggered_tags(&(JsonWriter){.out = normal}, tag);
    else
        text_buffer_append(normal, source);
    json_release(tag);
    return true;
}
