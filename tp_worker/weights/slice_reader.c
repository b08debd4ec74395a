#include "tp_worker/weights/slice_reader.h"

#include "common/arithmetic.h"

enum {
    SHORT_ROW_BYTES = 8 << 10, /* copying one whole costs about as much as a system call */
};

static bool read_stacked(const WeightSlice *slice, const StoredTensor *source, Span rows, char *out, Error *error)
{
    size_t value_bytes = dtype_bytes(source->dtype), out_stride = slice->target_columns * value_bytes;
    size_t step_bytes = slice->row_step * value_bytes, run_bytes = (rows.count - 1) * step_bytes + value_bytes;
    char *run = memory_allocate(1, run_bytes);
    memset(out, 0, rows.count * out_stride);
    bool ok = true;
    for (int32_t column = 0; ok && column < slice->columns.count; column++) {
        uint64_t line = (uint64_t)slice->expert * slice->stored_columns + slice->columns.first + column;
        uint64_t offset = (line * slice->stored_rows + slice->rows.first) * value_bytes + rows.first * step_bytes;
        ok = safetensors_read(source, offset, run_bytes, run, error);
        for (int32_t row = 0; ok && row < rows.count; row++)
            memcpy(out + row * out_stride + column * value_bytes, run + row * step_bytes, value_bytes);
    }
    free(run);
    return ok;
}

bool slice_read_rows(const WeightSlice *slice, const StoredTensor *source, Span rows, char *out, Error *error)
{
    if (slice->stacked_experts)
        return read_stacked(slice, source, rows, out, error);
    size_t value_bytes = dtype_bytes(source->dtype);
    size_t stored_stride = slice->stored_columns * value_bytes, out_stride = slice->target_columns * value_bytes;
    size_t row_bytes = slice->columns.count * value_bytes;
    uint64_t offset = (uint64_t)(slice->rows.first + rows.first) * stored_stride + slice->columns.first * value_bytes;
    if (row_bytes == stored_stride && row_bytes == out_stride)
        return safetensors_read(source, offset, rows.count * row_bytes, out, error);
    char run[16 * SHORT_ROW_BYTES];
    int32_t run_rows = stored_stride <= SHORT_ROW_BYTES ? (int32_t)(sizeof run / stored_stride) : 1;
    CHECK(run_rows > 0);
    for (int32_t row = 0; row < rows.count; row++, offset += stored_stride, out += out_stride) {
        size_t bytes = (MIN(run_rows, rows.count - row) - 1) * stored_stride + row_bytes;
        if (row % run_rows == 0 && !safetensors_read(source, offset, bytes, run_rows > 1 ? run : out, error))
            return false;
        if (run_rows > 1)
            memcpy(out, run + row % run_rows * stored_stride, row_bytes);
        memset(out + row_bytes, 0, out_stride - row_bytes);
    }
    return true;
}
