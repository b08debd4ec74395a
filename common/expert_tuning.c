#include "common/expert_tuning.h"

#include <ctype.h>

#include "common/file.h"
#include "common/json.h"
#include "common/memory.h"
#include "common/weight_codes.h"

static const struct {
    const char *name;
    const char *text;
} BUILT_IN[] = {
#include "common/expert_tuning.inc"
    {NULL, NULL},
};

const char *expert_shape_precision(const ExpertShape *shape)
{
    return shape->code ? code_name(shape->code) : dtype_name(shape->dtype);
}

static char *file_name(const ExpertShape *shape)
{
    char *name = string_format("experts-%d_width-%d_%s_%s.json", shape->experts, shape->width, shape->device,
                               expert_shape_precision(shape));
    for (char *letter = name; *letter; letter++)
        if (!isalnum((unsigned char)*letter) && !strchr("_.", *letter))
            *letter = '-';
    return name;
}

static bool read_entry(TunedTiles *entry, const JsonMember *member, Error *error)
{
    char *end;
    long rows = strtol(member->key, &end, 10);
    if (*end || rows < 1 || rows > INT32_MAX)
        return error_set(error, ERROR_BAD_REQUEST, "The key is not a row count.");
    *entry = (TunedTiles){.rows = (int32_t)rows};
    return json_field_int32(member->value, "tokens", 0, INT32_MAX, &entry->tiles.tokens, error) &&
           json_field_int32(member->value, "gate_up_stages", 0, INT32_MAX, &entry->tiles.gate_up_stages, error) &&
           json_field_int32(member->value, "down_stages", 0, INT32_MAX, &entry->tiles.down_stages, error) &&
           expert_tiles_check(entry->tiles, error);
}

static bool read_entries(ExpertTuning *tuning, const Json *file, Error *error)
{
    if (json_count(file) < 1 || json_count(file) > TUNED_ROW_COUNTS_MAX)
        return error_set(error, ERROR_BAD_REQUEST, "It must hold from 1 to %d row counts, not %zu.",
                         TUNED_ROW_COUNTS_MAX, json_count(file));
    for (JsonMember member = {0}; json_next_member(file, &member);)
        if (!read_entry(&tuning->items[tuning->count++], &member, error))
            return error_prefix(error, "\"%s\"", member.key);
    return true;
}

static bool parse_built_in(const char *name, Json **file, Error *error)
{
    for (size_t i = 0; BUILT_IN[i].name; i++)
        if (strcmp(BUILT_IN[i].name, name) == 0)
            return json_parse(text_of(BUILT_IN[i].text), file, error);
    return true;
}

bool expert_tuning_load(ExpertTuning *tuning, const ExpertShape *shape, Error *error)
{
    const char *folder = getenv("SLUICE_MOE_CONFIG_DIR");
    char *name = file_name(shape), *path = folder && *folder ? string_format("%s/%s", folder, name) : NULL;
    bool is_on_disk = path && file_exists(path);
    Json *file = NULL;
    tuning->count = 0;
    bool ok = (is_on_disk ? json_parse_file(path, &file, error) : parse_built_in(name, &file, error)) &&
              (!file || read_entries(tuning, file, error) || error_prefix(error, "%s", is_on_disk ? path : name));
    json_release(file);
    free(path);
    free(name);
    return ok;
}

char *expert_tuning_save(const ExpertTuning *tuning, const ExpertShape *shape, const char *folder, Error *error)
{
    TextBuffer text = {0};
    for (int32_t i = 0; i < tuning->count; i++) {
        const TunedTiles *entry = &tuning->items[i];
        text_buffer_format(&text, "%s\n  \"%d\": {\"tokens\": %d, \"gate_up_stages\": %d, \"down_stages\": %d}",
                           i ? "," : "{", entry->rows, entry->tiles.tokens, entry->tiles.gate_up_stages,
                           entry->tiles.down_stages);
    }
    text_buffer_append_string(&text, "\n}\n");
    char *name = file_name(shape), *path = string_format("%s/%s", folder, name);
    bool ok = file_replace(path, (Text){text.bytes, text.length}, error);
    text_buffer_release(&text);
    free(name);
    if (ok)
        return path;
    free(path);
    return NULL;
}
