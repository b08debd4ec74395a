/* A LatentAttentionOp as its kernels see it. */
#pragma once

#include "kernels/cuda/attention/layer.cuh"

template <typename T, typename Stored = T>
struct LatentLayer {
    T *queries;
    const T *latents; /* the first row's */
    const T *norm;
    const T *expansion;
    const float *rope_angles;
    Stored *kv;
    T *out;
    int queries_stride;
    int latents_stride;
    int heads;
    int rotated_width;
    LatentSpec widths;
    float norm_epsilon;
    float scale; /* for powers of 2, not of e */

    explicit LatentLayer(const LatentAttentionOp &op)
        : queries(data_of<T>(op.queries)),
          latents(data_of<T>(op.latents) + op.latents->columns - latent_entry_width(&op.spec)),
          norm(data_of<T>(op.latent_norm)), expansion(data_of<T>(op.expansion)),
          rope_angles(data_of<float>(op.rope_angles)), kv(data_of<Stored>(op.kv)), out(data_of<T>(op.out)),
          queries_stride(op.queries->columns), latents_stride(op.latents->columns), heads(op.spec.query_heads),
          rotated_width(op.spec.head_width), widths(op.spec.latent), norm_epsilon(op.norm_epsilon),
          scale(op.spec.scale * float(M_LOG2E))
    {
    }

    __device__ T *query(int row, int head) const
    {
        return queries + size_t(row) * queries_stride + head * (widths.key_width + rotated_width);
    }

    __device__ T *output(int row, int head) const
    {
        return out + (size_t(row) * heads + head) * widths.value_width;
    }

    __device__ Stored *entry(size_t kv_index) const
    {
        return kv + kv_index * (widths.width + rotated_width);
    }

    __device__ const T *key_weights(int head, int number) const
    {
        return expansion + (size_t(head) * (widths.key_width + widths.value_width) + number) * widths.width;
    }

    __device__ const T *value_weights(int head, int number) const
    {
        return key_weights(head, widths.key_width + number);
    }

    /* PAIRS pairs of the rotated columns, which begin at `columns`, from number `first` on. */
    template <int PAIRS = 1>
    __device__ Vector<float, 2 * PAIRS> rotated(const T *columns, int row, int first) const
    {
        const float *angles = rope_angles + size_t(row) * rotated_width + first;
        const auto cosines = load_floats<PAIRS>(angles), sines = load_floats<PAIRS>(angles + rotated_width / 2);
        auto values = load_floats<2 * PAIRS>(columns + 2 * first);
#pragma unroll
        for (int i = 0; i < PAIRS; i++) {
            const float x = values.at[2 * i], y = values.at[2 * i + 1];
            values.at[2 * i] = __fmaf_rn(x, cosines.at[i], -y * sines.at[i]);
            values.at[2 * i + 1] = __fmaf_rn(y, cosines.at[i], x * sines.at[i]);
        }
        return values;
    }

    /* One warp norms a row's latent, rotates its key, and caches both. Only an 8-bit pool has a scale. */
    __device__ void store_entry(int row, int kv_index, float kv_scale = 1) const
    {
        constexpr int PIECE = 8;
        const int lane = threadIdx.x % WARP;
        const T *from = latents + size_t(row) * latents_stride;
        Stored *to = entry(kv_index);
        auto store = [&](int column, auto values) {
            if constexpr (sizeof(Stored) == 1)
                for (float &value : values.at)
                    value /= kv_scale;
            store_floats(to + column, values);
        };
        float squares = 0;
        for (int column = lane * PIECE; column < widths.width; column += WARP * PIECE)
            for (float value : load_floats<PIECE>(from + column).at)
                squares = __fmaf_rn(value, value, squares);
        for (int pair = lane; pair < rotated_width / 2; pair += WARP)
            store(widths.width + 2 * pair, rotated(from + widths.width, row, pair));

        const float inverse_rms = rsqrtf(warp_sum(squares) / widths.width + norm_epsilon);
        for (int column = lane * PIECE; column < widths.width; column += WARP * PIECE) {
            auto values = load_floats<PIECE>(from + column);
            const auto weights = load_floats<PIECE>(norm + column);
            for (int i = 0; i < PIECE; i++)
                values.at[i] *= inverse_rms * weights.at[i];
            store(column, values);
        }
    }
};
