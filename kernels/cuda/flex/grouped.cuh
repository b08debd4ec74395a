/* The kernels of grouped-query attention under any Sight, and what they share. */
#pragma once

#include "kernels/cuda/attention/sight.cuh"
#include "kernels/cuda/flex/products.cuh"

/* Norms and rotates queries in place, and stores keys and values. Values past the end of a long sequence become zeros,
 * so that whole pages can be multiplied. */
bool run_flex_rotate(const Context &context, const AttentionOp &op, const Launch &step, Error *error);

/* For the long sequences. */
bool flex_prefill_serves(const Context &context, const AttentionSpec &spec);
bool run_flex_prefill(const Context &context, const AttentionOp &op, const Launch &step, Error *error);

/* Up to QUERIES of one sequence's queries that share KV head blockIdx.y, row by row. */
template <int QUERIES>
struct QueryTile {
    Sequence sequence;
    int group;
    int first_query;
    int query_count; /* not positive where the block has no work */

    /* How many blocks a step needs along x. */
    static unsigned count(const Context &context, const AttentionSpec &spec, int rows)
    {
        return unsigned(int64_t(rows) * (spec.query_heads / spec.kv_heads) / QUERIES + MIN(rows, context.limits.slots));
    }

    /* Later tiles see more keys, so they go first. */
    __device__ static QueryTile find(const Batch &batch, Selection selection, int group)
    {
        /* Numbers that leave room for all of a sequence's tiles before the next one's, with no sum over sequences. */
        auto first_tile_of = [&](int sequence) {
            return int(int64_t(batch.sequences[sequence].first_row) * group / QUERIES) + sequence;
        };
        const int number = gridDim.x - 1 - blockIdx.x;
        int low = 0, high = batch.counts->sequences - 1;
        if (high < 0)
            return {};
        while (low < high) {
            const int middle = (low + high + 1) / 2;
            if (first_tile_of(middle) <= number)
                low = middle;
            else
                high = middle - 1;
        }
        const Sequence sequence = batch.sequences[low];
        const int first_query = (number - first_tile_of(low)) * QUERIES;
        const bool is_selected = selection.holds_row(*batch.counts, sequence.first_row);
        return {sequence, group, first_query, is_selected ? min(sequence.row_count * group - first_query, QUERIES) : 0};
    }

    /* Queries past the end repeat the last. */
    __device__ int row(int query) const
    {
        return sequence.first_row + (first_query + min(query, query_count - 1)) / group;
    }

    __device__ int head(int query) const
    {
        return blockIdx.y * group + (first_query + min(query, query_count - 1)) % group;
    }
};

/* Scales the scores and caps them. */
template <int COUNT>
__device__ inline void cap_scores(float (&scores)[COUNT][4], float scale, float cap)
{
    const float factor = __fdividef(2 * float(M_LOG2E) * scale, cap);
#pragma unroll
    for (int i = 0; i < COUNT * 4; i++) {
        float &score = scores[i / 4][i % 4];
        score = cap - __fdividef(2 * cap, power_of_2(score * factor) + 1); /* cap * tanh(score * scale / cap) */
    }
}
