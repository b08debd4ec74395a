/* Joins the results of one head over separate runs of keys, four columns to a thread. */
#pragma once

#include "kernels/cuda/attention/plan.cuh"
#include "kernels/cuda/attention/softmax.cuh"

struct Blend {
    float4 totals = {};
    float max = -INFINITY;
    float sum = 0;

    /* Weights that are 2^(score - other_max) add up to `other_sum`. The first run that is added must not be empty. */
    __device__ void add(float4 other, float other_max, float other_sum = 1)
    {
        const float new_max = fmaxf(max, other_max);
        const float ours = power_of_2(max - new_max), theirs = power_of_2(other_max - new_max);
        totals = {totals.x * ours + other.x * theirs, totals.y * ours + other.y * theirs,
                  totals.z * ours + other.z * theirs, totals.w * ours + other.w * theirs};
        sum = sum * ours + other_sum * theirs;
        max = new_max;
    }

    template <int WIDTH, int AT_ONCE = 4, typename AnyPlan>
    __device__ void add_parts(const AnyPlan &plan, int first_part, int count, int column)
    {
#pragma unroll 1
        for (int first = 0; first < count; first += AT_ONCE) {
            float4 columns[AT_ONCE];
            float log_sums[AT_ONCE];
#pragma unroll
            for (int i = 0; i < AT_ONCE; i++) {
                const size_t part = first_part + first + i;
                const bool exists = first + i < count;
                columns[i] = exists ? *reinterpret_cast<float4 *>(plan.part_columns + part * WIDTH + column) : float4{};
                log_sums[i] = exists ? plan.part_log_sums[part] : -INFINITY;
            }
#pragma unroll
            for (int i = 0; i < AT_ONCE; i++)
                add(columns[i], log_sums[i]);
        }
    }

    __device__ Vector<float, 4> result() const
    {
        const float inverse = __fdividef(1, sum);
        return {totals.x * inverse, totals.y * inverse, totals.z * inverse, totals.w * inverse};
    }

    __device__ float log_sum() const
    {
        return max + __log2f(sum);
    }
};
