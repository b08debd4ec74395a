/* What the prefill kernels share: which token and head each of a warp's rows is, and where its result goes. */
#pragma once

#include "kernels/cuda/attention/byte_format.cuh"
#include "kernels/cuda/attention/kernels.cuh"
#include "kernels/cuda/attention/rotation.cuh"
#include "kernels/cuda/attention/shared_tile.cuh"
#include "kernels/cuda/attention/softmax.cuh"

/* The paths of rows in trees of guesses (guess_path.h). */
struct Trees {
    const uint64_t *row_path;
    const int *row_position;
    int reach; /* how far before a sequence's first row a key may be hidden */

    explicit Trees(const LayerStep &step)
        : row_path(step.batch.row_path), row_position(step.batch.row_position), reach(row_path ? 64 : 0)
    {
    }

    /* Hides, in one half's row, the nodes that are not on its path. */
    template <int COUNT>
    __device__ void mask(float (&scores)[COUNT][4], int half, int row, int first_key) const
    {
        const uint64_t path = row_path[row];
        if (!path)
            return;
        const int first_node = row_position[row] + 1 - __popcll(path) - first_key - int(threadIdx.x % 4 * 2);
#pragma unroll
        for (int word = 0; word < COUNT / 4; word++) {
            const int shift = word * 32 - first_node;
            const uint32_t hidden = shift <= -32 || shift >= 64 ? 0 : shift < 0 ? ~path << -shift : ~path >> shift;
#pragma unroll
            for (int i = 0; i < 8; i++)
                if (hidden >> (i / 2 * 8 + i % 2) & 1)
                    scores[word * 4 + i / 2][half * 2 + i % 2] = -INFINITY;
        }
    }
};

/* The 8 rows of a half are consecutive tokens of one head. This is the same for every tile. */
struct WarpRows {
    unsigned first_row; /* of the tile's matrix */
    int first_token[2];
    int head[2];

    __device__ WarpRows(const Plan &plan, int warp) : first_row(warp * WARP_ROWS)
    {
#pragma unroll
        for (int half = 0; half < 2; half++) {
            head[half] = (first_row + half * 8) / plan.tile_tokens;
            first_token[half] = (first_row + half * 8) % plan.tile_tokens;
        }
    }

    __device__ int own_token(int half) const
    {
        return first_token[half] + threadIdx.x % WARP / 4;
    }

    /* Hides the keys from `first_key` on that this lane's rows do not attend to. */
    template <int COUNT>
    __device__ void mask(float (&scores)[COUNT][4], const Tile &tile, const Trees &trees, int first_key) const
    {
        auto visible = [&](int half) {
            return min(tile.first_position + own_token(half) + 1, tile.end_key) - first_key;
        };
        mask_scores(scores, {visible(0), visible(1)});
#pragma unroll
        for (int half = 0; half < 2 && trees.row_path; half++)
            trees.mask(scores, half, tile.first_row + min(own_token(half), tile.rows - 1), first_key);
    }

    /* Norms and rotates the warp's own rows in place, and leaves them as Operands. */
    template <typename T, typename Stored, int ROWS, int WIDTH>
    __device__ void rotate(const Layer<T, Stored> &layer, const Tile &tile, SharedTile<ROWS, WIDTH> &queries) const
    {
        constexpr int LANES = HEAD_LANES<WIDTH>, AT_ONCE = WARP / LANES, PASSES = WARP_ROWS / AT_ONCE;
        const unsigned own_row = threadIdx.x % WARP / LANES, piece = threadIdx.x % LANES;
        AngleShare<WIDTH> angles[PASSES];
#pragma unroll
        for (int pass = 0; pass < PASSES; pass++) {
            const int token = first_token[pass * AT_ONCE / 8] + pass * AT_ONCE % 8 + own_row;
            angles[pass].load(layer.angles(tile.first_row + min(token, tile.rows - 1)));
        }
        HeadShare<T, WIDTH> weight = {};
        if (layer.query_norm)
            weight.load(layer.query_norm);
#pragma unroll
        for (int pass = 0; pass < PASSES; pass++) {
            const unsigned row = first_row + pass * AT_ONCE + own_row;
            uint4 &low = queries.piece(row, piece), &high = queries.piece(row, piece + LANES);
            const auto head = HeadShare<Operand<Stored>, WIDTH>::rounded(
                HeadShare<T, WIDTH>{low, high}.rotated(angles[pass], layer.query_norm, weight, layer.norm_epsilon));
            low = head.low;
            high = head.high;
        }
    }

    /* The warp's own rows of `staging` are overwritten, so that memory gets whole lines. */
    template <typename T, typename Stored, int ROWS, int WIDTH, typename Fence>
    __device__ void store(const Layer<T, Stored> &layer, const Plan &plan, const Tile &tile,
                          const Fragments<WIDTH> &totals, const Softmax &softmax, SharedTile<ROWS, WIDTH> &staging,
                          Fence after_staging) const
    {
        if (tile.first_part != NO_PARTS)
            return store_parts<WIDTH>(plan, tile, totals, softmax);

        constexpr int PIECES = WIDTH / 8;
        const unsigned lane = threadIdx.x % WARP;
#pragma unroll
        for (int half = 0; half < 2; half++) {
            const float inverse = __fdividef(1, softmax.sum(half));
#pragma unroll
            for (int piece = 0; piece < PIECES; piece++)
                reinterpret_cast<uint32_t *>(&staging.piece(first_row + half * 8 + lane / 4, piece))[lane % 4] =
                    pack_pair<T>(totals[piece][half * 2] * inverse, totals[piece][half * 2 + 1] * inverse);
        }
        after_staging();
        __syncwarp();

        const int row_pieces = layer.query_heads * PIECES, rows = tile.rows;
#pragma unroll
        for (int half = 0; half < 2; half++) {
            constexpr int AT_ONCE = WARP / PIECES;
            const int token = first_token[half] + lane / PIECES;
            T *row = layer.output(tile.first_row + token, tile.first_head + head[half]);
            uint4 *to = reinterpret_cast<uint4 *>(row) + lane % PIECES;
            uint4 pieces[8 / AT_ONCE];
#pragma unroll
            for (int i = 0; i < 8; i += AT_ONCE)
                pieces[i / AT_ONCE] = staging.piece(first_row + half * 8 + i + lane / PIECES, lane % PIECES);
#pragma unroll
            for (int i = 0; i < 8; i += AT_ONCE)
                if (token + i < rows)
                    to[i * row_pieces] = pieces[i / AT_ONCE];
        }
    }

  private:
    template <int WIDTH>
    __device__ void store_parts(const Plan &plan, const Tile &tile, const Fragments<WIDTH> &totals,
                                const Softmax &softmax) const
    {
#pragma unroll
        for (int half = 0; half < 2; half++) {
            const float sum = softmax.sum(half), inverse = __fdividef(1, sum);
            if (own_token(half) >= tile.rows)
                continue;
            const size_t part = tile.first_part + (own_token(half) * plan.query_heads + head[half]) * tile.splits;
            float2 *columns = reinterpret_cast<float2 *>(plan.part_columns + part * WIDTH) + threadIdx.x % 4;
#pragma unroll
            for (int i = 0; i < WIDTH / 8; i++)
                columns[i * 4] = {totals[i][half * 2] * inverse, totals[i][half * 2 + 1] * inverse};
            if (threadIdx.x % 4 == 0)
                plan.part_log_sums[part] = softmax.max[half] + __log2f(sum);
        }
    }
};
