/* CODE_BLOCK_COLUMNS neighbouring weights of one row, which one thread loads and widens. */
#pragma once

#include "kernels/cuda/instructions.cuh"

constexpr int PIECE_COLUMNS = 8; /* of 16-bit values in 16 bytes; every width is a multiple of it */
constexpr int BLOCK_PIECES = CODE_BLOCK_COLUMNS / PIECE_COLUMNS;

/* A stack of matrices of one size. */
struct CodedMatrices {
    const uint8_t *data;
    int rows; /* of one */
    int columns;
    size_t row_bytes;
    size_t matrix_bytes;
    CodedRow layout;
    bool is_ordered;

    explicit CodedMatrices(const Tensor &weight, int count = 1)
        : data(static_cast<const uint8_t *>(weight.data)), rows(weight.rows / count), columns(weight.columns),
          row_bytes(tensor_row_bytes(&weight)), matrix_bytes(tensor_bytes(&weight) / count),
          layout(coded_row(weight.format, weight.columns)), is_ordered(weight.format.ordered_rows != 0)
    {
    }

    __device__ const uint8_t *row(int matrix, int number) const
    {
        return data + matrix * matrix_bytes + number * row_bytes;
    }

    /* The input that each column multiplies, or NULL where that is its own number. */
    __device__ const int *order(int matrix) const
    {
        return is_ordered ? reinterpret_cast<const int *>(row(matrix, rows)) : nullptr;
    }
};

template <typename T, WeightCode CODE>
struct CodeBlock {
    static constexpr int BITS = CODE == CODE_NONE ? 16 : CODE == CODE_INT4 || CODE == CODE_E2M1 ? 4 : 8;
    static constexpr int LOADS = CODE_BLOCK_COLUMNS * BITS / 128;
    /* The float 2^23 counts in ones, so an integer put in its low bits needs no conversion. */
    static constexpr uint32_t COUNTER_BITS = 0x4b000000;

    Vector<uint32_t, 4> words[LOADS] = {};
    float scale = 0;
    uint32_t zero = CODE == CODE_INT8 ? 128 : 0;

    /* What lies past the row's end is worth zero. */
    __device__ CodeBlock(const CodedMatrices &m, const uint8_t *row, int column)
    {
        if (column >= m.columns)
            return;
#pragma unroll
        for (int i = 0; i < LOADS; i++)
            if (CODE != CODE_NONE || column + i * PIECE_COLUMNS < m.columns)
                words[i] = reinterpret_cast<const Vector<uint32_t, 4> *>(row + column / 8 * BITS)[i];
        const int group = column / m.layout.group_columns;
        if constexpr (CODE == CODE_E2M1)
            scale = __uint_as_float(uint32_t(row[m.layout.scales_offset + group]) << 23);
        else if constexpr (CODE != CODE_NONE)
            scale = reinterpret_cast<const float *>(row + m.layout.scales_offset)[group];
        if constexpr (CODE == CODE_INT4)
            zero = row[m.layout.zeros_offset + group];
    }

    __device__ float value(int column) const
    {
        const uint32_t byte = words[BITS == 4 ? 0 : column / 16].at[column % 16 / 4] >> column % 4 * 8;
        const uint32_t code = BITS == 4 ? byte >> column / 16 * 4 & 0xf : byte & 0xff;
        /* A small float's bits go to the same fields of an f32, and a power of two then corrects the exponent's bias.
         */
        if constexpr (CODE == CODE_E4M3)
            return __uint_as_float((code & 0x80) << 24 | (code & 0x7f) << 20) * 0x1p120f * scale;
        else if constexpr (CODE == CODE_E2M1)
            return __uint_as_float((code & 8) << 28 | (code & 7) << 22) * 0x1p126f * scale;
        else
            return (__uint_as_float(COUNTER_BITS | (CODE == CODE_INT8 ? code ^ 0x80 : code)) -
                    __uint_as_float(COUNTER_BITS | zero)) *
                   scale;
    }

    /* Columns 2 * number and the next, as values of T. */
    __device__ uint32_t pair(int number) const
    {
        if constexpr (CODE == CODE_NONE)
            return words[number / 4].at[number % 4];
        else
            return pack_pair<T>(value(2 * number), value(2 * number + 1));
    }
};

/* Calls `body` with a value of the weight's 16-bit type, and with its code as a constant. */
template <typename Body>
bool with_code(const Tensor &weight, Body body)
{
    CHECK(weight.format.code != CODE_NONE);
    return with_narrow_type(weight.dtype, [&](auto type) {
        switch (weight.format.code) {
        case CODE_INT8:
            return body(type, std::integral_constant<WeightCode, CODE_INT8>());
        case CODE_E4M3:
            return body(type, std::integral_constant<WeightCode, CODE_E4M3>());
        case CODE_INT4:
            return body(type, std::integral_constant<WeightCode, CODE_INT4>());
        default:
            return body(type, std::integral_constant<WeightCode, CODE_E2M1>());
        }
    });
}
