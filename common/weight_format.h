/* How a quantized weight lies in memory, on every backend. All checkpoint formats become one of these at load.
 *
 * A value is (code - zero) * scale, where a group of neighbouring columns of one row shares a scale and a zero. Each
 * row holds its own codes, then its scales, then its zeros, so rows can be stacked, split and stored like plain ones.
 * A row of zero bytes is a row of zeros. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#include "common/arithmetic.h"

typedef enum {
    CODE_NONE, /* not quantized */
    CODE_INT8, /* signed; f32 scales */
    CODE_E4M3, /* f32 scales */
    CODE_INT4, /* unsigned; f32 scales, and a byte for each zero */
    CODE_E2M1, /* MXFP4; a scale is the exponent byte of an f32 */
} WeightCode;

enum {
    /* Rows are padded to whole blocks. In a block of 4-bit codes, byte i holds column i, and above it column i + 16. */
    CODE_BLOCK_COLUMNS = 32,
    CODED_ROW_ALIGNMENT = 16,
    /* A long row begins at a GPU's cache line, so that a tile's row is one line. That pads it by a sixteenth at most.
     */
    LONG_ROW_ALIGNMENT = 128,
    LONG_ROW_BYTES = 2048,
    TILED_GROUP_COLUMNS = 128,
};

typedef struct {
    WeightCode code;
    int32_t group_columns; /* whole blocks, or 0 for one group in a row; a row's last group may be short */
    /* If not 0, the weight is a stack of matrices of so many rows, each with its columns in an order of its own. A
     * matrix is followed by an int32_t for each column: the input that it multiplies. */
    int32_t ordered_rows;
} WeightFormat;

typedef struct {
    int32_t group_columns; /* never 0 */
    int32_t groups;
    int32_t scales_offset;
    int32_t zeros_offset;
    int32_t bytes;
} CodedRow;

static inline int32_t code_bits(WeightCode code)
{
    return code == CODE_INT4 || code == CODE_E2M1 ? 4 : 8;
}

/* Whether Hopper's tuned kernels read it. */
static inline bool has_tiles(WeightFormat format)
{
    int32_t group = format.group_columns;
    return format.code != CODE_E2M1 && !format.ordered_rows &&
           (group == 0 || (group >= TILED_GROUP_COLUMNS && __builtin_popcount(group) == 1));
}

static inline CodedRow coded_row(WeightFormat format, int32_t columns)
{
    int32_t padded_columns = ROUND_UP(columns, CODE_BLOCK_COLUMNS);
    CodedRow row;
    row.group_columns = format.group_columns ? format.group_columns : padded_columns;
    row.groups = DIVIDE_UP(columns, row.group_columns);
    row.scales_offset = padded_columns / 8 * code_bits(format.code);
    row.zeros_offset = row.scales_offset + row.groups * (format.code == CODE_E2M1 ? 1 : 4);
    int32_t alignment = row.scales_offset >= LONG_ROW_BYTES ? LONG_ROW_ALIGNMENT : CODED_ROW_ALIGNMENT;
    row.bytes = ROUND_UP(row.zeros_offset + (format.code == CODE_INT4 ? row.groups : 0), alignment);
    return row;
}
