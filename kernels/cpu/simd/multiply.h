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
};

_Static_assert(PACKED_ROWS_MULTIPLE % LINEAR_TILE_ROWS == 0 && PACKED_COLUMNS_MULTIPLE % STEP_INPUTS == 0 &&
                   PANEL_OUTPUTS % LINEAR_TILE_OUTPUTS == 0,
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

/* One segment of one tile of outputs. */
typedef struct {
    const char *weights[LINEAR_TILE_OUTPUTS];
    int32_t whole_steps;
    bool has_tail;
    float tail[LINEAR_TILE_OUTPUTS][STEP_INPUTS]; /* the last, partial step of each weight row, padded with zeros */
    size_t ahead_bytes;                           /* from a weight to the one that the next tile reads in its place */
} WeightTile;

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

INLINE void multiply_tile(float *out, const float *packed, const WeightTile *tile, int rows, DType dtype)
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
    size_t ahead = tile->ahead_bytes;
    for (size_t offset = 0; offset < end; offset += step_bytes, packed += STEP_FLOATS) {
        /* Rows are too short for the hardware to see streams in them. */
        UNROLL
        for (int output = 0; output < LINEAR_TILE_OUTPUTS; output++)
            for (size_t line = 0; line < step_bytes; line += 64)
                __builtin_prefetch(weights[output] + (offset + ahead + line), 0, 2);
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
    tile->ahead_bytes = LINEAR_TILE_OUTPUTS * dtype_bytes(dtype) * panel->inputs;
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
                          int32_t first_input, DType dtype)
{
    size_t tile_floats = packed_tile_floats(panel->inputs);
    const float *packed = (const float *)panel->packed + (size_t)first_input * LINEAR_TILE_ROWS;
    for (int32_t row = 0; row < panel->rows; row += LINEAR_TILE_ROWS, packed += tile_floats) {
        int32_t tile_rows = MIN(LINEAR_TILE_ROWS, panel->rows - row);
        UNROLL
        for (int rows = 1; rows <= LINEAR_TILE_ROWS; rows++)
            if (rows == tile_rows)
                multiply_tile(&out[row][first_output], packed, tile, rows, dtype);
    }
}

INLINE void multiply_segment(float (*out)[PANEL_OUTPUTS], const Panel *panel, int32_t first_output, int32_t first_input,
                             DType dtype)
{
    WeightTile tile;
    locate_weights(&tile, panel, first_output, first_input, dtype);
    multiply_rows(out, panel, &tile, first_output, first_input, dtype);
}

INLINE void multiply_as(float (*out)[PANEL_OUTPUTS], const Panel *panel, DType dtype)
{
    /* Few rows wait on memory, so they finish each weight row before the next. Many reuse a segment of the inputs. */
    int32_t span = panel->rows <= 2 * LINEAR_TILE_ROWS ? LINEAR_TILE_OUTPUTS : panel->outputs;
    for (int32_t first = 0; first < panel->outputs; first += span)
        for (int32_t input = 0; input < panel->inputs; input += SEGMENT_INPUTS)
            for (int32_t output = first; output < first + span; output += LINEAR_TILE_OUTPUTS)
                multiply_segment(out, panel, output, input, dtype);
}

static void multiply(float (*out)[PANEL_OUTPUTS], const Panel *panel)
{
    memset(out, 0, panel->rows * sizeof *out);
    WITH_DTYPE(panel->dtype, multiply_as, out, panel);
}
