/* An AttentionOp as its kernels see it: typed pointers, and where each head and page lies. */
#pragma once

#include "kernels/cuda/attention/attention.cuh"
#include "kernels/cuda/instructions.cuh"

constexpr int PAGE_TOKENS = CUDA_PAGE_TOKENS;

/* The kinds of sequence that a kernel deals with. Their rows are consecutive. */
struct Selection {
    bool has_short;
    bool has_long;

    bool any() const
    {
        return has_short || has_long;
    }

    __device__ int first_row(const BatchCounts &counts) const
    {
        return has_short ? 0 : counts.short_sequences;
    }

    __device__ int end_row(const BatchCounts &counts) const
    {
        return has_long ? counts.rows : counts.short_sequences;
    }

    __device__ bool holds_row(const BatchCounts &counts, int row) const
    {
        return row >= first_row(counts) && row < end_row(counts);
    }
};

template <typename T, typename Stored = T>
struct Layer {
    T *qkv;
    const T *query_norm;
    const T *key_norm;
    const float *rope_angles;
    Stored *kv;
    T *out;
    int query_heads;
    int kv_heads;
    int width;
    float norm_epsilon;
    float scale; /* for powers of 2, not of e */

    explicit Layer(const AttentionOp &op)
        : qkv(data_of<T>(op.qkv)), query_norm(data_of<T>(op.query_norm)), key_norm(data_of<T>(op.key_norm)),
          rope_angles(data_of<float>(op.rope_angles)), kv(data_of<Stored>(op.kv)), out(data_of<T>(op.out)),
          query_heads(op.spec.query_heads), kv_heads(op.spec.kv_heads), width(op.spec.head_width),
          norm_epsilon(op.norm_epsilon), scale(op.spec.scale * float(M_LOG2E))
    {
    }

    /* A row's heads are numbered through its queries, then its keys, then its values. */
    __host__ __device__ int all_heads() const
    {
        return query_heads + 2 * kv_heads;
    }

    __device__ T *input(int row, int head) const
    {
        return qkv + (size_t(row) * all_heads() + head) * width;
    }

    __device__ T *output(int row, int head) const
    {
        return out + (size_t(row) * query_heads + head) * width;
    }

    __device__ const float *angles(int row) const
    {
        return rope_angles + size_t(row) * width;
    }

    /* A page's planes are numbered through its keys, then its values. Each is [PAGE_TOKENS][width]. */
    __device__ size_t first_pool_row(int page, int plane) const
    {
        return (size_t(page) * 2 * kv_heads + plane) * PAGE_TOKENS;
    }

    __device__ Stored *cached(int page, int plane, int token = 0) const
    {
        return kv + (first_pool_row(page, plane) + token) * width;
    }

    __device__ Stored *cached_at(unsigned kv_index, int plane) const
    {
        return cached(kv_index / PAGE_TOKENS, plane, kv_index % PAGE_TOKENS);
    }
};

/* How many of the rows that Layer::first_pool_row counts make one for the copy engine, which needs TILE_ROW_BYTES. */
constexpr int joined_pool_rows(size_t head_bytes)
{
    return head_bytes < TILE_ROW_BYTES ? 2 : 1;
}

/* Describes the KV pool to the copy engine, to which two bytes of an 8-bit pool are one value. */
inline bool describe_pool(CUtensorMap *map, const AttentionOp &op, int tile_tokens, Error *error)
{
    const size_t head_bytes = op.spec.head_width * dtype_bytes(op.spec.kv_dtype);
    const int joined = joined_pool_rows(head_bytes);
    return describe_tiles(map, op.kv->data, uint64_t(op.kv->rows) * (op.kv->columns / op.spec.head_width) / joined,
                          head_bytes * joined / sizeof(uint16_t), tile_tokens / joined, error);
}

/* Calls `body` with a value of the model's type, and its head width as a constant. The fast kernels must support it. */
template <typename Body>
bool with_head_type(const AttentionOp &op, Body body)
{
    return with_narrow_type(op.out->dtype, [&](auto zero) {
        return op.spec.head_width == 64 ? body(zero, std::integral_constant<int, 64>())
                                        : body(zero, std::integral_constant<int, 128>());
    });
}

/* The shuffle tells the compiler that this is the same across the warp, so what follows from it stays in uniform
 * registers. */
__device__ inline int uniform_warp()
{
    return __shfl_sync(ALL_LANES, threadIdx.x / WARP, 0);
}

/* The last of `count` ascending items whose key is at most `wanted`. The first one's is. */
template <typename Item>
__device__ inline const Item &find_last(const Item *items, int count, int Item::*key, int wanted)
{
    while (count > 1) {
        int half = count / 2;
        if (items[half].*key <= wanted)
            items += half;
        count -= half;
    }
    return *items;
}
