/* The softmax that is kept up as keys go by, over tensor-core accumulators.
 *
 * mma.sync and wgmma lay those out alike. A warp has 16 rows, in fragments of 8 columns. In each fragment, lane l has
 * columns l % 4 * 2 and the next: elements 0 and 1 of row l / 4 (the first half), 2 and 3 of row l / 4 + 8. */
#pragma once

#include "kernels/cuda/instructions.cuh"

constexpr int WARP_ROWS = 16;

template <int COLUMNS>
using Fragments = float[COLUMNS / 8][4];

__device__ inline float power_of_2(float exponent)
{
    float power;
    asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(power) : "f"(exponent));
    return power;
}

/* Hides, in each half's row, the keys from number `visible[half]` on. */
template <int COUNT>
__device__ inline void mask_scores(float (&scores)[COUNT][4], const int (&visible)[2])
{
#pragma unroll
    for (int half = 0; half < 2; half++) {
        const int own_visible = visible[half] - int(threadIdx.x % 4 * 2);
#pragma unroll
        for (int i = 0; i < COUNT * 2; i++)
            if (i / 2 * 8 + i % 2 >= own_visible)
                scores[i / 2][half * 2 + i % 2] = -INFINITY;
    }
}

/* The first scores that a row gets must not all be hidden. */
struct Softmax {
    float max[2] = {-INFINITY, -INFINITY};
    float lane_sum[2] = {};
    float correction[2];

    /* Turns scores into weights. The roundings are spelled out, so that every inlined copy gives the same bits.
     * `max` may lag by up to SLACK, which makes most corrections exactly 1. */
    template <int SLACK = 0, int COUNT>
    __device__ void weigh(float (&scores)[COUNT][4], float scale)
    {
#pragma unroll
        for (int half = 0; half < 2; half++) {
            float maxima[2] = {scores[0][half * 2], scores[0][half * 2 + 1]};
#pragma unroll
            for (int i = 2; i < COUNT * 2; i++)
                maxima[i % 2] = fmaxf(maxima[i % 2], scores[i / 2][half * 2 + i % 2]);
            const float latest = __fmul_rn(warp_max<4>(fmaxf(maxima[0], maxima[1])), scale);
            const float new_max = SLACK > 0 && latest <= max[half] + SLACK ? max[half] : fmaxf(max[half], latest);
            correction[half] = power_of_2(__fsub_rn(max[half], new_max));
            max[half] = new_max;
        }
#pragma unroll
        for (int half = 0; half < 2; half++) {
            float sum = __fmul_rn(lane_sum[half], correction[half]);
#pragma unroll
            for (int i = 0; i < COUNT * 2; i++) {
                float &score = scores[i / 2][half * 2 + i % 2];
                score = power_of_2(__fmaf_rn(score, scale, -max[half]));
                sum = __fadd_rn(sum, score);
            }
            lane_sum[half] = sum;
        }
    }

    /* Brings totals of earlier weights to the scale of the latest ones. */
    template <int COUNT>
    __device__ void correct(float (&totals)[COUNT][4]) const
    {
#pragma unroll
        for (int i = 0; i < COUNT; i++)
#pragma unroll
            for (int element = 0; element < 4; element++)
                totals[i][element] = __fmul_rn(totals[i][element], correction[element / 2]);
    }

    __device__ float sum(int half) const
    {
        return warp_sum<4>(lane_sum[half]);
    }
};

/* Weights as the left operand of a product with values, 16 keys at a time. */
template <typename T, int COUNT>
__device__ inline void pack_weights(uint32_t (&packed)[COUNT / 2][4], const float (&weights)[COUNT][4])
{
#pragma unroll
    for (int i = 0; i < COUNT; i++) {
        packed[i / 2][i % 2 * 2] = pack_pair<T>(weights[i][0], weights[i][1]);
        packed[i / 2][i % 2 * 2 + 1] = pack_pair<T>(weights[i][2], weights[i][3]);
    }
}
