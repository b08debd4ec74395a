/* The order of the columns that the absorbed kernels hand each other. Of every 32 columns, a lane of a tensor-core
 * operand or accumulator holds four pairs: an octet. They are stored together, so both sides move 16 bytes at once. */
#pragma once

#include "kernels/cuda/attention/softmax.cuh"

constexpr int OCTET_GROUP = 32;
/* Decode keeps so many columns of a query in registers. The rest go to shared memory, and are stored in plain order. */
constexpr int OCTET_QUERY_WIDTH = 384;

/* Where this lane's octet of a group begins. */
__device__ inline int octet_offset(int group)
{
    return group * OCTET_GROUP + threadIdx.x % 4 * 8;
}

/* The column whose value is stored at `offset`. */
__device__ inline int octet_column(int offset)
{
    return offset / OCTET_GROUP * OCTET_GROUP + offset % 8 / 2 * 8 + offset % OCTET_GROUP / 8 * 2 + offset % 2;
}

/* In f32 an octet is two accesses. Where the four values from `offset` on lie, so that each access fills whole sectors.
 */
__device__ inline int wide_offset(int offset)
{
    return offset / OCTET_GROUP * OCTET_GROUP + offset % 8 * 4 + offset % OCTET_GROUP / 8 * 4;
}

/* Stores this lane's share of one half of the accumulators. */
template <typename Out, int COUNT>
__device__ inline void store_octets(Out *row, const float (&fragments)[COUNT][4], int half, float scale = 1)
{
#pragma unroll
    for (int group = 0; group < COUNT / 4; group++) {
        Vector<float, 8> octet;
#pragma unroll
        for (int i = 0; i < 8; i++)
            octet.at[i] = fragments[group * 4 + i / 2][half * 2 + i % 2] * scale;
        if constexpr (sizeof(Out) == sizeof(float)) {
            float4 *to = reinterpret_cast<float4 *>(row + group * OCTET_GROUP + wide_offset(octet_offset(0)));
            to[0] = {octet.at[0], octet.at[1], octet.at[2], octet.at[3]};
            to[wide_offset(4) / 4] = {octet.at[4], octet.at[5], octet.at[6], octet.at[7]};
        } else {
            store_floats(row + octet_offset(group), octet);
        }
    }
}

/* The same for 16-bit values, as octets or in plain order. The whole warp must call it. */
template <typename T, int COUNT>
__device__ inline void store_narrow(T *row, const float (&fragments)[COUNT][4], int half, bool is_plain, bool is_wanted)
{
#pragma unroll
    for (int group = 0; group < COUNT / 4; group++) {
        uint32_t pairs[4];
#pragma unroll
        for (int i = 0; i < 4; i++)
            pairs[i] = pack_pair<T>(fragments[group * 4 + i][half * 2], fragments[group * 4 + i][half * 2 + 1]);
        if (is_plain)
            trade_in_fours(pairs);
        if (is_wanted)
            __stwb(reinterpret_cast<uint4 *>(row + octet_offset(group)), {pairs[0], pairs[1], pairs[2], pairs[3]});
    }
}

/* Loads one half of a left operand, 16 columns to a step. */
template <typename T, int STEPS>
__device__ inline void load_octets(uint32_t (&operand)[STEPS][4], int half, const T *row)
{
#pragma unroll
    for (int group = 0; group < STEPS / 2; group++) {
        const uint4 octet = __ldcg(reinterpret_cast<const uint4 *>(row + octet_offset(group)));
        operand[2 * group][half] = octet.x;
        operand[2 * group][half + 2] = octet.y;
        operand[2 * group + 1][half] = octet.z;
        operand[2 * group + 1][half + 2] = octet.w;
    }
}

/* Mends an operand that load_octets took from rows in plain order. */
template <int STEPS>
__device__ inline void sort_octets(uint32_t (&operand)[STEPS][4])
{
#pragma unroll
    for (int i = 0; i < STEPS; i++) {
        const int step = i / 2 * 2, half = i % 2;
        uint32_t words[] = {operand[step][half], operand[step][half + 2], operand[step + 1][half],
                            operand[step + 1][half + 2]};
        trade_in_fours(words);
#pragma unroll
        for (int j = 0; j < 4; j++)
            operand[step + j / 2][half + j % 2 * 2] = words[j];
    }
}

/* The row of its warp's 16 that this lane holds in a half. */
__device__ inline int lane_row(int half)
{
    return half * 8 + threadIdx.x % WARP / 4;
}
