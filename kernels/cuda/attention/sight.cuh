/* Which keys each row of an attention op sees, and how it scores them. The reference and flex kernels take every
 * variant from here. Scores are for powers of 2. */
#pragma once

#include <cfloat>

#include "kernels/cuda/attention/layer.cuh"

static_assert(PAGE_TOKENS == MASK_WORD_TOKENS, "A page has one word of a block mask.");

/* Keys are numbered by position or, where they were chosen, by their place in that list. */
struct RowSight {
    int first_key;
    int last_key;
    const uint64_t *words;
    const int *pages;
    const int *chosen;

    /* A bit for each of the PAGE_TOKENS keys from number `page` * PAGE_TOKENS on. */
    __device__ uint64_t seen(int page) const
    {
        const int first = max(first_key - page * PAGE_TOKENS, 0);
        const int last = min(last_key - page * PAGE_TOKENS, PAGE_TOKENS - 1);
        if (first > last)
            return 0;
        const uint64_t range = (UINT64_MAX << first) & (UINT64_MAX >> (PAGE_TOKENS - 1 - last));
        return words ? range & words[page] : range;
    }

    __device__ bool sees(int key) const
    {
        return seen(key / PAGE_TOKENS) >> key % PAGE_TOKENS & 1;
    }

    __device__ int kv_index(int key) const
    {
        return chosen ? chosen[key] : pages[key / PAGE_TOKENS] * PAGE_TOKENS + key % PAGE_TOKENS;
    }
};

struct Sight {
    const uint64_t *block_mask;
    size_t mask_words;
    int window_tokens;
    bool has_window_pages;
    bool looks_ahead;
    float soft_cap;
    const float *sinks = nullptr;
    const int *chosen = nullptr;
    int chosen_count = 0;
    const float *kv_scales = nullptr;

    explicit Sight(const AttentionOp &op) : Sight(op.spec, op.block_mask)
    {
        sinks = data_of<float>(op.sinks);
        kv_scales = data_of<float>(op.kv_scales);
    }

    explicit Sight(const LatentAttentionOp &op) : Sight(op.spec, op.block_mask)
    {
        chosen = data_of<int>(op.chosen_tokens);
        chosen_count = op.chosen_tokens ? op.chosen_tokens->columns : 0;
        kv_scales = data_of<float>(op.kv_scales);
    }

    __device__ RowSight of(const Batch &batch, const Sequence &sequence, int row) const
    {
        const int position = batch.row_position[row];
        const size_t table_row = sequence.slot + (has_window_pages ? batch.limits.slots : 0);
        const int last_key = looks_ahead ? sequence.kv_length - 1 : position;
        return {window_tokens ? max(position + 1 - window_tokens, 0) : 0,
                chosen ? min(last_key, chosen_count - 1) : last_key,
                block_mask ? block_mask + row * mask_words : nullptr,
                batch.page_table + table_row * batch.limits.pages_per_slot,
                chosen ? chosen + size_t(row) * chosen_count : nullptr};
    }

    __device__ RowSight of(const Batch &batch, int row) const
    {
        return of(batch, find_last(batch.sequences, batch.counts->sequences, &Sequence::first_row, row), row);
    }

    __device__ float kv_scale(KvScale which) const
    {
        return kv_scales ? kv_scales[which] : 1;
    }

    __device__ float capped(float score) const
    {
        return soft_cap > 0 ? soft_cap * tanhf(score / soft_cap) : score;
    }

    /* The largest score before any key. It is finite, so that keys that are all hidden change nothing. */
    __device__ float first_max(int head) const
    {
        return sinks ? sinks[head] * float(M_LOG2E) : -FLT_MAX;
    }

  private:
    Sight(const AttentionSpec &spec, const Tensor *mask)
        : block_mask(data_of<uint64_t>(mask)), mask_words(mask ? tensor_row_bytes(mask) / sizeof(uint64_t) : 0),
          window_tokens(spec.window_tokens), has_window_pages(spec.has_window_pages),
          looks_ahead(mask_looks_ahead(spec.mask)), soft_cap(spec.soft_cap * float(M_LOG2E))
    {
    }
};
