/* What a thread of wide.cu does with its finished sums. They lie as wgmma.cuh says: it has two rows, 8 apart, and
 * shares each with three more lanes. */
#pragma once

#include "kernels/cuda/linear/product.cuh"
#include "kernels/cuda/quantized/narrowing.cuh"

template <typename T, int TILE_ROWS>
struct WideEpilogue {
    static constexpr int HALF_SUMS = TILE_ROWS / 4; /* in each half of the tile */

    const Product &p;
    float (&sums)[2 * HALF_SUMS];
    int row; /* the first of the two */
    int tile;

    template <bool MAY_NARROW>
    __device__ void finish() const
    {
        if (p.bias && blockIdx.y == 0)
            add_bias();
        if (p.epilogue == LINEAR_SWIGLU) {
#pragma unroll
            for (int i = 0; i < HALF_SUMS; i++)
                sums[i] = swiglu(sums[i], sums[HALF_SUMS + i]);
            if constexpr (MAY_NARROW && TILE_ROWS / 2 == SPAN_COLUMNS)
                if (p.out_scales)
                    return store_span();
            store_activations<HALF_SUMS>(tile * TILE_ROWS / 2, p.outputs / 2);
        } else if (p.best) {
            offer_rows();
        } else if (p.stores_f32) {
            store_f32();
        } else {
            store_activations<2 * HALF_SUMS>(tile * TILE_ROWS, p.outputs);
        }
    }

  private:
    static __device__ int column_of(int sum)
    {
        return sum / 4 * 8 + threadIdx.x % 4 * 2 + sum % 2;
    }

    /* The number of sum `i` among those of one of the two rows. */
    static constexpr __device__ int in_row(int lower, int i)
    {
        return i / 2 * 4 + 2 * lower + i % 2;
    }

    __device__ void add_bias() const
    {
#pragma unroll
        for (int i = 0; i < 2 * HALF_SUMS; i++) {
            const int column = half_start<TILE_ROWS>(p, tile, i / HALF_SUMS) + column_of(i % HALF_SUMS);
            sums[i] += float(static_cast<const T *>(p.bias)[min(column, p.outputs - 1)]);
        }
    }

    template <int COUNT>
    __device__ void store_activations(int first_column, int columns) const
    {
#pragma unroll
        for (int group = 0; group < COUNT / 8; group++) {
            const int lower = group % 2, first = in_row(lower, group / 2 * 8);
            uint32_t pairs[4];
#pragma unroll
            for (int i = 0; i < 4; i++)
                pairs[i] = pack_pair<T>(sums[first + 4 * i], sums[first + 4 * i + 1]);
            trade_in_fours(pairs);
            const int column = first_column + group / 2 * 32 + threadIdx.x % 4 * 8;
            T *out = static_cast<T *>(p.out) + size_t(row + 8 * lower) * columns + column;
            if (row + 8 * lower < p.rows && column < columns)
                *reinterpret_cast<uint4 *>(out) = {pairs[0], pairs[1], pairs[2], pairs[3]};
        }
    }

    /* Rows past the last get scales too, since the next product copies whole runs of them. */
    __device__ void store_span() const
    {
        constexpr uint32_t LOW_HALVES = 0x5410, HIGH_HALVES = 0x7632;
#pragma unroll
        for (int lower = 0; lower < 2; lower++) {
            float largest = 0;
#pragma unroll
            for (int i = 0; i < HALF_SUMS / 2; i++)
                largest = fmaxf(largest, fabsf(sums[in_row(lower, i)]));
            const float scale = narrowing_scale(warp_max<4>(largest)), inverse = __fdividef(1, scale);
            const int own_row = row + 8 * lower;
            if (threadIdx.x % 4 == 0)
                p.out_scales[tile * span_scales_stride(p.rows) + own_row] = scale;
            auto *out = static_cast<uint8_t *>(p.out) + size_t(own_row) * (p.outputs / 2) + tile * SPAN_COLUMNS;
#pragma unroll
            for (int group = 0; group < SPAN_COLUMNS / 64; group++) {
                uint32_t words[4];
#pragma unroll
                for (int i = 0; i < 4; i++) {
                    const float *own = &sums[in_row(lower, group * 16 + i * 4)];
                    words[i] = narrow_pair(own[0], own[1], inverse) | uint32_t(narrow_pair(own[4], own[5], inverse))
                                                                          << 16;
                }
                trade_in_fours(words);
                if (own_row < p.rows)
                    reinterpret_cast<uint4 *>(out)[group * 4 + threadIdx.x % 4] = {
                        __byte_perm(words[0], words[1], LOW_HALVES), __byte_perm(words[2], words[3], LOW_HALVES),
                        __byte_perm(words[0], words[1], HIGH_HALVES), __byte_perm(words[2], words[3], HIGH_HALVES)};
            }
        }
    }

    __device__ void store_f32() const
    {
#pragma unroll
        for (int i = 0; i < 2 * HALF_SUMS; i += 2) {
            const int own_row = row + i / 2 % 2 * 8, column = tile * TILE_ROWS + column_of(i);
            if (own_row >= p.rows || column >= p.outputs)
                continue;
            auto *out = reinterpret_cast<float2 *>(static_cast<float *>(p.out) + size_t(own_row) * p.outputs + column);
            /* Even without a split, an atomic saves the wait for the old value. */
            if (p.epilogue == LINEAR_RESIDUAL)
                add_in_place(out, sums[i], sums[i + 1]);
            else
                *out = {sums[i], sums[i + 1]};
        }
    }

    __device__ void offer_rows() const
    {
        const int first = tile * TILE_ROWS + column_of(0);
#pragma unroll
        for (int lower = 0; lower < 2; lower++) {
            float highest = -INFINITY;
            int best = 0;
#pragma unroll
            for (int i = 0; i < HALF_SUMS; i++) {
                const int offset = i / 2 * 8 + i % 2;
                if (offset < p.ranked_outputs - first && sums[in_row(lower, i)] > highest) {
                    highest = sums[in_row(lower, i)];
                    best = offset;
                }
            }
            const int own_row = row + 8 * lower;
            offer_best<4>(p, own_row, own_row < p.rows ? rank_logit(highest, first + best) : 0);
        }
    }
};
