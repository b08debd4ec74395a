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

/* The scales and zeros of one round, for a thread's two weight rows. */
struct Round {
    float scales[2];
    uint32_t zeros[2];

    /* Both are laid out as the tensor cores leave their sums. */
    template <int COUNT>
    __device__ void add(float (&sums)[COUNT], const float (&partial)[COUNT]) const
    {
#pragma unroll
        for (int i = 0; i < COUNT; i++)
            sums[i] = fmaf(partial[i], scales[i / 2 % 2], sums[i]);
    }
};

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

    /* `starts` come from of_row, or are copies of what lies there. */
    template <WeightCode CODE>
    __device__ Round of_round(const uint8_t *const (&starts)[2], int number) const
    {
        const int group = min(number >> round_shift, groups - 1);
        Round round;
#pragma unroll
        for (int h = 0; h < 2; h++) {
            round.scales[h] = reinterpret_cast<const float *>(starts[h])[group];
            round.zeros[h] = CODE == CODE_INT4 ? starts[h][zeros_distance + group] : 0;
        }
        return round;
    }
};

inline CodeScales describe_scales(const void *weight, WeightFormat format, int rows, int columns)
{
    if (!format.code)
        return {};
    const CodedRow row = coded_row(format, columns);
    return {static_cast<const uint8_t *>(weight) + row.scales_offset,
            row.bytes,
            rows,
            row.groups,
            row.zeros_offset - row.scales_offset,
            row.groups == 1 ? 30 : __builtin_ctz(row.group_columns / ROUND_INPUTS)};
}

struct WeightTiles {
    CUtensorMap map;
    CodeScales scales;
};

inline bool describe_weight(WeightTiles *tiles, const void *weight, WeightFormat format, int rows, int columns,
                            int tile_rows, Error *error)
{
    tiles->scales = describe_scales(weight, format, rows, columns);
    if (!format.code)
        return describe_tiles(&tiles->map, weight, rows, columns, tile_rows, error);
    const CodedRow row = coded_row(format, columns);
    return describe_byte_tiles(&tiles->map, weight, rows, row.scales_offset, row.bytes, tile_rows, error);
}
