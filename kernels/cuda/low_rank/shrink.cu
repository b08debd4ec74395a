/* Takes each tile's rows down to its adapter's rank, one slice of the inputs at a time. */
#include "kernels/cuda/low_rank/tiles.cuh"

namespace
{

constexpr int SHRINK_THREADS = 256;

/* On Hopper a block must fit beside a product's. */
template <typename T>
constexpr int SM_BLOCKS = COMPILING_FOR_HOPPER && sizeof(T) == 2 ? 4 : 2;

/* A warp's product of a band of ranks with a tile's rows, over some of a slice's inputs. As in mma, lane l ends with
 * ranks l / 4 and 8 further on, for rows l % 4 * 2 and the next. */
template <typename T>
struct Shrinker {
    static constexpr int PIECE = 8, STEP = 4 * PIECE, STEPS = LOW_RANK_SLICE_INPUTS / (SHRINK_THREADS / WARP) / STEP;
    using Piece = Vector<T, PIECE>;

    const LowRankArguments &a;
    const int line = threadIdx.x % WARP / 4;
    const int first_input = blockIdx.y * LOW_RANK_SLICE_INPUTS + threadIdx.x / WARP * STEPS * STEP;
    Piece weights[2][STEPS];

    __device__ void load(Piece (&pieces)[STEPS], const T *row, bool exists) const
    {
#pragma unroll
        for (int step = 0; step < STEPS; step++) {
            const int input = first_input + step * STEP + threadIdx.x % 4 * PIECE;
            pieces[step] = {};
#pragma unroll
            for (int i = 0; i < int(sizeof(Piece) / sizeof(uint4)); i++)
                if (exists && input < a.inputs)
                    reinterpret_cast<uint4 *>(&pieces[step])[i] =
                        __ldcg(reinterpret_cast<const uint4 *>(row + input) + i);
        }
    }

    __device__ Shrinker(const LowRankArguments &a, const T *down, int ranks) : a(a)
    {
#pragma unroll
        for (int half = 0; half < 2; half++)
            load(weights[half], down + size_t(line + 8 * half) * a.inputs, line + 8 * half < ranks);
        pin(weights);
    }

    /* A sum does not care in what order its terms come, so a lane's piece makes two steps of mma as it lies. */
    __device__ void multiply(float (&sums)[4], int step, const Piece &in) const
    {
        const auto &low = reinterpret_cast<const uint4 &>(weights[0][step]),
                   &high = reinterpret_cast<const uint4 &>(weights[1][step]),
                   &pairs = reinterpret_cast<const uint4 &>(in);
        mma_16x8x16<T>(sums, {low.x, high.x, low.y, high.y}, pairs.x, pairs.y);
        mma_16x8x16<T>(sums, {low.z, high.z, low.w, high.w}, pairs.z, pairs.w);
    }

    __device__ void multiply_without_tensor_cores(float (&sums)[4], int step, const Piece &in) const
    {
#pragma unroll 1
        for (int row = 0; row < TILE_ROWS; row++) {
            float own[2] = {};
#pragma unroll
            for (int i = 0; i < 2 * PIECE; i++)
                own[i % 2] +=
                    weights[i % 2][step].at[i / 2] * __shfl_sync(ALL_LANES, in.at[i / 2], row * 4 + threadIdx.x % 4);
            const float totals[] = {warp_sum<4>(own[0]), warp_sum<4>(own[1])};
#pragma unroll
            for (int i = 0; i < 4; i++)
                sums[i] += row == threadIdx.x % 4 * 2 + i % 2 ? totals[i / 2] : 0;
        }
    }

    __device__ void run(float (&sums)[4], int row) const
    {
        Piece in[STEPS];
        load(in, static_cast<const T *>(a.in) + size_t(max(row, 0)) * a.inputs, row != NO_ROW);
#pragma unroll
        for (int step = 0; step < STEPS; step++)
            if constexpr (std::is_same_v<T, float>)
                multiply_without_tensor_cores(sums, step, in[step]);
            else
                multiply(sums, step, in[step]);
    }
};

/* The grid is tiles, by slices of the inputs, by bands of each part's ranks. */
template <typename T>
__device__ void shrink(const LowRankArguments &a)
{
    __shared__ float warp_sums[SHRINK_THREADS / WARP][TILE_ROWS][BAND_RANKS];
    const Tile &tile = a.tiles[blockIdx.x];
    const Part &part = a.parts[blockIdx.z % a.part_count];
    const int first_rank = blockIdx.z / a.part_count * BAND_RANKS, ranks = part.rank(tile.adapter) - first_rank;
    if (ranks <= 0)
        return;
    const LowRankHeader *header = part.header(tile.adapter);
    const float scale = header->scale;
    const int place = threadIdx.x / BAND_RANKS % TILE_ROWS, rank = threadIdx.x % BAND_RANKS;
    const int in_row = tile.rows[threadIdx.x % WARP / 4], out_row = tile.rows[place];
    const Shrinker<T> shrinker(a, reinterpret_cast<const T *>(header + 1) + size_t(first_rank) * a.inputs, ranks);
    if (!a.is_led)
        wait_for_previous();

    float sums[4] = {};
    shrinker.run(sums, in_row);
#pragma unroll
    for (int i = 0; i < 4; i++)
        warp_sums[threadIdx.x / WARP][threadIdx.x % 4 * 2 + i % 2][shrinker.line + i / 2 * 8] = sums[i];
    __syncthreads();
    if (threadIdx.x >= TILE_ROWS * BAND_RANKS || out_row == NO_ROW || rank >= ranks)
        return;
    float total = 0;
    for (const auto &partial : warp_sums)
        total += partial[place][rank];
    a.narrow_of(out_row, part, blockIdx.y)[first_rank + rank] = total * scale;
}

template <typename T>
__global__ void __launch_bounds__(SHRINK_THREADS, SM_BLOCKS<T>)
    shrink_kernel(const __grid_constant__ LowRankArguments a)
{
    let_next_start();
    shrink<T>(a);
    wait_in_first_block();
}

} // namespace

bool run_shrink(const Context &context, DType dtype, const LowRankArguments &a, Error *error)
{
    const Grid grid = {dim3(a.tile_count, a.slices, DIVIDE_UP(a.rank_max, BAND_RANKS) * a.part_count), SHRINK_THREADS};
    return with_type(dtype, [&](auto type) { return launch(context, shrink_kernel<decltype(type)>, grid, error, a); });
}
