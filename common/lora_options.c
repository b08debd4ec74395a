#include "common/lora_options.h"

#include "common/memory.h"

static const struct {
    const char *name;
    const char *group; /* SGLang's name for the projections that it stacks */
} PROJECTIONS[] = {
    {"q_proj", "qkv_proj"},        {"k_proj", "qkv_proj"},      {"v_proj", "qkv_proj"}, {"o_proj", "all"},
    {"gate_proj", "gate_up_proj"}, {"up_proj", "gate_up_proj"}, {"down_proj", "all"},   {"q_a_proj", "all"},
    {"kv_a_proj_with_mqa", "all"}, {"q_b_proj", "all"},
};

bool lora_targets_hold(uint32_t targets, Text projection)
{
    for (size_t i = 0; i < COUNT_OF(PROJECTIONS); i++)
        if (text_is(projection, PROJECTIONS[i].name))
            return targets >> i & 1;
    return false;
}

static bool add_target(Text word, uint32_t *targets, Error *error)
{
    uint32_t named = 0;
    for (size_t i = 0; i < COUNT_OF(PROJECTIONS); i++)
        if (text_is(word, PROJECTIONS[i].name) || text_is(word, PROJECTIONS[i].group) || text_is(word, "all"))
            named |= 1U << i;
    *targets |= named;
    return named || error_set(error, ERROR_UNSUPPORTED,
                              "--lora-target-modules names \"%.*s\". Adapters may change the projections of attention "
                              "and of a dense MLP, such as q_proj or down_proj.",
                              TEXT_ARGUMENTS(word));
}

static bool read_targets(const Options *options, uint32_t *targets, Error *error)
{
    *targets = 0;
    if (!options->lora_target_modules)
        return add_target(TEXT("all"), targets, error);
    Json *list = NULL;
    bool ok = json_parse(text_of(options->lora_target_modules), &list, error);
    for (size_t i = 0; ok && i < json_count(list); i++)
        ok = add_target(json_text(json_at(list, i)), targets, error);
    json_release(list);
    return ok;
}

static bool read_object(const Json *object, Arena *arena, LoraPath *path, Error *error)
{
    Text name = TEXT(""), folder = TEXT("");
    bool ok = json_field_text(object, "lora_name", &name, error) &&
              json_field_text(object, "lora_path", &folder, error) &&
              json_field_bool(object, "pinned", &path->is_pinned, error);
    path->name = arena_text(arena, name).bytes;
    path->folder = arena_text(arena, folder).bytes;
    return ok;
}

/* PATH, NAME=PATH, or an object, which the command line gives as text. */
static bool read_path(const Json *item, Arena *arena, LoraPath *path, Error *error)
{
    Text word = json_text(item);
    if (json_kind(item) == JSON_OBJECT)
        return read_object(item, arena, path, error);
    if (text_starts_with(word, TEXT("{"))) {
        Json *object = NULL;
        bool ok = json_parse(word, &object, error) && read_object(object, arena, path, error);
        json_release(object);
        return ok;
    }
    size_t sign = text_find(word, TEXT("="), 0);
    path->name = arena_text(arena, sign == TEXT_NOT_FOUND ? word : text_slice(word, 0, sign)).bytes;
    path->folder =
        sign == TEXT_NOT_FOUND ? path->name : arena_text(arena, text_slice(word, sign + 1, word.length)).bytes;
    return true;
}

static bool read_paths(const Options *options, Arena *arena, LoraPaths *paths, Error *error)
{
    Json *list = NULL;
    bool ok = !options->lora_paths || json_parse(text_of(options->lora_paths), &list, error);
    *paths = (LoraPaths){ARENA_ARRAY(arena, LoraPath, json_count(list)), json_count(list)};
    for (size_t i = 0; ok && i < paths->count; i++)
        ok = read_path(json_at(list, i), arena, &paths->items[i], error) &&
             ((*paths->items[i].name && *paths->items[i].folder) ||
              error_set(error, ERROR_BAD_REQUEST,
                        "Entry %zu must be PATH, NAME=PATH, or an object with lora_name and lora_path.", i + 1));
    json_release(list);
    return ok || error_prefix(error, "--lora-paths");
}

bool lora_options_check(const Options *options, Error *error)
{
    if (!options->enable_lora)
        return true;
    Arena arena = {0};
    LoraPaths paths;
    uint32_t targets;
    bool ok = read_paths(options, &arena, &paths, error) && read_targets(options, &targets, error);
    arena_release(&arena);
    return ok;
}

LoraPaths lora_options_paths(const Options *options, Arena *arena)
{
    LoraPaths paths;
    CHECK(read_paths(options, arena, &paths, &(Error){0}));
    return paths;
}

uint32_t lora_options_targets(const Options *options)
{
    uint32_t targets;
    CHECK(read_targets(options, &targets, &(Error){0}));
    return targets;
}
