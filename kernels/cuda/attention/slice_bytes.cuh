/* SliceAttention for an 8-bit pool. ldmatrix moves the bytes in twos, and they are widened in registers. That leaves a
 * lane with other columns than mma.sync would give it, so queries are read, and totals written, in the same order. */
#pragma once

#include "kernels/cuda/attention/byte_format.cuh"
#include "kernels/cuda/attention/slice_attention.cuh"

/* A slice's keys or values as the copy engine leaves them: cut into swizzled rows of TILE_ROW_BYTES, each of which is
 * one token or two. */
template <int WIDTH>
struct ByteSlice {
    static constexpr int BANDS = 1;
    static constexpr int PIECES = WIDTH / 16; /* of 16 bytes, in a token */
    uint4 bands[BANDS][SLICE_TOKENS * PIECES / 8][8];

    __device__ uint4 &piece(unsigned token, unsigned number)
    {
        const unsigned row = token * PIECES / 8;
        return bands[0][row][(token * PIECES % 8 + number) ^ row % 8];
    }
};

template <int WIDTH>
struct ByteSliceAttention : SliceTotals<WIDTH> {
    using SliceTotals<WIDTH>::lane;
    using SliceTotals<WIDTH>::totals;
    static constexpr int PIECES = ByteSlice<WIDTH>::PIECES;
    const ByteFormat &format;
    const float value_scale;
    uint2 queries[PIECES];

    /* Of each 16 columns, lane l has the four from l % 4 * 4 on, here and in the keys. */
    template <int ROWS>
    __device__ ByteSliceAttention(SharedTile<ROWS, WIDTH> &heads, const ByteFormat &format, float value_scale)
        : format(format), value_scale(value_scale)
    {
#pragma unroll
        for (int i = 0; i < PIECES; i++)
            queries[i] = heads.half_piece(lane / 4, 4 * i + lane % 4);
    }

    /* `scale` includes the keys'. */
    __device__ void attend(ByteSlice<WIDTH> &keys, ByteSlice<WIDTH> &values, int visible, float scale)
    {
        /* Each piece's first 8 tokens, then its others. */
        uint32_t key[PIECES / 2][4], value[PIECES / 2][4];
#pragma unroll
        for (int i = 0; i < PIECES / 2; i++)
            load_matrices(key[i], keys.piece(lane % 16, 2 * i + lane / 16));
#pragma unroll
        for (int i = 0; i < PIECES / 2; i++)
            load_matrices_transposed(value[i], values.piece(lane % 16, 2 * i + lane / 16));

        format.with_codec([&](auto codec) {
            float chains[2][4] = {};
#pragma unroll
            for (int i = 0; i < PIECES; i++) {
                const uint2 early = codec.widen(key[i / 2][i % 2 * 2]), late = codec.widen(key[i / 2][i % 2 * 2 + 1]);
                mma_16x8x16<__half>(chains[i % 2], {early.x, late.x, early.y, late.y}, queries[i].x, queries[i].y);
            }
            const uint2 weights = this->template weigh<__half>(chains, visible, scale);

            /* A register has two neighbouring columns of one token, then of the next. */
            auto by_column = [&](uint32_t bytes) { return codec.widen(__byte_perm(bytes, 0, 0x3120)); };
#pragma unroll
            for (int i = 0; i < PIECES; i++) {
                const uint2 early = by_column(value[i / 2][i % 2 * 2]), late = by_column(value[i / 2][i % 2 * 2 + 1]);
                mma_16x8x16<__half>(totals[i], {early.x, early.y, late.x, late.y}, weights.x, weights.y);
            }
        });
    }

    /* Of each 16 columns, lane l has l / 4 * 2 and the next. */
    __device__ void leave(SliceResult<WIDTH> &result) const
    {
        this->leave_with(result, [&](float *columns, int odd) {
#pragma unroll
            for (int i = 0; i < PIECES; i++)
                reinterpret_cast<float2 *>(columns)[i * 8 + lane / 4] = {totals[i][odd] * value_scale,
                                                                         totals[i][2 + odd] * value_scale};
        });
    }
};
