#include "launch/facts.h"

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>
#include <xxhash.h>

#include "proto/fact_list.h"
#include "proto/link.h"

enum {
    SAMPLE_COUNT = 16,
    SAMPLE_BYTES = 4096,
};

static bool add_weight_file(FactList *list, const char *folder, const char *name, Error *error)
{
    const char *path = arena_format(list->arena, "%s/%s", folder, name);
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
        fact_list_add(list, arena_format(list->arena, "The model's %s", name),
                      arena_format(list->arena, "%ld bytes with fingerprint %016lx", status.st_size, hash));
    else
        error_write(error, ERROR_SYSTEM, "Cannot read %s: %s.", path, strerror(errno));
    if (file >= 0)
        close(file);
    return ok;
}

static bool add_weights(FactList *list, const char *folder, Error *error)
{
    DIR *entries = opendir(folder);
    if (!entries)
        return error_set(error, ERROR_SYSTEM, "Cannot list %s: %s.", folder, strerror(errno));
    bool ok = true;
    for (const struct dirent *entry; ok && (entry = readdir(entries));)
        if (entry->d_name[0] != '.' && text_ends_with(text_of(entry->d_name), TEXT(".safetensors")))
            ok = add_weight_file(list, folder, entry->d_name, error);
    closedir(entries);
    return ok;
}

bool facts_gather(const Options *options, const char *model_folder, Arena *arena, Pb__Join *join, Error *error)
{
    FactList facts = {.arena = arena};
    bool ok = fact_list_add_flags(&facts, options, options_write_shared_json, NULL, error) &&
              fact_list_add_configuration(&facts, model_folder, error) &&
              (strcmp(options->load_format, "dummy") == 0 || add_weights(&facts, model_folder, error));
    join->build = ARENA_NEW(arena, Pb__Build);
    *join->build = link_build();
    join->n_facts = facts.count;
    join->facts = facts.items;
    return ok;
}

bool facts_compare(const Pb__Join *ours, const Pb__Join *theirs, int32_t their_rank, Error *error)
{
    const Pb__Build *builds[] = {ours->build, theirs->build};
    if (!link_check_build(theirs->build, "", error))
        return error_set(error, ERROR_BAD_REQUEST,
                         "The build differs between nodes: Sluice %s (protocol %u) on node 0, but %.64s (protocol %u) "
                         "on node %d.",
                         builds[0]->version, builds[0]->protocol, builds[1]->version, builds[1]->protocol, their_rank);

    FactDifference difference = fact_list_compare(&(FactList){.items = ours->facts, .count = ours->n_facts},
                                                  &(FactList){.items = theirs->facts, .count = theirs->n_facts});
    return !difference.name ||
           error_set(error, ERROR_BAD_REQUEST, "%.200s differs between nodes: %.300s on node 0, but %.300s on node %d.",
                     difference.name, difference.ours, difference.theirs, their_rank);
}
