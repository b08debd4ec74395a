/* Matrix products over quantized weights. Codes are widened to the floats that they stand for, and summed in the
 * order of multiply.h. A lone row widens them in registers; more rows share a tile that is widened once. */
#pragma once

#include "kernels/cpu/simd/multiply.h"
#include "kernels/cpu/simd/nibbles.h"

enum {
    CODE_BLOCK_VECTORS = CODE_BLOCK_COLUMNS / LANES,
};

#define WITH_CODE(code, function, ...)                        \
    ((code) == CODE_INT8   ? function(__VA_ARGS__, CODE_INT8) \
     : (code) == CODE_E4M3 ? function(__VA_ARGS__, CODE_E4M3) \
     : (code) == CODE_INT4 ? function(__VA_ARGS__, CODE_INT4) \
                           : function(__VA_ARGS__, CODE_E2M1))

/* What the codes of one group of one row are worth. */
typedef struct {
    Vector scale;
    NibbleValues nibbles;
} GroupValues;

INLINE GroupValues group_values(const uint8_t *row, const CodedRow *layout, size_t group, WeightCode code)
{
    if (code == CODE_E2M1) {
        Vector scale = (Vector)((Words){0} + ((uint32_t)row[layout->scales_offset + group] << 23));
        return (GroupValues){.nibbles = e2m1_values(scale)};
    }
    float scale;
    memcpy(&scale, row + layout->scales_offset + group * sizeof scale, sizeof scale);
    if (code == CODE_INT4)
        return (GroupValues){.nibbles = int4_values(splat(scale), row[layout->zeros_offset + group])};
    return (GroupValues){.scale = splat(code == CODE_E4M3 ? scale * E4M3_FROM_HALF : scale)};
}

INLINE Vector widen_codes(const uint8_t *block, int vector, const GroupValues *values, WeightCode code)
{
    const uint8_t *bytes = block + vector * LANES % (CODE_BLOCK_COLUMNS / 8 * code_bits(code));
    if (code == CODE_INT8)
        return __builtin_convertvector(load_bytes(bytes), Vector) * values->scale;
    if (code == CODE_E4M3)
        return load_e4m3_as_half(bytes) * values->scale;
    Integers nibbles = load_nibbles(bytes, vector >= CODE_BLOCK_VECTORS / 2);
    return code == CODE_INT4 ? look_up_int4(nibbles, &values->nibbles) : look_up_e2m1(nibbles, &values->nibbles);
}

INLINE size_t code_offset(int32_t column, WeightCode code)
{
    return (size_t)column * code_bits(code) / 8;
}

/* Writes whole blocks. */
INLINE void widen_run_of(float *out, const uint8_t *row, const CodedRow *layout, int32_t first, int32_t end,
                         WeightCode code)
{
    for (int32_t column = first, group = first / layout->group_columns; column < end; group++) {
        GroupValues values = group_values(row, layout, group, code);
        int32_t group_end = MIN(end, (group + 1) * layout->group_columns);
        for (; column < group_end; column += CODE_BLOCK_COLUMNS) {
            const uint8_t *block = row + code_offset(column, code);
            __builtin_prefetch(block + (size_t)LINEAR_TILE_OUTPUTS * layout->bytes, 0, 2);
            UNROLL
            for (int i = 0; i < CODE_BLOCK_VECTORS; i++)
                store(out + (column - first) + (size_t)i * LANES, widen_codes(block, i, &values, code));
        }
    }
}

static void widen_run(float *out, const uint8_t *row, const CodedRow *layout, int32_t first, int32_t end,
                      WeightCode code)
{
    WITH_CODE(code, widen_run_of, out, row, layout, first, end);
}

static void widen_row(float *out, const void *row, WeightFormat format, int32_t columns)
{
    CodedRow layout = coded_row(format, columns);
    int32_t whole = columns - columns % CODE_BLOCK_COLUMNS;
    float tail[CODE_BLOCK_COLUMNS];
    widen_run(out, row, &layout, 0, whole, format.code);
    widen_run(tail, row, &layout, whole, columns, format.code);
    memcpy(out + whole, tail, (columns - whole) * sizeof *out);
}

/* A tile past the edge repeats the last row. */
INLINE const uint8_t *coded_row_at(const Panel *panel, const CodedRow *layout, int32_t output)
{
    return (const uint8_t *)panel->weight + (size_t)MIN(output, panel->outputs - 1) * layout->bytes;
}

INLINE Vector add_block(Vector sum, const float *packed, const uint8_t *block, const GroupValues *values,
                        WeightCode code)
{
    UNROLL
    for (int i = 0; i < CODE_BLOCK_VECTORS; i++)
        sum =
            multiply_add(load(&packed[i / 2 * STEP_FLOATS + i % 2 * LANES]), widen_codes(block, i, values, code), sum);
    return sum;
}

/* The tile's rows take turns, each for a span of blocks within one group. A turn reads its group's values afresh: AVX2
 * has too few registers to keep every row's. */
INLINE void multiply_lone_segment(float *out, const Panel *panel, const CodedRow *layout, int32_t first_output,
                                  int32_t first_input, int span_blocks, WeightCode code)
{
    Vector sums[LINEAR_TILE_OUTPUTS];
    const uint8_t *rows[LINEAR_TILE_OUTPUTS];
    UNROLL
    for (int output = 0; output < LINEAR_TILE_OUTPUTS; output++) {
        sums[output] = splat(0);
        rows[output] = coded_row_at(panel, layout, first_output + output);
    }
    int32_t span_columns = span_blocks * CODE_BLOCK_COLUMNS;
    size_t block_bytes = code_offset(CODE_BLOCK_COLUMNS, code), span_bytes = span_blocks * block_bytes;
    /* The next tile is one run of bytes, fetched at the pace at which this one is read, and a little faster to cover
     * its scales. */
    size_t pace = DIVIDE_UP((size_t)LINEAR_TILE_OUTPUTS * layout->bytes, panel->inputs / span_columns);
    const uint8_t *ahead = rows[0] + (size_t)LINEAR_TILE_OUTPUTS * layout->bytes + first_input / span_columns * pace;
    const float *packed = (const float *)panel->packed + (size_t)first_input * LINEAR_TILE_ROWS;
    size_t offset = code_offset(first_input, code),
           end = code_offset(MIN(first_input + SEGMENT_INPUTS, panel->inputs), code);
    size_t group_bytes = code_offset(layout->group_columns, code);
    size_t group = first_input ? offset / group_bytes : 0, group_end = (group + 1) * group_bytes;
    for (; offset < end; offset += span_bytes, ahead += pace, packed += (size_t)span_columns * LINEAR_TILE_ROWS) {
        if (offset >= group_end) {
            group++;
            group_end += group_bytes;
        }
        UNROLL
        for (size_t line = 0; line <= LINEAR_TILE_OUTPUTS * span_bytes; line += LINE_BYTES)
            __builtin_prefetch(ahead + line, 0, 3);
        UNROLL
        for (int output = 0; output < LINEAR_TILE_OUTPUTS; output++) {
            GroupValues values = group_values(rows[output], layout, group, code);
            UNROLL
            for (size_t i = 0; i < (size_t)span_blocks; i++)
                sums[output] = add_block(sums[output], packed + i * CODE_BLOCK_COLUMNS * LINEAR_TILE_ROWS,
                                         rows[output] + offset + i * block_bytes, &values, code);
        }
    }
    add_tile_sums(out + first_output, sums);
}

INLINE void multiply_lone_row(float *out, const Panel *panel, const CodedRow *layout, int span_blocks, WeightCode code)
{
    for (int32_t output = 0; output < panel->outputs; output += LINEAR_TILE_OUTPUTS)
        for (int32_t input = 0; input < panel->inputs; input += SEGMENT_INPUTS)
            multiply_lone_segment(out, panel, layout, output, input, span_blocks, code);
}

INLINE bool has_whole_spans(const Panel *panel, const CodedRow *layout, int span_blocks)
{
    int32_t span_columns = span_blocks * CODE_BLOCK_COLUMNS;
    return panel->inputs % span_columns == 0 && layout->group_columns % span_columns == 0;
}

static void multiply_widened_segment(float (*out)[PANEL_OUTPUTS], const Panel *panel, const CodedRow *layout,
                                     int32_t first_output, int32_t first_input)
{
    _Alignas(LINE_BYTES) WidenedTile widened;
    int32_t end = MIN(first_input + SEGMENT_INPUTS, panel->inputs);
    for (int i = 0; i < LINEAR_TILE_OUTPUTS; i++)
        widen_run(widened[i], coded_row_at(panel, layout, first_output + i), layout, first_input, end,
                  panel->format.code);
    multiply_widened(out, panel, widened, first_output, first_input);
}

static void multiply_coded(float (*out)[PANEL_OUTPUTS], const Panel *panel)
{
    CodedRow layout = coded_row(panel->format, panel->inputs);
    memset(out, 0, panel->rows * sizeof *out);
    if (panel->rows == 1 && has_whole_spans(panel, &layout, 2))
        WITH_CODE(panel->format.code, multiply_lone_row, out[0], panel, &layout, 2);
    else if (panel->rows == 1 && has_whole_spans(panel, &layout, 1))
        WITH_CODE(panel->format.code, multiply_lone_row, out[0], panel, &layout, 1);
    else
        for (int32_t input = 0; input < panel->inputs; input += SEGMENT_INPUTS)
            for (int32_t output = 0; output < panel->outputs; output += LINEAR_TILE_OUTPUTS)
                multiply_widened_segment(out, panel, &layout, output, input);
}

static void pack_in_order(void *packed, const float *in, int32_t rows, int32_t inputs, const int32_t *order)
{
    size_t tile_floats = packed_tile_floats(inputs);
    for (size_t row = 0; row < (size_t)rows; row++, in += inputs) {
        float *to = (float *)packed + row / LINEAR_TILE_ROWS * tile_floats + row % LINEAR_TILE_ROWS * STEP_INPUTS;
        for (int32_t i = 0; i < ROUND_UP(inputs, STEP_INPUTS); i++)
            to[i / STEP_INPUTS * STEP_FLOATS + i % STEP_INPUTS] = i < inputs ? in[order[i]] : 0;
    }
}
