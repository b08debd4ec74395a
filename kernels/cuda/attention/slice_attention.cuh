/* One warp's attention for a bundle of heads of one row, 16 tokens at a time.
 *
 * The products are transposed, so that the bundle is the 8-column operand of mma.sync and none of its 16 rows is
 * padding. Lane l then has heads l % 4 * 2 and the next, in the even and odd elements of each accumulator; elements 0
 * and 1 are of token (or output column) l / 4, and elements 2 and 3 of the one 8 further on. */
#pragma once

#include "kernels/cuda/attention/plan.cuh"
#include "kernels/cuda/attention/shared_tile.cuh"
#include "kernels/cuda/attention/softmax.cuh"

constexpr int SLICE_TOKENS = 16;

/* The padding spreads the heads over the banks. */
template <int WIDTH>
struct SliceResult {
    float totals[BUNDLE_HEADS][WIDTH + 4];
    float2 max_and_sum[BUNDLE_HEADS];
};

/* The softmax so far, and the values that it has weighed. */
template <int WIDTH>
struct SliceTotals {
    const unsigned lane = threadIdx.x % WARP;
    float totals[WIDTH / 16][4] = {};
    float max[2] = {-INFINITY, -INFINITY};
    float lane_sum[2] = {};

    /* The scores come as two sums, since two chains of dependent products finish sooner than one. Returns their weights
     * as the 8-column operand, and brings the totals to the same scale. */
    template <typename T>
    __device__ uint2 weigh(const float (&chains)[2][4], int visible, float scale)
    {
        float scores[4];
#pragma unroll
        for (int i = 0; i < 4; i++)
            scores[i] = int(lane / 4 + i / 2 * 8) < visible ? (chains[0][i] + chains[1][i]) * scale : -INFINITY;
        weigh_scores(scores);
        return {transpose(pack_pair<T>(scores[0], scores[1])), transpose(pack_pair<T>(scores[2], scores[3]))};
    }

    /* `write_totals(columns, odd)` writes this lane's share of one of its two heads. */
    template <typename WriteTotals>
    __device__ void leave_with(SliceResult<WIDTH> &result, WriteTotals write_totals) const
    {
#pragma unroll
        for (int odd = 0; odd < 2; odd++) {
            const int head = lane % 4 * 2 + odd;
            const float sum = over_tokens(lane_sum[odd], [](float a, float b) { return a + b; });
            write_totals(result.totals[head], odd);
            if (lane < 4)
                result.max_and_sum[head] = {max[odd], sum};
        }
    }

  private:
    template <typename Join>
    __device__ static float over_tokens(float value, Join join)
    {
#pragma unroll
        for (int distance = 4; distance < WARP; distance *= 2)
            value = join(value, __shfl_xor_sync(ALL_LANES, value, distance));
        return value;
    }

    __device__ static uint32_t transpose(uint32_t matrix)
    {
        asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(matrix));
        return matrix;
    }

    __device__ void weigh_scores(float (&scores)[4])
    {
#pragma unroll
        for (int odd = 0; odd < 2; odd++) {
            const float own_max = fmaxf(max[odd], fmaxf(scores[odd], scores[2 + odd]));
            const float new_max = over_tokens(own_max, [](float a, float b) { return fmaxf(a, b); });
            const float correction = power_of_2(max[odd] - new_max);
            max[odd] = new_max;
            scores[odd] = power_of_2(scores[odd] - new_max);
            scores[2 + odd] = power_of_2(scores[2 + odd] - new_max);
            lane_sum[odd] = lane_sum[odd] * correction + scores[odd] + scores[2 + odd];
#pragma unroll
            for (int i = 0; i < WIDTH / 8; i++)
                totals[i / 2][i % 2 * 2 + odd] *= correction;
        }
    }
};

template <typename T, int WIDTH>
struct SliceAttention : SliceTotals<WIDTH> {
    using SliceTotals<WIDTH>::lane;
    using SliceTotals<WIDTH>::totals;
    using Slice = SharedTile<SLICE_TOKENS, WIDTH>;
    uint32_t queries[WIDTH / 32][4];

    template <int ROWS>
    __device__ explicit SliceAttention(SharedTile<ROWS, WIDTH> &heads)
    {
#pragma unroll
        for (int i = 0; i < WIDTH / 32; i++)
            load_matrices(queries[i], heads.piece(lane % 8, 4 * i + lane / 8));
    }

    /* At least one token is visible. The values of the others must be finite. */
    __device__ void attend(Slice &keys, Slice &values, int visible, float scale)
    {
        float chains[2][4] = {};
#pragma unroll
        for (int i = 0; i < WIDTH / 16; i++) {
            uint32_t key[4];
            load_matrices(key, keys.piece(lane % 16, 2 * i + lane / 16));
            mma_16x8x16<T>(chains[i % 2], key, queries[i / 2][i % 2 * 2], queries[i / 2][i % 2 * 2 + 1]);
        }
        uint32_t value[WIDTH / 16][4];
#pragma unroll
        for (int i = 0; i < WIDTH / 16; i++)
            load_matrices_transposed(value[i], values.piece(lane % 8 + lane / 16 * 8, 2 * i + lane / 8 % 2));

        const uint2 weights = this->template weigh<T>(chains, visible, scale);
#pragma unroll
        for (int i = 0; i < WIDTH / 16; i++)
            mma_16x8x16<T>(totals[i], value[i], weights.x, weights.y);
    }

    __device__ void leave(SliceResult<WIDTH> &result) const
    {
        this->leave_with(result, [&](float *columns, int odd) {
#pragma unroll
            for (int i = 0; i < WIDTH / 8; i++)
                columns[i * 8 + lane / 4] = totals[i / 2][i % 2 * 2 + odd];
        });
    }
};
