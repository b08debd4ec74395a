#include "tp_worker/weights/formats.h"

#include "common/weight_codes.h"

static bool is_loaded(const WeightSlice *slice)
{
    return slice->rows.count > 0 && slice->columns.count > 0;
}

static bool same_format(WeightFormat a, WeightFormat b)
{
    return a.code == b.code && a.group_columns == b.group_columns && a.ordered_rows == b.ordered_rows;
}

/* Columns can be sorted by group only where the rank has them all. */
static WeightFormat format_of_source(const WeightSlice *slice, const PackedMatrix *source, int32_t matrix_rows)
{
    WeightFormat format = source->format;
    if (!source->groups)
        return format;
    bool is_whole = slice->columns.count == slice->stored_columns && slice->target_columns == slice->stored_columns;
    format.ordered_rows = matrix_rows;
    return source->order_digest && is_whole ? format : (WeightFormat){0};
}

typedef struct {
    WeightFormat format; /* that holds all the sources as they are; plain if there is none */
    const WeightSlice *first_packed;
} Survey;

/* The slices of one matrix follow each other. */
static Survey survey(const Manifest *manifest, const PackedMatrix *packed, const Weight *weight)
{
    Survey found = {0};
    const WeightSlice *slices = manifest->slices.items;
    size_t last = SIZE_MAX;
    bool do_agree = true;
    for (size_t i = 0; i < manifest->slices.count; i++) {
        if (slices[i].target != weight->tensor || !is_loaded(&slices[i]))
            continue;
        WeightFormat format = format_of_source(&slices[i], &packed[i], weight->matrix_rows);
        if (last != SIZE_MAX) {
            bool shares_matrix =
                slices[i].target_row / weight->matrix_rows == slices[last].target_row / weight->matrix_rows;
            do_agree &= same_format(format, found.format) &&
                        (!shares_matrix || packed[i].order_digest == packed[last].order_digest);
        }
        if (packed[i].packing && !found.first_packed)
            found.first_packed = &slices[i];
        found.format = format;
        last = i;
    }
    if (!do_agree)
        found.format = (WeightFormat){0};
    return found;
}

int32_t formats_adopt(Manifest *manifest, const PackedMatrix *packed)
{
    int32_t dequantized = 0;
    for (size_t i = 0; manifest->quantization.method && i < manifest->weights.count; i++) {
        const Weight *weight = &manifest->weights.items[i];
        if (!weight->matrix_rows)
            continue;
        Survey found = survey(manifest, packed, weight);
        if (!weight->is_head || found.first_packed)
            weight->tensor->format = found.format;
        dequantized += found.first_packed && !found.format.code;
    }
    return dequantized;
}

bool formats_check_sources(const Manifest *manifest, const PackedMatrix *packed, Error *error)
{
    for (size_t i = 0; i < manifest->weights.count; i++) {
        const Weight *weight = &manifest->weights.items[i];
        WeightFormat format = weight->tensor->format;
        if (!format.code)
            continue;
        Survey found = survey(manifest, packed, weight);
        if (found.first_packed && !same_format(found.format, format))
            return error_set(
                error, ERROR_BAD_REQUEST,
                "%s is not quantized like the weight that it is to fill, which is %s with a group size of %d.",
                found.first_packed->name, code_name(format.code), format.group_columns ? format.group_columns : -1);
        if (!found.first_packed && format.ordered_rows)
            return error_set(error, ERROR_BAD_REQUEST,
                             "Weights that were quantized with desc_act can be replaced only by others of that kind.");
    }
    return true;
}

bool formats_check_split(const Manifest *manifest, Error *error)
{
    for (size_t i = 0; i < manifest->slices.count; i++) {
        const WeightSlice *slice = &manifest->slices.items[i];
        int32_t group = slice->target->format.group_columns, end = slice->columns.first + slice->columns.count;
        if (group && is_loaded(slice) &&
            (slice->columns.first % group || (end % group && end != slice->stored_columns)))
            return error_set(
                error, ERROR_UNSUPPORTED,
                "%s has a group size of %d, and its %d inputs are split in shares of %d, which cuts a group. "
                "Use another --tp, a smaller group size, or for experts --ep.",
                slice->name, group, slice->stored_columns, slice->target_columns);
    }
    return true;
}
