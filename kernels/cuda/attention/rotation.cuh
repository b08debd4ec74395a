/* The norm and rotation of a head, shared between WIDTH / 16 neighbouring lanes. Each lane holds one 16-byte piece of
 * the head's first half and the piece of the second half that it is rotated with. */
#pragma once

#include "kernels/cuda/instructions.cuh"

constexpr int PIECE_VALUES = 8;

template <int WIDTH>
constexpr int HEAD_LANES = WIDTH / (2 * PIECE_VALUES);

template <int WIDTH>
struct AngleShare {
    Vector<float, PIECE_VALUES> cosines, sines;

    __device__ void load(const float *angles)
    {
        const float *own = angles + threadIdx.x % HEAD_LANES<WIDTH> * PIECE_VALUES;
        cosines = load_floats<PIECE_VALUES>(own);
        sines = load_floats<PIECE_VALUES>(own + WIDTH / 2);
    }
};

struct FloatShare {
    Vector<float, PIECE_VALUES> low, high;
};

/* It stays packed until it is used, so that loading it early stalls nothing. */
template <typename T, int WIDTH>
struct HeadShare {
    static constexpr int LANES = HEAD_LANES<WIDTH>;
    using Floats = Vector<float, PIECE_VALUES>;
    uint4 low, high;

    __device__ void load(const T *head)
    {
        low = reinterpret_cast<const uint4 *>(head)[threadIdx.x % LANES];
        high = reinterpret_cast<const uint4 *>(head)[threadIdx.x % LANES + LANES];
    }

    __device__ void store(T *head) const
    {
        reinterpret_cast<uint4 *>(head)[threadIdx.x % LANES] = low;
        reinterpret_cast<uint4 *>(head)[threadIdx.x % LANES + LANES] = high;
    }

    __device__ static HeadShare rounded(const FloatShare &head)
    {
        return {pack(head.low), pack(head.high)};
    }

    __device__ FloatShare floats() const
    {
        return {unpack(low), unpack(high)};
    }

    /* The whole warp calls this together. `weight` is read only if `normed`. The roundings are spelled out, so that
     * every inlined copy gives the same bits. */
    __device__ FloatShare rotated(const AngleShare<WIDTH> &angles, bool normed, const HeadShare &weight,
                                  float epsilon) const
    {
        Floats x = unpack(low), y = unpack(high);
        if (normed) {
            float squares = 0;
#pragma unroll
            for (int i = 0; i < PIECE_VALUES; i++)
                squares = __fadd_rn(squares, __fmaf_rn(x.at[i], x.at[i], __fmul_rn(y.at[i], y.at[i])));
            const float inverse_rms = rsqrtf(__fmaf_rn(warp_sum<LANES>(squares), 1.0f / WIDTH, epsilon));
            const Floats x_weight = unpack(weight.low), y_weight = unpack(weight.high);
#pragma unroll
            for (int i = 0; i < PIECE_VALUES; i++) {
                x.at[i] = x.at[i] * x_weight.at[i] * inverse_rms;
                y.at[i] = y.at[i] * y_weight.at[i] * inverse_rms;
            }
        }
        Floats new_x, new_y;
#pragma unroll
        for (int i = 0; i < PIECE_VALUES; i++) {
            new_x.at[i] = __fmaf_rn(x.at[i], angles.cosines.at[i], -__fmul_rn(y.at[i], angles.sines.at[i]));
            new_y.at[i] = __fmaf_rn(y.at[i], angles.cosines.at[i], __fmul_rn(x.at[i], angles.sines.at[i]));
        }
        return {new_x, new_y};
    }

  private:
    __device__ static Floats unpack(uint4 piece)
    {
        const uint32_t pairs[] = {piece.x, piece.y, piece.z, piece.w};
        Floats values;
#pragma unroll
        for (int i = 0; i < PIECE_VALUES; i++) {
            const uint32_t pair = pairs[i / 2];
            if constexpr (IS_HALF<T>)
                values.at[i] = __half2float(__ushort_as_half(i % 2 ? pair >> 16 : pair));
            else
                values.at[i] = __uint_as_float(i % 2 ? pair & 0xffff0000 : pair << 16);
        }
        return values;
    }

    __device__ static uint4 pack(const Floats &values)
    {
        return {pack_pair<T>(values.at[0], values.at[1]), pack_pair<T>(values.at[2], values.at[3]),
                pack_pair<T>(values.at[4], values.at[5]), pack_pair<T>(values.at[6], values.at[7])};
    }
};
