/* Sums and maxima over a block of PLAN_THREADS, such as the one that makes a plan. */
#pragma once

#include "kernels/cuda/instructions.cuh"

constexpr int PLAN_THREADS = 1024;

/* The sum of this lane's value and those before it. */
__device__ inline int warp_running_sum(int value)
{
    for (int distance = 1; distance < WARP; distance *= 2) {
        const int earlier = __shfl_up_sync(ALL_LANES, value, distance);
        value += int(threadIdx.x % WARP) >= distance ? earlier : 0;
    }
    return value;
}

/* Sums of one value from each of the block's threads, which all call `add` together, round after round. */
struct RunningSum {
    int total = 0;

    /* Returns the sum of the values before this one. */
    __device__ int add(int value)
    {
        __shared__ int warp_totals[PLAN_THREADS / WARP];
        const int lane = threadIdx.x % WARP, warp = threadIdx.x / WARP;
        const int through_lane = warp_running_sum(value);
        __syncthreads();
        if (lane == WARP - 1)
            warp_totals[warp] = through_lane;
        __syncthreads();
        const int before_warp = total + __reduce_add_sync(ALL_LANES, lane < warp ? warp_totals[lane] : 0);
        total += __reduce_add_sync(ALL_LANES, warp_totals[lane]);
        return before_warp + through_lane - value;
    }
};

template <typename Term>
__device__ int block_sum(int count, Term term)
{
    int own = 0;
    for (int i = threadIdx.x; i < count; i += PLAN_THREADS)
        own += term(i);
    RunningSum sum;
    sum.add(own);
    return sum.total;
}

template <typename Term>
__device__ int block_max(int count, Term term)
{
    __shared__ int warp_maxima[PLAN_THREADS / WARP];
    int own = 0;
    for (int i = threadIdx.x; i < count; i += PLAN_THREADS)
        own = max(own, term(i));
    warp_maxima[threadIdx.x / WARP] = __reduce_max_sync(ALL_LANES, own);
    __syncthreads();
    return __reduce_max_sync(ALL_LANES, warp_maxima[threadIdx.x % WARP]);
}
