#include "tp_worker/weights/catalog.h"

#include <dirent.h>
#include <errno.h>
#include <fnmatch.h>

#include "common/file.h"
#include "common/json.h"

/* A tensor that `weight_map` places in another file is a stale copy. */
static bool add_file(Catalog *catalog, const char *folder, const char *name, const Json *weight_map, Error *error)
{
    char *path = string_format("%s/%s", folder, name);
    bool is_open = false;
    for (size_t i = 0; i < catalog->files.count; i++)
        is_open |= strcmp(catalog->files.items[i]->path, path) == 0;
    SafetensorsFile *file = is_open ? NULL : safetensors_open(path, error);
    free(path);
    if (!file)
        return is_open;
    array_push(&catalog->files, file);
    for (size_t i = 0; i < file->tensor_count; i++) {
        const Json *home = json_get(weight_map, file->tensors[i].name);
        if (!home || text_is(json_text(home), name))
            array_push(&catalog->tensors, &file->tensors[i]);
    }
    return true;
}

static bool add_mapped_files(Catalog *catalog, const char *folder, const Json *weight_map, Error *error)
{
    if (json_kind(weight_map) != JSON_OBJECT)
        return error_set(error, ERROR_BAD_REQUEST, "The safetensors index of %s has no weight_map.", folder);
    for (JsonMember member = {0}; json_next_member(weight_map, &member);) {
        Text name = json_text(member.value);
        if (name.length == 0 || name.bytes[0] == '/' || strstr(name.bytes, "../"))
            return error_set(error, ERROR_BAD_REQUEST,
                             "The safetensors index of %s places %s in \"%.*s\", which is not a file of that folder.",
                             folder, member.key, TEXT_ARGUMENTS(name));
        if (!add_file(catalog, folder, name.bytes, weight_map, error))
            return false;
    }
    return true;
}

static bool add_listed_files(Catalog *catalog, const char *folder, Error *error)
{
    static const char *const PATTERNS[] = {"model.safetensors", "model*.safetensors", "*.safetensors"};
    struct dirent **names;
    int count = scandir(folder, &names, NULL, alphasort);
    if (count < 0)
        return error_set(error, ERROR_SYSTEM, "Cannot list %s: %s.", folder, strerror(errno));
    bool ok = true;
    for (size_t pattern = 0; ok && pattern < COUNT_OF(PATTERNS) && catalog->files.count == 0; pattern++)
        for (int i = 0; ok && i < count; i++)
            if (fnmatch(PATTERNS[pattern], names[i]->d_name, FNM_PERIOD) == 0)
                ok = add_file(catalog, folder, names[i]->d_name, NULL, error);
    for (int i = 0; i < count; i++)
        free(names[i]);
    free(names);
    if (ok && catalog->files.count == 0)
        return error_set(error, ERROR_NOT_FOUND,
                         "%s holds no .safetensors file. Other formats (.bin, .pt, .gguf) are not read; "
                         "--load-format dummy serves random weights.",
                         folder);
    return ok;
}

static bool add_files(Catalog *catalog, const char *folder, Error *error)
{
    char *index_path = string_format("%s/model.safetensors.index.json", folder);
    Json *index = NULL;
    bool ok = file_exists(index_path) ? json_parse_file(index_path, &index, error) &&
                                            add_mapped_files(catalog, folder, json_get(index, "weight_map"), error)
                                      : add_listed_files(catalog, folder, error);
    json_release(index);
    free(index_path);
    return ok;
}

static int compare_name_with_tensor(const void *name, const void *tensor)
{
    return strcmp(name, (*(const StoredTensor *const *)tensor)->name);
}

static int compare_tensors(const void *left, const void *right)
{
    return compare_name_with_tensor((*(const StoredTensor *const *)left)->name, right);
}

static bool sort_tensors(Catalog *catalog, Error *error)
{
    array_reserve(&catalog->tensors, 1);
    const StoredTensor **tensors = catalog->tensors.items;
    qsort(tensors, catalog->tensors.count, sizeof *tensors, compare_tensors);
    for (size_t i = 1; i < catalog->tensors.count; i++)
        if (compare_tensors(&tensors[i - 1], &tensors[i]) == 0)
            return error_set(error, ERROR_BAD_REQUEST, "The tensor %s is in both %s and %s.", tensors[i]->name,
                             tensors[i - 1]->file->path, tensors[i]->file->path);
    return true;
}

bool catalog_read(Catalog *catalog, const char *folder, Error *error)
{
    *catalog = (Catalog){0};
    return add_files(catalog, folder, error) && sort_tensors(catalog, error);
}

void catalog_release(Catalog *catalog)
{
    for (size_t i = 0; i < catalog->files.count; i++)
        safetensors_close(catalog->files.items[i]);
    free(catalog->files.items);
    free(catalog->tensors.items);
}

const StoredTensor **catalog_find(const Catalog *catalog, const char *name)
{
    return bsearch(name, catalog->tensors.items, catalog->tensors.count, sizeof *catalog->tensors.items,
                   compare_name_with_tensor);
}
