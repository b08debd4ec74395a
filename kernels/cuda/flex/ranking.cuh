/* What the indexer's scoring (indexer.cu) hands to its choosing (choose.cu). */
#pragma once

#include "kernels/cuda/attention/layer.cuh"

/* A batch of rows, and their tokens' ranks: scores as integers, in the floats' order. */
struct Ranking {
    uint32_t *ranks;
    size_t row_tokens;
    int first_row;
    int chosen_count;
    int block_rows; /* for scoring */

    __device__ uint32_t *of(int row) const
    {
        return ranks + (row - first_row) * row_tokens;
    }

    __device__ void set(int row, int token, float score) const
    {
        const uint32_t bits = __float_as_uint(score);
        of(row)[token] = bits >> 31 ? ~bits : bits | 1U << 31;
    }
};

/* A row that is padding has no tokens. */
struct Row {
    int number;
    int length = 0;
    int end = number + 1; /* of its sequence's rows */
    const int *pages = nullptr;

    __device__ Row(const Batch &batch, int number) : number(number)
    {
        if (number >= batch.counts->rows)
            return;
        const Sequence &sequence = find_last(batch.sequences, batch.counts->sequences, &Sequence::first_row, number);
        length = batch.row_position[number] + 1;
        end = sequence.first_row + sequence.row_count;
        pages = batch.page_table + size_t(sequence.slot) * batch.limits.pages_per_slot;
    }

    __device__ int kv_index(int token) const
    {
        return pages[token / PAGE_TOKENS] * PAGE_TOKENS + token % PAGE_TOKENS;
    }
};

/* Writes the places in the KV pool of each row's best tokens. */
bool run_choose(const Context &context, const Ranking &ranking, int rows, const Batch &batch, int *out, Error *error);
