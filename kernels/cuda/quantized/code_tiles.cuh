/* A weight, plain or quantized, as Hopper's kernels see it: tiles that the copy engine fetches, and scales beside them.
 */
#pragma once

#include "kernels/cuda/instructions.cuh"

constexpr int ROUND_INPUTS = TILED_GROUP_COLUMNS; /* are summed before a scale is applied */

/* The tiles of 16-bit inputs that go with one tile of the weight. */
template <WeightCode CODE>
constexpr int INPUT_TILES = CODE == CODE_NONE   ? 1
                            : CODE == CODE_INT4 ? 4
                                                : 2;
template <WeightCode CODE>
constexpr int TILE_INPUTS = INPUT_TILES<CODE> *TILE_COLUMNS;

/* Calls `body` with the code of a format that has tiles, as a constant. */
template <typename Body>
bool with_tile_code(WeightFormat format, Body body)
{
    CHECK(has_tiles(format));
    switch (format.code) {
    case CODE_INT8:
        return body(std::integral_constant<WeightCode, CODE_INT8>());
    case CODE_E4M3:
        return body(std::integral_constant<WeightCode, CODE_E4M3>());
    case CODE_INT4:
        return body(std::integral_constant<WeightCode, CODE_INT4>());
    default:
        return body(std::integral_constant<WeightCode, CODE_NONE>());
    }
}

/* Where the scales and zeros are. Of a plain weight, nothing here is read. */
struct CodeScales {
    const uint8_t *first; /* row 0's */
    int row_bytes;
    int rows;
    int groups;
    int zeros_distance;
    int round_shift; /* from the number of a round to that of its group */

    /* A row past the last gives values that mean nothing. */
    __device__ const uint8_t *of_row(int row) const
    {
        return first + size_t(min(row, rows - 1)) * row_bytes;
    }
};

struct WeightTiles {
    CUtensorMap map;
    CodeScales scales;
};

inline bool describe_weight(WeightTiles *tiles, const void *weight, WeightFormat format, int rows, int columns,
                            int tile_rows, Error *error)
{
    tiles->scales = {};
    if (!format.code)
        return describe_tiles(&tiles->map, weight, rows, columns, tile_rows, error);
    const CodedRow row = coded_row(format, columns);
    tiles->scales = {static_cast<const uint8_t *>(weight) + row.scales_offset,
                     row.bytes,
                     rows,
                     row.groups,
                     row.zeros_offset - row.scales_offset,
                     row.groups == 1 ? 30 : __builtin_ctz(row.group_columns / ROUND_INPUTS)};
    return describe_byte_tiles(&tiles->map, weight, rows, row.scales_offset, row.bytes, tile_rows, error);
}
