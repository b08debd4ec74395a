#include "tp_worker/weights/checkpoint.h"

#include <inttypes.h>
#include <math.h>

#include "common/log.h"
#include "tp_worker/weights/catalog.h"
#include "tp_worker/weights/formats.h"

struct Checkpoint {
    Catalog catalog;
    bool *is_wanted;          /* for each of its tensors */
    const Manifest *manifest; /* while it is being matched */
    const StoredTensor **sources;
    PackedMatrix *packed_sources;
};

static const StoredTensor *claim(void *context, const char *name)
{
    const Checkpoint *checkpoint = context;
    const Catalog *catalog = &checkpoint->catalog;
    const StoredTensor **tensor = catalog_find(catalog, name);
    for (size_t i = 0; !tensor && i < checkpoint->manifest->aliases.count; i++) {
        char *stored = name_alias_apply(checkpoint->manifest->aliases.items[i], name);
        tensor = stored ? catalog_find(catalog, stored) : NULL;
        free(stored);
    }
    if (!tensor)
        return NULL;
    checkpoint->is_wanted[tensor - catalog->tensors.items] = true;
    return *tensor;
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
    checkpoint->is_wanted = NEW_ARRAY(bool, checkpoint->catalog.tensors.count);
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
    for (size_t i = 0; i < checkpoint->catalog.tensors.count; i++) {
        const StoredTensor *tensor = checkpoint->catalog.tensors.items[i];
        if (!checkpoint->is_wanted[i] && !is_dispensable(tensor->name) && !is_unused(manifest, tensor->name))
            return error_set(error, ERROR_BAD_REQUEST,
                             "%s: The tensor %s has no place in the model that config.json describes.",
                             tensor->file->path, tensor->name);
    }
    return true;
}

static Checkpoint *open_and_match(const char *folder, const Manifest *manifest, Error *error)
{
    Checkpoint *checkpoint = NEW(Checkpoint);
    if (catalog_read(&checkpoint->catalog, folder, error) && match_slices(checkpoint, folder, manifest, error) &&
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
    catalog_release(&checkpoint->catalog);
    free(checkpoint->is_wanted);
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
