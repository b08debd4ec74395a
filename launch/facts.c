#include "launch/facts.h"

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <sys/stat.h>
#include <unistd.h>
#include <xxhash.h>

#include "common/memory.h"
#include "proto/link.h"

enum {
    SAMPLE_COUNT = 16,
    SAMPLE_BYTES = 4096,
};

typedef struct {
    ARRAY(Pb__Fact *) list;
    Arena *arena;
} Facts;

static void add(Facts *facts, char *name, char *value)
{
    Pb__Fact *fact = ARENA_NEW(facts->arena, Pb__Fact);
    pb__fact__init(fact);
    fact->name = name;
    fact->value = value;
    array_push(&facts->list, fact);
}

static char *as_text(const Json *value, Arena *arena)
{
    TextBuffer text = {0};
    json_write_value(&(JsonWriter){.out = &text}, NULL, value);
    char *copy = arena_format(arena, "%s", text.bytes);
    text_buffer_release(&text);
    return copy;
}

static bool add_flags(Facts *facts, const Options *options, Error *error)
{
    TextBuffer text = {0};
    JsonWriter writer = {.out = &text};
    json_begin_object(&writer, NULL);
    options_write_shared_json(options, &writer);
    json_end_object(&writer);
    Json *flags = NULL;
    bool ok = json_parse(text_buffer_view(&text), &flags, error);
    for (JsonMember flag = {0}; ok && json_next_member(flags, &flag);) {
        char *name = arena_format(facts->arena, "--%s", flag.key);
        for (char *at = name; (at = strchr(at, '_'));)
            *at = '-';
        add(facts, name, as_text(flag.value, facts->arena));
    }
    json_release(flags);
    text_buffer_release(&text);
    return ok;
}

static bool add_configuration(Facts *facts, const char *folder, Error *error)
{
    Json *configuration;
    if (!json_parse_file(arena_format(facts->arena, "%s/config.json", folder), &configuration, error))
        return false;
    for (JsonMember field = {0}; json_next_member(configuration, &field);)
        add(facts, arena_format(facts->arena, "%s in the model's config.json", field.key),
            as_text(field.value, facts->arena));
    json_release(configuration);
    return true;
}

static bool add_weight_file(Facts *facts, const char *folder, const char *name, Error *error)
{
    const char *path = arena_format(facts->arena, "%s/%s", folder, name);
    int file = open(path, O_RDONLY | O_CLOEXEC);
    struct stat status;
    bool ok = file >= 0 && fstat(file, &status) == 0;
    uint64_t hash = 0;
    for (int i = 0; ok && i < SAMPLE_COUNT; i++) {
        char sample[SAMPLE_BYTES];
        ssize_t length = pread(file, sample, sizeof sample, status.st_size / SAMPLE_COUNT * i);
        ok = length >= 0;
        hash = XXH3_64bits_withSeed(sample, ok ? (size_t)length : 0, hash);
    }
    if (ok)
        add(facts, arena_format(facts->arena, "The model's %s", name),
            arena_format(facts->arena, "%ld bytes with fingerprint %016lx", status.st_size, hash));
    else
        error_write(error, ERROR_SYSTEM, "Cannot read %s: %s.", path, strerror(errno));
    if (file >= 0)
        close(file);
    return ok;
}

static bool add_weights(Facts *facts, const char *folder, Error *error)
{
    DIR *entries = opendir(folder);
    if (!entries)
        return error_set(error, ERROR_SYSTEM, "Cannot list %s: %s.", folder, strerror(errno));
    bool ok = true;
    for (const struct dirent *entry; ok && (entry = readdir(entries));)
        if (entry->d_name[0] != '.' && text_ends_with(text_of(entry->d_name), TEXT(".safetensors")))
            ok = add_weight_file(facts, folder, entry->d_name, error);
    closedir(entries);
    return ok;
}

bool facts_gather(const Options *options, const char *model_folder, Arena *arena, Pb__Join *join, Error *error)
{
    Facts facts = {.arena = arena};
    array_reserve(&facts.list, 1);
    bool ok = add_flags(&facts, options, error) && add_configuration(&facts, model_folder, error) &&
              (strcmp(options->load_format, "dummy") == 0 || add_weights(&facts, model_folder, error));
    join->build = ARENA_NEW(arena, Pb__Build);
    *join->build = link_build();
    join->n_facts = facts.list.count;
    join->facts = arena_copy(arena, facts.list.items, facts.list.count * sizeof(Pb__Fact *));
    free(facts.list.items);
    return ok;
}

static const char *value_of(const Pb__Join *join, const char *name)
{
    for (size_t i = 0; i < join->n_facts; i++)
        if (strcmp(join->facts[i]->name, name) == 0)
            return join->facts[i]->value;
    return "absent";
}

bool facts_compare(const Pb__Join *ours, const Pb__Join *theirs, int32_t their_rank, Error *error)
{
    const Pb__Build *builds[] = {ours->build, theirs->build};
    if (!link_check_build(theirs->build, "", error))
        return error_set(error, ERROR_BAD_REQUEST,
                         "The build differs between nodes: Sluice %s (protocol %u) on node 0, but %.64s (protocol %u) "
                         "on node %d.",
                         builds[0]->version, builds[0]->protocol, builds[1]->version, builds[1]->protocol, their_rank);

    for (size_t i = 0; i < ours->n_facts + theirs->n_facts; i++) {
        const char *name = i < ours->n_facts ? ours->facts[i]->name : theirs->facts[i - ours->n_facts]->name;
        const char *our_value = value_of(ours, name);
        const char *their_value = value_of(theirs, name);
        if (strcmp(our_value, their_value) != 0)
            return error_set(error, ERROR_BAD_REQUEST,
                             "%.200s differs between nodes: %.300s on node 0, but %.300s on node %d.", name, our_value,
                             their_value, their_rank);
    }
    return true;
}
