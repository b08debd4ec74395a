/* Brings each tile's rows back up from its adapter's rank, and adds them to the base model's sums. */
#include "kernels/cuda/linear/product.cuh"
#include "kernels/cuda/low_rank/tiles.cuh"

namespace
{

constexpr int THREADS = TILE_ROWS * BAND_RANKS;
constexpr int PIECE = LOW_RANK_MULTIPLE;
constexpr int WARP_COLUMNS = 8 * PIECE;
constexpr int BLOCK_COLUMNS = THREADS / WARP * WARP_COLUMNS;
constexpr int DIGITS = 3;

using Band = float[TILE_ROWS][BAND_RANKS];

/* What one part adds to a warp's columns of a tile's rows. The rows are mma's A operand, each float as the sum of
 * three 16-bit digits. Lane l loads piece l / 4 of four ranks, and each of its columns makes one step.
 * So it ends with row l / 4 of the two pieces from l % 4 * 2 on. */
template <typename T>
struct Change {
    static constexpr bool HAS_TENSOR_CORES = !std::is_same_v<T, float>;

    const LowRankArguments &a;
    const Part &part;
    int adapter;
    int warp_column; /* in the part */
    int ranks = part.rank(adapter);
    int line = threadIdx.x % WARP / 4, quarter = threadIdx.x % 4;
    uint32_t weights[4][PIECE / 2];
    float values[2][PIECE];

    __device__ int own_column(int piece) const
    {
        return warp_column + (quarter * 2 + piece) * PIECE;
    }

    __device__ const Vector<T, PIECE> *weights_at(int rank, int column) const
    {
        const T *up = reinterpret_cast<const T *>(part.header(adapter) + 1) + unsigned(ranks * a.inputs);
        return reinterpret_cast<const Vector<T, PIECE> *>(up + unsigned(rank * LOW_RANK_PADDED(part.outputs) + column));
    }

    /* Ranks come in multiples of 4, so a lane has all of its own or none. */
    __device__ void load_weights([[maybe_unused]] int first_rank)
    {
        if constexpr (HAS_TENSOR_CORES) {
            const int rank = first_rank + quarter * 4, column = warp_column + line * PIECE;
            const uint4 *from = reinterpret_cast<const uint4 *>(weights_at(rank, column));
            const unsigned stride = DIVIDE_UP(unsigned(part.outputs), PIECE);
            const bool exists = rank < ranks && column < part.outputs;
#pragma unroll
            for (unsigned i = 0; i < 4; i++)
                reinterpret_cast<uint4 &>(weights[i]) = exists ? from[i * stride] : uint4{};
        }
    }

    /* The sum of the slices, for one row and rank. */
    template <int AT_ONCE>
    __device__ float narrow(int row, int rank) const
    {
        const float *from = a.narrow_of(row, part, 0) + rank;
        const unsigned stride = a.rank_max;
        float sum = 0;
#pragma unroll 1
        for (int left = row != NO_ROW && rank < ranks ? a.slices : 0; left > 0;
             left -= AT_ONCE, from += AT_ONCE * stride) {
            float terms[AT_ONCE];
#pragma unroll
            for (int i = 0; i < AT_ONCE; i++)
                terms[i] = i < left ? from[i * stride] : 0;
            for (float term : terms)
                sum += term;
        }
        return sum;
    }

    __device__ void add(const Band &band)
    {
        auto rest = load_floats<4>(&band[line][quarter * 4]);
        uint32_t digits[DIGITS][2];
#pragma unroll
        for (auto &digit : digits) {
            digit[0] = pack_pair<T>(rest.at[0], rest.at[1]);
            digit[1] = pack_pair<T>(rest.at[2], rest.at[3]);
#pragma unroll
            for (float &value : rest.at)
                value -= float(T(value));
        }
#pragma unroll
        for (int i = 0; i < PIECE; i++) {
            auto pair = [&](int rank) {
                return __byte_perm(weights[rank][i / 2], weights[rank + 1][i / 2], i % 2 ? 0x7632 : 0x5410);
            };
            float sums[4] = {};
            mma_16x8x16<T>(sums, {digits[0][0], digits[1][0], digits[0][1], digits[1][1]}, pair(0), pair(2));
            mma_16x8x16<T>(sums, {0, digits[2][0], 0, digits[2][1]}, pair(0), pair(2));
            values[0][i] += sums[0] + sums[2];
            values[1][i] += sums[1] + sums[3];
        }
    }

    __device__ void add_without_tensor_cores(const Band &band, int first_rank)
    {
#pragma unroll 1
        for (int rank = 0; rank < BAND_RANKS; rank++)
#pragma unroll
            for (int piece = 0; piece < 2; piece++) {
                if (first_rank + rank >= ranks || own_column(piece) >= part.outputs)
                    continue;
                const auto loaded = *weights_at(first_rank + rank, own_column(piece));
#pragma unroll
                for (int i = 0; i < PIECE; i++)
                    values[piece][i] += band[line][rank] * loaded.at[i];
            }
    }

    __device__ T *sums_of(int row, int piece) const
    {
        return static_cast<T *>(a.sums) + size_t(row) * a.width + part.first_output + own_column(piece);
    }

    /* The weights' padding may hold anything. */
    __device__ void clear_past_end()
    {
        if (warp_column + WARP_COLUMNS <= part.outputs)
            return;
#pragma unroll
        for (int i = 0; i < 2 * PIECE; i++)
            if (own_column(0) + i >= part.outputs)
                values[i / PIECE][i % PIECE] = 0;
    }

    __device__ float applied_to(const Vector<T, PIECE> &sums, int piece, int i) const
    {
        return float(sums.at[i]) + values[piece][i];
    }
};

/* The grid is tiles, by runs of output columns, by parts; but a block takes both HALVES of a gate. */
template <typename T, int HALVES>
__global__ void __launch_bounds__(THREADS, 4) expand_kernel(const __grid_constant__ LowRankArguments a)
{
    constexpr int SLICES_AT_ONCE = HALVES == 2 ? 4 : 16; /* by the registers */
    __shared__ __align__(16) Band bands[HALVES];
    let_next_start();
    const Tile &tile = a.tiles[blockIdx.x];
    const int block_column = blockIdx.y * BLOCK_COLUMNS, warp_column = block_column + threadIdx.x / WARP * WARP_COLUMNS;
    const int columns = HALVES == 2 ? a.width / 2 : a.parts[blockIdx.z].outputs;
    const int place = threadIdx.x / BAND_RANKS, rank = threadIdx.x % BAND_RANKS;
    const int in_row = tile.rows[place], out_row = tile.rows[threadIdx.x % WARP / 4];
    Change<T> changes[] = {{a, a.parts[blockIdx.z], tile.adapter, warp_column},
                           {a, a.parts[blockIdx.z + HALVES - 1], tile.adapter, warp_column}};
    const int ranks = max(changes[0].ranks, changes[1].ranks);
    if (tile.rows[0] == NO_ROW || block_column >= columns || (HALVES == 1 && ranks == 0))
        return wait_in_first_block();
#pragma unroll
    for (int half = 0; half < HALVES; half++)
        changes[half].load_weights(0);
#pragma unroll
    for (int half = 0; half < HALVES; half++)
        pin(changes[half].weights);
    wait_for_previous();

    auto is_inside = [&](int piece) { return out_row != NO_ROW && changes[0].own_column(piece) < columns; };
#pragma unroll
    for (int half = 0; half < HALVES; half++)
        if (is_inside(0))
            asm volatile("prefetch.global.L1 [%0];" ::"l"(changes[half].sums_of(out_row, 0)));
#pragma unroll 1
    for (int first = 0; first < ranks; first += BAND_RANKS) {
#pragma unroll
        for (int half = 0; half < HALVES; half++) {
            bands[half][place][rank] = changes[half].template narrow<SLICES_AT_ONCE>(in_row, first + rank);
        }
        __syncthreads();
#pragma unroll
        for (int half = 0; half < HALVES; half++)
            if constexpr (Change<T>::HAS_TENSOR_CORES)
                changes[half].add(bands[half]);
            else
                changes[half].add_without_tensor_cores(bands[half], first);
        if (first + BAND_RANKS >= ranks)
            break;
#pragma unroll
        for (int half = 0; half < HALVES; half++)
            changes[half].load_weights(first + BAND_RANKS);
        __syncthreads();
    }

    Vector<T, PIECE> sums[HALVES][2] = {};
#pragma unroll
    for (int i = 0; i < HALVES * 2; i++)
        if (is_inside(i % 2))
            sums[i / 2][i % 2] = *reinterpret_cast<Vector<T, PIECE> *>(changes[i / 2].sums_of(out_row, i % 2));
#pragma unroll
    for (int half = 0; half < HALVES; half++)
        changes[half].clear_past_end();
#pragma unroll
    for (int piece = 0; piece < 2; piece++) {
        if (!is_inside(piece))
            continue;
        Vector<float, PIECE> results;
#pragma unroll
        for (int i = 0; i < PIECE; i++) {
            results.at[i] = changes[0].applied_to(sums[0][piece], piece, i);
            if constexpr (HALVES == 2)
                results.at[i] = swiglu(results.at[i], changes[1].applied_to(sums[1][piece], piece, i));
        }
        store_floats(HALVES == 2 ? static_cast<T *>(a.gated) + size_t(out_row) * columns + changes[0].own_column(piece)
                                 : changes[0].sums_of(out_row, piece),
                     results);
    }
}

/* Makes the parts the gate's half and the up projection's, in that order. */
LowRankArguments in_halves(const LowRankArguments &a)
{
    LowRankArguments halved = a;
    for (int half = 0; half < 2; half++)
        halved.parts[half] = {nullptr, 0, half * a.width / 2, 0, 0};
    for (const Part *part = a.parts; part < a.parts + a.part_count; part++) {
        CHECK(part->first_output % (a.width / 2) == 0 && part->outputs <= a.width / 2);
        halved.parts[part->first_output > 0] = *part;
    }
    return halved;
}

} // namespace

bool run_expansion(const Context &context, DType dtype, const LowRankArguments &a, Error *error)
{
    auto grid = [&](int columns, int parts) -> Grid {
        return {dim3(a.tile_count, DIVIDE_UP(columns, BLOCK_COLUMNS), parts), THREADS};
    };
    const int widest = MAX(MAX(a.parts[0].outputs, a.parts[1].outputs), a.parts[2].outputs);
    return with_type(dtype, [&](auto type) {
        using T = decltype(type);
        return a.gated ? launch(context, expand_kernel<T, 2>, grid(a.width / 2, 1), error, in_halves(a))
                       : launch(context, expand_kernel<T, 1>, grid(widest, a.part_count), error, a);
    });
}
