#include "tp_worker/weights/unpack.h"

#include <math.h>

enum {
    WORD_BYTES = 4,
    TRANSPOSED_COLUMNS = 16, /* at a time, so that both sides stay in the cache */
};

/* Some bytes of each of some lines of a stored tensor. */
typedef struct {
    uint8_t *bytes;
    size_t line_bytes;
} Window;

static bool read_window(Window *window, const StoredTensor *tensor, int32_t stored_lines, Span lines, Span bytes,
                        Error *error)
{
    size_t stride = tensor->bytes / stored_lines;
    *window = (Window){memory_allocate(lines.count, bytes.count), bytes.count};
    if (window->line_bytes == stride)
        return safetensors_read(tensor, lines.first * stride, lines.count * stride, window->bytes, error);
    for (int32_t i = 0; i < lines.count; i++)
        if (!safetensors_read(tensor, (lines.first + i) * stride + bytes.first, bytes.count,
                              window->bytes + i * window->line_bytes, error))
            return false;
    return true;
}

static bool read_lines(Window *window, const StoredTensor *tensor, int32_t stored_lines, Span lines, Error *error)
{
    return read_window(window, tensor, stored_lines, lines, (Span){0, (int32_t)(tensor->bytes / stored_lines)}, error);
}

/* The runs of `length` that a span touches. */
static Span runs_of(Span span, int32_t length)
{
    return (Span){span.first / length, DIVIDE_UP(span.first + span.count, length) - span.first / length};
}

static Span scaled(Span span, int32_t factor)
{
    return (Span){span.first * factor, span.count * factor};
}

static uint8_t code_at(const Window *window, size_t line, size_t index, int32_t bits)
{
    const uint8_t *bytes = window->bytes + line * window->line_bytes;
    return bits == 8 ? bytes[index] : bytes[index / 2] >> index % 2 * 4 & 15;
}

static int32_t scale_bytes(const StoredTensor *scales)
{
    return scales->has_dtype ? (int32_t)dtype_bytes(scales->dtype) : 1;
}

static float scale_at(const Window *window, const StoredTensor *scales, size_t line, size_t index)
{
    const uint8_t *bytes = window->bytes + line * window->line_bytes + index * scale_bytes(scales);
    if (!scales->has_dtype)
        return *bytes ? ldexpf(1, *bytes - 127) : 0;
    float scale;
    dtype_convert(&scale, DTYPE_F32, bytes, scales->dtype, 1);
    return scale;
}

typedef struct {
    const PackedMatrix *matrix;
    Span rows;
    LooseRow out;
    int32_t bits;
    int32_t word_codes;
    int32_t groups;
    uint8_t flipped_bits; /* turn an 8-bit code with 128 added into a signed one */
    Window codes, scales, zeros;
} Band;

static bool read_by_rows(Band *band, Error *error)
{
    const PackedMatrix *matrix = band->matrix;
    return read_lines(&band->codes, matrix->codes, matrix->rows, band->rows, error) &&
           read_lines(&band->scales, matrix->scales, DIVIDE_UP(matrix->rows, matrix->scale_rows),
                      runs_of(band->rows, matrix->scale_rows), error) &&
           (!matrix->zeros || read_lines(&band->zeros, matrix->zeros, DIVIDE_UP(matrix->rows, band->word_codes),
                                         runs_of(band->rows, band->word_codes), error));
}

static void unpack_by_rows(const Band *band)
{
    const PackedMatrix *matrix = band->matrix;
    size_t columns = matrix->columns, groups = band->groups;
    uint8_t usual_zero = matrix->format.code == CODE_INT4 ? 8 : 0;
    for (size_t row = 0; row < (size_t)band->rows.count; row++) {
        for (size_t column = 0; column < columns; column++)
            band->out.codes[row * columns + column] =
                code_at(&band->codes, row, column, band->bits) ^ band->flipped_bits;
        size_t scale_line = (band->rows.first % matrix->scale_rows + row) / matrix->scale_rows;
        size_t place = band->rows.first % band->word_codes + row;
        for (size_t group = 0; group < groups; group++) {
            band->out.scales[row * groups + group] = scale_at(&band->scales, matrix->scales, scale_line, group);
            band->out.zeros[row * groups + group] =
                matrix->zeros ? code_at(&band->zeros, place / 8, group * 8 + place % 8, 4) : usual_zero;
        }
    }
}

static bool read_transposed(Band *band, Error *error)
{
    const PackedMatrix *matrix = band->matrix;
    bool is_awq = matrix->packing == PACKING_AWQ;
    int32_t lines = is_awq ? matrix->columns : DIVIDE_UP(matrix->columns, band->word_codes);
    Span word_bytes = scaled(runs_of(band->rows, band->word_codes), WORD_BYTES), groups = {0, band->groups};
    return read_window(&band->codes, matrix->codes, lines, (Span){0, lines},
                       is_awq ? word_bytes : scaled(band->rows, WORD_BYTES), error) &&
           read_window(&band->scales, matrix->scales, band->groups, groups,
                       scaled(band->rows, scale_bytes(matrix->scales)), error) &&
           read_window(&band->zeros, matrix->zeros, band->groups, groups, word_bytes, error);
}

/* Where a row's code lies among the words that were read of a line. */
static size_t place_in_words(const Band *band, size_t row)
{
    size_t place = band->rows.first % band->word_codes + row;
    return band->matrix->packing == PACKING_AWQ ? place / 8 * 8 + place % 2 * 4 + place % 8 / 2 : place;
}

static void transpose_codes(const Band *band)
{
    size_t columns = band->matrix->columns, word_shift = __builtin_ctz(band->word_codes);
    bool is_awq = band->matrix->packing == PACKING_AWQ;
    for (size_t first = 0; first < columns; first += TRANSPOSED_COLUMNS) {
        for (size_t row = 0; row < (size_t)band->rows.count; row++) {
            size_t place = is_awq ? place_in_words(band, row) : row << word_shift;
            for (size_t column = first; column < MIN(first + TRANSPOSED_COLUMNS, columns); column++) {
                size_t line = is_awq ? column : column >> word_shift;
                size_t index = is_awq ? place : place + column - (line << word_shift);
                band->out.codes[row * columns + column] =
                    code_at(&band->codes, line, index, band->bits) ^ band->flipped_bits;
            }
        }
    }
}

static bool unpack_transposed(const Band *band, Error *error)
{
    const PackedMatrix *matrix = band->matrix;
    transpose_codes(band);
    for (size_t row = 0, i = 0; row < (size_t)band->rows.count; row++) {
        for (int32_t group = 0; group < band->groups; group++, i++) {
            int32_t stored = code_at(&band->zeros, group, place_in_words(band, row), band->bits);
            band->out.scales[i] = scale_at(&band->scales, matrix->scales, group, row);
            band->out.zeros[i] = (uint8_t)((stored + matrix->zero_addend) % (1 << band->bits)) ^ band->flipped_bits;
            if (band->bits == 8 && band->out.zeros[i] != 0)
                return error_set(error, ERROR_UNSUPPORTED,
                                 "%s: The zero points in %s are not symmetric, as those of 8-bit weights must be.",
                                 matrix->zeros->file->path, matrix->zeros->name);
        }
    }
    return true;
}

bool unpack_rows(const PackedMatrix *matrix, Span rows, LooseRow out, Error *error)
{
    int32_t bits = code_bits(matrix->format.code);
    Band band = {matrix,
                 rows,
                 out,
                 bits,
                 32 / bits,
                 packed_group_count(matrix),
                 .flipped_bits = bits == 8 && matrix->packing != PACKING_ROWS ? 0x80 : 0};
    bool ok;
    if (matrix->packing == PACKING_AWQ || matrix->packing == PACKING_GPTQ)
        ok = read_transposed(&band, error) && unpack_transposed(&band, error);
    else if ((ok = read_by_rows(&band, error)))
        unpack_by_rows(&band);
    free(band.codes.bytes);
    free(band.scales.bytes);
    free(band.zeros.bytes);
    return ok;
}
