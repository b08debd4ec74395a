#include "tp_worker/weights/checkpoint.h"

#include <dirent.h>
#include <errno.h>
#include <fnmatch.h>
#include <inttypes.h>
#include <math.h>

#include "common/file.h"
#include "common/json.h"
#include "common/log.h"
#include "tp_worker/weights/formats.h"

typedef struct {
    const StoredTensor *tensor;
    bool is_wanted;
} Entry;

struct Checkpoint {
    ARRAY(SafetensorsFile *) files;
    ARRAY(Entry) entries;     /* sorted by name */
    const Manifest *manifest; /* while it is being matched */
    const StoredTensor **sources;
    PackedMatrix *packed_sources;
};

/* A tensor that `weight_map` places in another file is a stale copy. */
static bool add_file(Checkpoint *checkpoint, const char *folder, const char *name, const Json *weight_map, Error *error)
{
    char *path = string_format("%s/%s", folder, name);
    bool is_open = false;
    for (size_t i = 0; i < checkpoint->files.count; i++)
        is_open |= strcmp(checkpoint->files.items[i]->path, path) == 0;
    SafetensorsFile *file = is_open ? NULL : safetensors_open(path, error);
    free(path);
    if (!file)
        return is_open;
    array_push(&checkpoint->files, file);
    for (size_t i = 0; i < file->tensor_count; i++) {
        const Json *home = json_get(weight_map, file->tensors[i].name);
        if (!home || text_is(json_text(home), name))
            array_push(&checkpoint->entries, (Entry){.tensor = &file->tensors[i]});
    }
    return true;
}

static bool add_mapped_files(Checkpoint *checkpoint, const char *folder, const Json *weight_map, Error *error)
{
    if (json_kind(weight_map) != JSON_OBJECT)
        return error_set(error, ERROR_BAD_REQUEST, "The safetensors index of %s has no weight_map.", folder);
    for (JsonMember member = {0}; json_next_member(weight_map, &member);) {
        Text name = json_text(member.value);
        if (name.length == 0 || name.bytes[0] == '/' || strstr(name.bytes, "../"))
            return error_set(error, ERROR_BAD_REQUEST,
                             "The safetensors index of %s places %s in \"%.*s\", which is not a file of that folder.",
                             folder, member.key, TEXT_ARGUMENTS(name));
        if (!add_file(checkpoint, folder, name.bytes, weight_map, error))
            return false;
    }
    return true;
}

static bool add_listed_files(Checkpoint *checkpoint, const char *folder, Error *error)
{
    static const char *const PATTERNS[] = {"model.safetensors", "model*.safetensors", "*.safetensors"};
    struct dirent **names;
    int count = scandir(folder, &names, NULL, alphasort);
    if (count < 0)
        return error_set(error, ERROR_SYSTEM, "Cannot list %s: %s.", folder, strerror(errno));
    bool ok = true;
    for (size_t pattern = 0; ok && pattern < COUNT_OF(PATTERNS) && checkpoint->files.count == 0; pattern++)
        for (int i = 0; ok && i < count; i++)
            if (fnmatch(PATTERNS[pattern], names[i]->d_name, FNM_PERIOD) == 0)
                ok = add_file(checkpoint, folder, names[i]->d_name, NULL, error);
    for (int i = 0; i < count; i++)
        free(names[i]);
    free(names);
    if (ok && checkpoint->files.count == 0)
        return error_set(error, ERROR_NOT_FOUND,
                         "%s holds no .safetensors file. Other formats (.bin, .pt, .gguf) are not read; "
                         "--load-format dummy serves random weights.",
                         folder);
    return ok;
}

static bool add_files(Checkpoint *checkpoint, const char *folder, Error *error)
{
    char *index_path = string_format("%s/model.safetensors.index.json", folder);
    Json *index = NULL;
    bool ok = file_exists(index_path) ? json_parse_file(index_path, &index, error) &&
                                            add_mapped_files(checkpoint, folder, json_get(index, "weight_map"), error)
                                      : add_listed_files(checkpoint, folder, error);
    json_release(index);
    free(index_path);
    return ok;
}

static int compare_name_with_entry(const void *name, const void *entry)
{
    return strcmp(name, ((const Entry *)entry)->tensor->name);
}

static int compare_entries(const void *left, const void *right)
{
    return compare_name_with_entry(((const Entry *)left)->tensor->name, right);
}

static bool sort_entries(Checkpoint *checkpoint, Error *error)
{
    array_reserve(&checkpoint->entries, 1);
    Entry *entries = checkpoint->entries.items;
    qsort(entries, checkpoint->entries.count, sizeof *entries, compare_entries);
    for (size_t i = 1; i < checkpoint->entries.count; i++)
        if (compare_entries(&entries[i - 1], &entries[i]) == 0)
            return error_set(error, ERROR_BAD_REQUEST, "The tensor %s is in both %s and %s.", entries[i].tensor->name,
                             entries[i - 1].tensor->file->path, entries[i].tensor->file->path);
    return true;
}

static Entry *find_entry(const Checkpoint *checkpoint, const char *name)
{
    return bsearch(name, checkpoint->entries.items, checkpoint->entries.count, sizeof(Entry), compare_name_with_entry);
}

const StoredTensor *checkpoint_find(const Checkpoint *checkpoint, const char *name)
{
    const Entry *entry = find_entry(checkpoint, name);
    return entry ? entry->tensor : NULL;
}

static Entry *find_alias(const Checkpoint *checkpoint, const char *name, NameAlias alias)
{
    const char *part = strstr(name, alias.part);
    if (!part)
        return NULL;
    char *stored = string_format("%.*s%s%s", (int)(part - name), name, alias.stored, part + strlen(alias.part));
    Entry *entry = find_entry(checkpoint, stored);
    free(stored);
    return entry;
}

static const StoredTensor *claim(void *context, const char *name)
{
    const Checkpoint *checkpoint = context;
    Entry *entry = find_entry(checkpoint, name);
    for (size_t i = 0; !entry && i < checkpoint->manifest->aliases.count; i++)
        entry = find_alias(checkpoint, name, checkpoint->manifest->aliases.items[i]);
    if (!entry)
        return NULL;
    entry->is_wanted = true;
    return entry->tensor;
}

static void append_shape(TextBuffer *out, const int64_t *shape, int32_t dimension_count)
{
    text_buffer_append_byte(out, '[');
    for (int32_t i = 0; i < dimension_count; i++)
        text_buffer_format(out, "%s%" PRId64, i ? ", " : "", shape[i]);
    text_buffer_append_byte(out, ']');
}

static bool check_source(const WeightSlice *slice, const StoredTensor *source, Error *error)
{
    if (!source->has_dtype)
        return error_set(
            error, ERROR_UNSUPPORTED,
            "%s: The tensor %s is stored as %s. It should be BF16, F16 or F32, or else a matrix that config.json's "
            "quantization_config describes.",
            source->file->path, source->name, source->format);
    if (slice->is_convolution && source->dimension_count > 2 && source->shape[0] == slice->stored_rows &&
        source->bytes == (uint64_t)slice->stored_rows * slice->stored_columns * dtype_bytes(source->dtype))
        return true;
    int64_t plain[] = {slice->stored_rows, slice->stored_columns};
    int64_t stacked[] = {slice->stacked_experts, slice->is_vector ? slice->stored_rows : slice->stored_columns,
                         slice->stored_rows};
    const int64_t *shape = slice->stacked_experts ? stacked : plain;
    int32_t dimension_count = (slice->is_vector ? 1 : 2) + (slice->stacked_experts > 0);
    if (source->dimension_count == dimension_count &&
        memcmp(source->shape, shape, dimension_count * sizeof *shape) == 0)
        return true;
    TextBuffer shapes = {0};
    append_shape(&shapes, source->shape, source->dimension_count);
    text_buffer_append_string(&shapes, ", but config.json calls for ");
    append_shape(&shapes, shape, dimension_count);
    error_write(error, ERROR_BAD_REQUEST, "%s: The tensor %s has the shape %s.", source->file->path, source->name,
                shapes.bytes);
    text_buffer_release(&shapes);
    return false;
}

static bool check_scale(const StoredTensor *source, Error *error)
{
    float stored, scale = 0;
    if (source->has_dtype && source->bytes == dtype_bytes(source->dtype)) {
        if (!safetensors_read(source, 0, source->bytes, &stored, error))
            return false;
        dtype_convert(&scale, DTYPE_F32, &stored, source->dtype, 1);
    }
    return (scale > 0 && isnormal(scale)) ||
           error_set(error, ERROR_UNSUPPORTED, "%s: The tensor %s is not one positive number.", source->file->path,
                     source->name);
}

static bool match_slices(Checkpoint *checkpoint, const char *folder, const Manifest *manifest, Error *error)
{
    checkpoint->manifest = manifest;
    checkpoint->sources = NEW_ARRAY(const StoredTensor *, manifest->slices.count);
    checkpoint->packed_sources = NEW_ARRAY(PackedMatrix, manifest->slices.count);
    for (size_t i = 0; i < manifest->slices.count; i++) {
        const WeightSlice *slice = &manifest->slices.items[i];
        if (!packed_find(&checkpoint->packed_sources[i], slice, &manifest->quantization,
                         (TensorFinder){claim, checkpoint}, error))
            return false;
        if (checkpoint->packed_sources[i].packing)
            continue;
        const StoredTensor *own = claim(checkpoint, slice->name);
        const StoredTensor *tied = slice->tied_name ? claim(checkpoint, slice->tied_name) : NULL;
        checkpoint->sources[i] = own ? own : tied;
        if (slice->is_optional_scale) {
            if (checkpoint->sources[i] && !check_scale(checkpoint->sources[i], error))
                return false;
            continue;
        }
        if (!checkpoint->sources[i])
            return error_set(error, ERROR_BAD_REQUEST,
                             "The weights in %s lack the tensor %s, which config.json calls for.", folder, slice->name);
        if (!check_source(slice, checkpoint->sources[i], error))
            return false;
    }
    return true;
}

/* Older checkpoints store RoPE's tables, which follow from config.json. The scales serve only 8-bit attention. */
static bool is_dispensable(const char *name)
{
    static const char *const ENDINGS[] = {".rotary_emb.inv_freq",
                                          ".rotary_emb.cos_cached",
                                          ".rotary_emb.sin_cached",
                                          ".k_scale",
                                          ".v_scale",
                                          ".kv_scale",
                                          ".q_scale",
                                          ".prob_scale"};
    for (size_t i = 0; i < COUNT_OF(ENDINGS); i++)
        if (text_ends_with(text_of(name), text_of(ENDINGS[i])))
            return true;
    return false;
}

static bool is_unused(const Manifest *manifest, const char *name)
{
    for (size_t i = 0; i < manifest->unused_prefixes.count; i++)
        if (text_starts_with(text_of(name), text_of(manifest->unused_prefixes.items[i])))
            return true;
    return false;
}

static bool refuse_leftovers(const Checkpoint *checkpoint, const Manifest *manifest, Error *error)
{
    for (size_t i = 0; i < checkpoint->entries.count; i++) {
        const Entry *entry = &checkpoint->entries.items[i];
        if (!entry->is_wanted && !is_dispensable(entry->tensor->name) && !is_unused(manifest, entry->tensor->name))
            return error_set(error, ERROR_BAD_REQUEST,
                             "%s: The tensor %s has no place in the model that config.json describes.",
                             entry->tensor->file->path, entry->tensor->name);
    }
    return true;
}

Checkpoint *checkpoint_list(const char *folder, Error *error)
{
    Checkpoint *checkpoint = NEW(Checkpoint);
    if (add_files(checkpoint, folder, error) && sort_entries(checkpoint, error))
        return checkpoint;
    checkpoint_close(checkpoint);
    return NULL;
}

static Checkpoint *open_and_match(const char *folder, const Manifest *manifest, Error *error)
{
    Checkpoint *checkpoint = checkpoint_list(folder, error);
    if (checkpoint && match_slices(checkpoint, folder, manifest, error) &&
        refuse_leftovers(checkpoint, manifest, error))
        return checkpoint;
    checkpoint_close(checkpoint);
    return NULL;
}

Checkpoint *checkpoint_open(const char *folder, const Manifest *manifest, Error *error)
{
    Checkpoint *checkpoint = open_and_match(folder, manifest, error);
    if (!checkpoint || formats_check_sources(manifest, checkpoint->packed_sources, error))
        return checkpoint;
    checkpoint_close(checkpoint);
    return NULL;
}

Checkpoint *checkpoint_open_and_adopt(const char *folder, Manifest *manifest, bool is_announced, Error *error)
{
    Checkpoint *checkpoint = open_and_match(folder, manifest, error);
    int32_t dequantized = checkpoint ? formats_adopt(manifest, checkpoint->packed_sources) : 0;
    if (dequantized > 0 && is_announced)
        log_warning("%d quantized weights are held dequantized, because --tp splits their desc_act groups or they are "
                    "stacked with layers that are quantized differently.",
                    dequantized);
    return checkpoint;
}

void checkpoint_close(Checkpoint *checkpoint)
{
    if (!checkpoint)
        return;
    for (size_t i = 0; i < checkpoint->files.count; i++)
        safetensors_close(checkpoint->files.items[i]);
    free(checkpoint->files.items);
    free(checkpoint->entries.items);
    free(checkpoint->sources);
    free(checkpoint->packed_sources);
    free(checkpoint);
}

const StoredTensor *checkpoint_source(const Checkpoint *checkpoint, size_t slice)
{
    return checkpoint->sources[slice];
}

const PackedMatrix *checkpoint_packed_source(const Checkpoint *checkpoint, size_t slice)
{
    return checkpoint->packed_sources[slice].packing ? &checkpoint->packed_sources[slice] : NULL;
}
