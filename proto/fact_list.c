#include "proto/fact_list.h"

void fact_list_add(FactList *list, const char *name, const char *value)
{
    if (list->count == list->capacity) {
        list->capacity = 2 * list->count + 16;
        Pb__Fact **items = ARENA_ARRAY(list->arena, Pb__Fact *, list->capacity);
        for (size_t i = 0; i < list->count; i++)
            items[i] = list->items[i];
        list->items = items;
    }
    Pb__Fact *fact = list->items[list->count++] = ARENA_NEW(list->arena, Pb__Fact);
    pb__fact__init(fact);
    fact->name = arena_format(list->arena, "%s", name);
    fact->value = arena_format(list->arena, "%s", value);
}

static char *as_text(const Json *value, Arena *arena)
{
    TextBuffer text = {0};
    json_write_value(&(JsonWriter){.out = &text}, NULL, value);
    char *copy = arena_format(arena, "%s", text.bytes);
    text_buffer_release(&text);
    return copy;
}

static bool is_among(const char *key, const char *const *keys)
{
    while (*keys && strcmp(*keys, key) != 0)
        keys++;
    return *keys != NULL;
}

bool fact_list_add_flags(FactList *list, const Options *options, void (*write)(const Options *, JsonWriter *),
                         const char *const *keys, Error *error)
{
    TextBuffer text = {0};
    JsonWriter writer = {.out = &text};
    json_begin_object(&writer, NULL);
    write(options, &writer);
    json_end_object(&writer);
    Json *flags = NULL;
    bool ok = json_parse(text_buffer_view(&text), &flags, error);
    for (JsonMember flag = {0}; ok && json_next_member(flags, &flag);) {
        if (keys && !is_among(flag.key, keys))
            continue;
        char *name = arena_format(list->arena, "--%s", flag.key);
        for (char *at = name; (at = strchr(at, '_'));)
            *at = '-';
        fact_list_add(list, name, as_text(flag.value, list->arena));
    }
    json_release(flags);
    text_buffer_release(&text);
    return ok;
}

bool fact_list_add_configuration(FactList *list, const char *folder, Error *error)
{
    Json *configuration;
    if (!json_parse_file(arena_format(list->arena, "%s/config.json", folder), &configuration, error))
        return false;
    for (JsonMember field = {0}; json_next_member(configuration, &field);)
        fact_list_add(list, arena_format(list->arena, "%s in the model's config.json", field.key),
                      as_text(field.value, list->arena));
    json_release(configuration);
    return true;
}

static const char *value_of(const FactList *list, const char *name)
{
    for (size_t i = 0; i < list->count; i++)
        if (strcmp(list->items[i]->name, name) == 0)
            return list->items[i]->value;
    return "absent";
}

FactDifference fact_list_compare(const FactList *ours, const FactList *theirs)
{
    for (size_t i = 0; i < ours->count + theirs->count; i++) {
        const char *name = i < ours->count ? ours->items[i]->name : theirs->items[i - ours->count]->name;
        FactDifference difference = {name, value_of(ours, name), value_of(theirs, name)};
        if (strcmp(difference.ours, difference.theirs) != 0)
            return difference;
    }
    return (FactDifference){0};
}
