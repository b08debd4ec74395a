/* Matrix products over weights as the checkpoint stores them.
 *
 * Each output is a dot product. Within a segment of the inputs, every lane sums its own share in order, and then the
 * lanes are summed; the segments are added in order. None of that depends on the tile that an output falls in.
 *
 * Packed inputs are [tile of rows][step][row of the tile][STEP_INPUTS], so a tile reads one stream. */
#pragma once

#include "kernels/cpu/routines.h"
#include "kernels/cpu/simd/vector.h"

enum {
    STEP_INPUTS = 2 * LANES,
    STEP_FLOATS = LINEAR_TILE_ROWS * STEP_INPUTS,
    SEGMENT_INPUTS = 2048, /* keeps a tile's weights in the first cache, and a panel's inputs in the second */
    LINE_BYTES = 64,
    STREAM_BYTES = 8192, /* from which memory gives a run of bytes its full rate */
    STREAMED_ROWS_MAX = 2 * LINEAR_TILE_ROWS,
};

_Static_assert(PACKED_ROWS_MULTIPLE % LINEAR_TILE_ROWS == 0 && PACKED_COLUMNS_MULTIPLE % STEP_INPUTS == 0 &&
                   PANEL_OUTPUTS / 2 % LINEAR_TILE_OUTPUTS == 0,
               "Tiles must fit the buffers");

/* A vector of bf16 pairs widens in one instruction to its even or its odd elements, so inputs are packed to match. */
INLINE Vector load_weights(const void *step, int half, DType dtype)
{
    if (dtype != DTYPE_BF16)
        return load_as(element(step, (size_t)half * LANES, dtype), dtype);
    return widen_pairs(load(step), half);
}

INLINE size_t packed_tile_floats(int32_t inputs)
{
    return ROUND_UP((size_t)inputs, PACKED_COLUMNS_MULTIPLE) * LINEAR_TILE_ROWS;
}

INLINE void pack_step(float *restrict to, const float *restrict from, DType dtype)
{
    if (dtype != DTYPE_BF16) {
        memcpy(to, from, STEP_INPUTS * sizeof *to);
        return;
    }
#pragma omp simd
    for (size_t i = 0; i < LANES; i++) {
        to[i] = from[2 * i];
        to[LANES + i] = from[2 * i + 1];
    }
}

static void pack(void *packed, const float *in, int32_t rows, int32_t inputs, DType dtype)
{
    size_t tile_floats = packed_tile_floats(inputs);
    for (size_t row = 0; row < (size_t)rows; row++, in += inputs) {
        float *to = (float *)packed + row / LINEAR_TILE_ROWS * tile_floats + row % LINEAR_TILE_ROWS * STEP_INPUTS;
        int32_t i = 0;
        for (; i + STEP_INPUTS <= inputs; i += STEP_INPUTS, to += STEP_FLOATS)
            pack_step(to, in + i, dtype);
        if (i < inputs) {
            float padded[STEP_INPUTS] = {0};
            memcpy(padded, in + i, (inputs - i) * sizeof *in);
            pack_step(to, padded, dtype);
        }
    }
}

typedef Vector TileSums[LINEAR_TILE_ROWS][LINEAR_TILE_OUTPUTS];

/* The later weight rows that a tile fetches while it reads its own, one for each. */
typedef struct {
    const char *first;
    size_t gap;
} Lookahead;

/* Memory is fastest for a few long streams. So where rows are short, a group of tiles fetches the next group, cut into
 * as many runs as a tile has rows. */
INLINE Lookahead look_ahead(const Panel *panel, size_t row_bytes, int32_t first_output)
{
    size_t tile = first_output / LINEAR_TILE_OUTPUTS;
    size_t group_tiles = row_bytes < STREAM_BYTES ? PANEL_OUTPUTS / 2 / LINEAR_TILE_OUTPUTS : 1;
    size_t row = (tile / group_tiles + 1) * group_tiles * LINEAR_TILE_OUTPUTS + tile % group_tiles;
    return (Lookahead){(const char *)panel->weight + row * row_bytes, group_tiles * row_bytes};
}

/* One segment of one tile of outputs. */
typedef struct {
    const char *weights[LINEAR_TILE_OUTPUTS];
    int32_t whole_steps;
    bool has_tail;
    float tail[LINEAR_TILE_OUTPUTS][STEP_INPUTS]; /* the last, partial step of each weight row, padded with zeros */
    Lookahead ahead;
} WeightTile;

/* The same as floats. The extra line keeps the rows from sharing sets of the cache. */
typedef float WidenedTile[LINEAR_TILE_OUTPUTS][SEGMENT_INPUTS + LINE_BYTES / sizeof(float)];

INLINE void multiply_step(TileSums sums, const float *packed, const char *const *weights, size_t offset, int rows,
                          DType dtype)
{
    UNROLL
    for (int half = 0; half < 2; half++) {
        Vector x[LINEAR_TILE_ROWS];
        UNROLL
        for (int row = 0; row < rows; row++)
            x[row] = load(&packed[row * STEP_INPUTS + half * LANES]);
        UNROLL
        for (int output = 0; output < LINEAR_TILE_OUTPUTS; output++) {
            Vector weight = load_weights(weights[output] + offset, half, dtype);
            UNROLL
            for (int row = 0; row < rows; row++)
                sums[row][output] = multiply_add(x[row], weight, sums[row][output]);
        }
        /* Keeping the weights for the second half would push sums out of their registers. */
        __asm__ volatile("" ::: "memory");
    }
}

INLINE void add_tile_sums(float *out, const Vector sums[LINEAR_TILE_OUTPUTS])
{
    UNROLL
    for (int first = 0; first < LINEAR_TILE_OUTPUTS; first += 4) {
        int count = MIN(4, LINEAR_TILE_OUTPUTS - first);
        Quad total = {0};
        memcpy(&total, out + first, count * sizeof *out);
        total += sum_four(sums[first], sums[first + 1], sums[first + count - 2], sums[first + count - 1]);
        memcpy(out + first, &total, count * sizeof *out);
    }
}

INLINE void multiply_tile(float *out, const float *packed, const WeightTile *tile, int rows, bool fetches, DType dtype)
{
    TileSums sums;
    const char *weights[LINEAR_TILE_OUTPUTS];
    UNROLL
    for (int output = 0; output < LINEAR_TILE_OUTPUTS; output++) {
        weights[output] = tile->weights[output];
        UNROLL
        for (int row = 0; row < rows; row++)
            sums[row][output] = splat(0);
    }
    size_t step_bytes = STEP_INPUTS * dtype_bytes(dtype), end = tile->whole_steps * step_bytes;
    Lookahead ahead = tile->ahead;
    for (size_t offset = 0; offset < end; offset += step_bytes, packed += STEP_FLOATS) {
        UNROLL
        for (int output = 0; output < LINEAR_TILE_OUTPUTS; output++)
            for (size_t line = 0; fetches && line < step_bytes; line += LINE_BYTES)
                __builtin_prefetch(ahead.first + output * ahead.gap + offset + line, 0, 2);
        multiply_step(sums, packed, weights, offset, rows, dtype);
    }
    if (tile->has_tail) {
        UNROLL
        for (int output = 0; output < LINEAR_TILE_OUTPUTS; output++)
            weights[output] = (const char *)tile->tail[output];
        multiply_step(sums, packed, weights, 0, rows, dtype);
    }
    UNROLL
    for (int row = 0; row < rows; row++)
        add_tile_sums(out + (size_t)row * PANEL_OUTPUTS, sums[row]);
}

INLINE void locate_weights(WeightTile *tile, const Panel *panel, int32_t first_output, int32_t first_input, DType dtype)
{
    int32_t inputs = MIN(SEGMENT_INPUTS, panel->inputs - first_input), tail_inputs = inputs % STEP_INPUTS;
    tile->whole_steps = inputs / STEP_INPUTS;
    tile->has_tail = tail_inputs > 0;
    tile->ahead = look_ahead(panel, dtype_bytes(dtype) * panel->inputs, first_output);
    tile->ahead.first += dtype_bytes(dtype) * first_input;
    for (int i = 0; i < LINEAR_TILE_OUTPUTS; i++) {
        size_t output = MIN(first_output + i, panel->outputs - 1); /* a tile past the edge repeats the last row */
        tile->weights[i] = element(panel->weight, output * panel->inputs + first_input, dtype);
        if (tile->has_tail) {
            memset(tile->tail[i], 0, sizeof tile->tail[i]);
            memcpy(tile->tail[i], element(tile->weights[i], inputs - tail_inputs, dtype),
                   tail_inputs * dtype_bytes(dtype));
        }
    }
}

INLINE void multiply_rows(float (*out)[PANEL_OUTPUTS], const Panel *panel, const WeightTile *tile, int32_t first_output,
                          int32_t first_input, bool fetches, DType dtype)
{
    size_t tile_floats = packed_tile_floats(panel->inputs);
    const float *packed = (const float *)panel->packed + (size_t)first_input * LINEAR_TILE_ROWS;
    for (int32_t row = 0; row < panel->rows; row += LINEAR_TILE_ROWS, packed += tile_floats) {
        int32_t tile_rows = MIN(LINEAR_TILE_ROWS, panel->rows - row);
        UNROLL
        for (int rows = 1; rows <= LINEAR_TILE_ROWS; rows++)
            if (rows == tile_rows)
                multiply_tile(&out[row][first_output], packed, tile, rows, fetches, dtype);
    }
}

/* Whole steps of it are read, as the packed inputs are padded with zeros. */
static void multiply_widened(float (*out)[PANEL_OUTPUTS], const Panel *panel, WidenedTile widened, int32_t first_output,
                             int32_t first_input)
{
    WeightTile tile;
    tile.whole_steps = DIVIDE_UP(MIN(SEGMENT_INPUTS, panel->inputs - first_input), STEP_INPUTS);
    tile.has_tail = false;
    tile.ahead = (Lookahead){0};
    for (int i = 0; i < LINEAR_TILE_OUTPUTS; i++)
        tile.weights[i] = (const char *)widened[i];
    multiply_rows(out, panel, &tile, first_output, first_input, false, DTYPE_F32);
}

INLINE void widen_step(float *to, const void *step, DType dtype)
{
    store(to, load_weights(step, 0, dtype));
    store(to + LANES, load_weights(step, 1, dtype));
}

INLINE void widen_tile(WidenedTile widened, const WeightTile *tile, int32_t inputs, DType dtype)
{
    for (int output = 0; output < LINEAR_TILE_OUTPUTS; output++) {
        size_t input = 0;
        for (; input < (size_t)tile->whole_steps * STEP_INPUTS; input += STEP_INPUTS) {
            __builtin_prefetch(element(tile->weights[output], input + (size_t)LINEAR_TILE_OUTPUTS * inputs, dtype), 0,
                               2);
            widen_step(widened[output] + input, element(tile->weights[output], input, dtype), dtype);
        }
        if (tile->has_tail)
            widen_step(widened[output] + input, tile->tail[output], dtype);
    }
}

/* Few rows wait on memory, so they finish each weight row before the next, and widen it in registers. */
INLINE void multiply_few_rows(float (*out)[PANEL_OUTPUTS], const Panel *panel, DType dtype)
{
    WeightTile tile;
    for (int32_t output = 0; output < panel->outputs; output += LINEAR_TILE_OUTPUTS)
        for (int32_t input = 0; input < panel->inputs; input += SEGMENT_INPUTS) {
            locate_weights(&tile, panel, output, input, dtype);
            multiply_rows(out, panel, &tile, output, input, true, dtype);
        }
}

/* Many rows reuse a segment of the inputs, and share a tile that is widened once. */
INLINE void multiply_many_rows(float (*out)[PANEL_OUTPUTS], const Panel *panel, DType dtype)
{
    WeightTile tile;
    _Alignas(LINE_BYTES) WidenedTile widened;
    for (int32_t input = 0; input < panel->inputs; input += SEGMENT_INPUTS)
        for (int32_t output = 0; output < panel->outputs; output += LINEAR_TILE_OUTPUTS) {
            locate_weights(&tile, panel, output, input, dtype);
            widen_tile(widened, &tile, panel->inputs, dtype);
            multiply_widened(out, panel, widened, output, input);
        }
}

static void multiply(float (*out)[PANEL_OUTPUTS], const Panel *panel)
{
    memset(out, 0, panel->rows * sizeof *out);
    if (panel->rows <= STREAMED_ROWS_MAX)
        WITH_DTYPE(panel->dtype, multiply_few_rows, out, panel);
    else
        WITH_DTYPE(panel->dtype, multiply_many_rows, out, panel);
}
