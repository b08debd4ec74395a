#include "tp_worker/weights/recode.h"

#include <math.h>

#include "tp_worker/weights/slice_reader.h"
#include "tp_worker/weights/unpack.h"

enum {
    RANDOM_ROWS = 67, /* repeat through a band of random weights, which spares quantizing them all */
};

typedef struct {
    const Recoding *task;
    WeightFormat format; /* of `loose` */
    int32_t band_rows;
    int32_t row_step; /* in `loose`, from one row of the slice to the next */
    size_t columns;   /* of a stored row */
    size_t groups;
    LooseRow loose; /* a band of whole stored rows */
    char *stored;   /* the same, from a plain source */
    float *values;  /* one row */
    float largest;  /* magnitude in the whole source, where that sets the scale */
    int32_t *column_groups;
    int32_t *order;
} Recoder;

static LooseRow loose_at(const Recoder *recoder, size_t row, size_t column)
{
    size_t group = row * recoder->groups + (recoder->format.group_columns ? column / recoder->format.group_columns : 0);
    return (LooseRow){recoder->loose.codes + row * recoder->columns + column, recoder->loose.scales + group,
                      recoder->loose.zeros + group};
}

/* `rows` count within `slice`. */
static bool read_whole_rows(const Recoder *recoder, WeightSlice slice, Span rows, Error *error)
{
    slice.columns = (Span){0, slice.stored_columns};
    slice.target_columns = slice.stored_columns;
    return slice_read_rows(&slice, recoder->task->plain, rows, recoder->stored, error);
}

static void widen_stored_row(const Recoder *recoder, size_t row)
{
    DType dtype = recoder->task->plain->dtype;
    dtype_convert(recoder->values, DTYPE_F32, recoder->stored + row * recoder->columns * dtype_bytes(dtype), dtype,
                  recoder->columns);
}

static bool find_largest(Recoder *recoder, Error *error)
{
    WeightSlice whole = *recoder->task->slice;
    whole.rows = (Span){0, whole.stored_rows};
    whole.row_step = 1;
    for (int32_t first = 0; first < whole.stored_rows; first += recoder->band_rows) {
        Span rows = {first, MIN(recoder->band_rows, whole.stored_rows - first)};
        if (!read_whole_rows(recoder, whole, rows, error))
            return false;
        for (int32_t row = 0; row < rows.count; row++) {
            widen_stored_row(recoder, row);
            for (size_t i = 0; i < recoder->columns; i++)
                recoder->largest = MAX(fabsf(recoder->values[i]), recoder->largest);
        }
    }
    return true;
}

static void make_up_row(const Recoder *recoder, size_t row)
{
    for (size_t i = 0; i < recoder->columns; i++)
        recoder->values[i] = random_weight((recoder->task->slice->target_row + row) * recoder->columns + i);
}

static bool fill_band(const Recoder *recoder, Span rows, Error *error)
{
    const Recoding *task = recoder->task;
    if (task->packed) {
        int32_t first = task->slice->expert * task->slice->stored_rows + task->slice->rows.first;
        Span stored = {first + rows.first * recoder->row_step, (rows.count - 1) * recoder->row_step + 1};
        return unpack_rows(task->packed, stored, recoder->loose, error);
    }
    if (task->plain && !read_whole_rows(recoder, *task->slice, rows, error))
        return false;
    for (int32_t row = 0; row < (task->plain ? rows.count : MIN(rows.count, RANDOM_ROWS)); row++) {
        (task->plain ? widen_stored_row : make_up_row)(recoder, row);
        loose_row_quantize(loose_at(recoder, row, 0), recoder->format, recoder->values, (int32_t)recoder->columns,
                           recoder->largest);
    }
    return true;
}

static void write_plain_row(const Recoder *recoder, size_t row, char *out)
{
    const WeightSlice *slice = recoder->task->slice;
    LooseRow loose = loose_at(recoder, row, 0);
    CHECK(recoder->column_groups);
    for (int32_t i = 0; i < slice->columns.count; i++) {
        int32_t column = slice->columns.first + i, group = recoder->column_groups[column];
        recoder->values[i] =
            (code_value(recoder->format.code, loose.codes[column]) - (float)loose.zeros[group]) * loose.scales[group];
    }
    memset(out, 0, tensor_row_bytes(slice->target));
    dtype_convert(out, slice->target->dtype, recoder->values, DTYPE_F32, slice->columns.count);
}

static void write_coded_row(const Recoder *recoder, size_t row, char *out)
{
    const WeightSlice *slice = recoder->task->slice;
    LooseRow loose = loose_at(recoder, row, slice->columns.first);
    if (recoder->order) {
        uint8_t *sorted = (uint8_t *)recoder->values;
        for (size_t i = 0; i < recoder->columns; i++)
            sorted[i] = loose.codes[recoder->order[i]];
        loose.codes = sorted;
    }
    loose_row_pack(out, loose, slice->target->format, slice->columns.count, slice->target->columns);
}

static bool store(const Recoding *task, size_t offset, size_t bytes, Error *error)
{
    return task->backend->store(task->backend, (char *)task->slice->target->data + offset, task->staging, bytes, error);
}

static bool store_band(const Recoder *recoder, Span rows, Error *error)
{
    const Recoding *task = recoder->task;
    const Tensor *target = task->slice->target;
    size_t row_bytes = tensor_row_bytes(target);
    for (int32_t row = 0; row < rows.count; row++) {
        size_t loose_row = task->plain || task->packed ? row * recoder->row_step : row % RANDOM_ROWS;
        (target->format.code ? write_coded_row : write_plain_row)(recoder, loose_row, task->staging + row * row_bytes);
    }
    return store(task, tensor_row_offset(target, task->slice->target_row + rows.first), rows.count * row_bytes, error);
}

/* Sorts the columns by their groups, which are all full but for the last. */
static bool store_order(Recoder *recoder, Error *error)
{
    const Recoding *task = recoder->task;
    int32_t *sizes = NEW_ARRAY(int32_t, recoder->groups);
    recoder->order = NEW_ARRAY(int32_t, recoder->columns);
    for (int32_t column = 0; column < (int32_t)recoder->columns; column++) {
        int32_t group = recoder->column_groups[column];
        recoder->order[group * recoder->format.group_columns + sizes[group]++] = column;
    }
    free(sizes);
    size_t bytes = recoder->columns * sizeof(int32_t);
    memcpy(task->staging, recoder->order, bytes);
    return store(task, tensor_order_offset(task->slice->target, task->slice->target_row), bytes, error);
}

static bool run(Recoder *recoder, Error *error)
{
    const Recoding *task = recoder->task;
    CHECK(task->packed || (task->slice->target->format.code && !task->slice->target->format.ordered_rows));
    if (task->packed && !(recoder->column_groups = packed_read_groups(task->packed, error)))
        return false;
    if (task->slice->target->format.ordered_rows && !store_order(recoder, error))
        return false;
    if (task->plain && task->config->scales_by_tensor && recoder->format.code == CODE_E4M3 &&
        !find_largest(recoder, error))
        return false;
    for (int32_t first = 0; first < task->slice->rows.count; first += recoder->band_rows) {
        Span rows = {first, MIN(recoder->band_rows, task->slice->rows.count - first)};
        if (!fill_band(recoder, rows, error) || !store_band(recoder, rows, error))
            return false;
    }
    return true;
}

bool recode_slice(const Recoding *recoding, Error *error)
{
    const WeightSlice *slice = recoding->slice;
    Recoder recoder = {recoding, recoding->packed ? recoding->packed->format : slice->target->format,
                       .row_step = recoding->packed ? MAX(slice->row_step, 1) : 1, .columns = slice->stored_columns};
    size_t widest_row_bytes = MAX(recoder.columns * sizeof(float), tensor_row_bytes(slice->target));
    size_t band_rows = MIN(recoding->staging_bytes / widest_row_bytes, (size_t)slice->rows.count);
    CHECK(band_rows > 0);
    recoder.band_rows = (int32_t)band_rows;
    recoder.groups = coded_row(recoder.format, slice->stored_columns).groups;
    size_t loose_rows = band_rows * recoder.row_step;
    Arena arena = {0};
    recoder.loose = (LooseRow){ARENA_ARRAY(&arena, uint8_t, loose_rows * recoder.columns),
                               ARENA_ARRAY(&arena, float, loose_rows *recoder.groups),
                               ARENA_ARRAY(&arena, uint8_t, loose_rows * recoder.groups)};
    recoder.values = ARENA_ARRAY(&arena, float, recoder.columns);
    if (recoding->plain)
        recoder.stored = arena_allocate(&arena, band_rows * recoder.columns, dtype_bytes(recoding->plain->dtype));
    bool ok = run(&recoder, error);
    arena_release(&arena);
    free(recoder.column_groups);
    free(recoder.order);
    return ok;
}
