/* A product with hundreds or thousands of rows, bound by arithmetic.
 *
 * Blocks stay resident and work in pairs. A pair takes 256 rows of the batch and one tile of weights; each block
 * fetches one half of that tile and sends it to both. In a block, two warpgroups of 64 rows multiply while one thread
 * keeps the ring full, also through their epilogue. Where tiles are too few for the card, and their sums are added to
 * the residual anyway, several pairs split a tile's inputs. Without a split, a row has the bits that tile.cu gives it.
 *
 * With E4M3 operands a stage holds twice the inputs, and the scales of both are applied to the finished sums. An
 * input with a scale for each span has a new one in every stage, and the sums so far are then brought to that scale:
 * there are no registers for a second set. */
#include <algorithm>
#include <cooperative_groups.h>

#include "kernels/cuda/linear/wide_epilogue.cuh"
#include "kernels/cuda/wgmma.cuh"

namespace
{

constexpr int PAIR = 2;
constexpr int BLOCK_ROWS = 128;
constexpr int PAIR_ROWS = PAIR * BLOCK_ROWS;
constexpr int SPLIT_MAX = 4;
constexpr int SPLIT_STAGES_MIN = 8;
constexpr int COMPUTE_THREADS = 2 * WARPGROUP;

/* One more warp fetches the tiles, and for E4M3 another their scales. Those then belong to a third warpgroup, which
 * hands most of its registers to the other two. */
template <typename Operand>
constexpr int THREADS = COMPUTE_THREADS + (sizeof(Operand) == 1 ? WARPGROUP : WARP);

template <int TILE_ROWS>
struct Shared {
    struct Stage {
        char in[BLOCK_ROWS][TILE_ROW_BYTES];
        char weights[TILE_ROWS][TILE_ROW_BYTES];
    };
    static constexpr int STAGES = (192 << 10) / sizeof(Stage);

    Stage stages[STAGES];
    Barrier filled[STAGES];
    Barrier drained[STAGES]; /* counts the warps of both blocks, since a copy lands in both */
    /* For E4M3 only. */
    alignas(8) float weight_scales[TILE_ROWS];
    float in_scales[BLOCK_ROWS];
    alignas(16) float span_scales[STAGES][BLOCK_ROWS];
};

struct Work {
    int batch_tiles;
    int weight_tiles;
    int stages; /* of a tile; the grid's rows share them out */
};

#if COMPILING_FOR_HOPPER

/* The pairs at work at one time cover this many tiles of the batch, so that both operands are shared through L2. */
constexpr int BAND_TILES = 8;

template <typename T, typename Operand, int TILE_ROWS, bool HAS_SPANS>
struct Block {
    using Stage = typename Shared<TILE_ROWS>::Stage;
    static constexpr int STAGES = Shared<TILE_ROWS>::STAGES;
    using Sums = float[TILE_ROWS / 2];
    using RowScales = float[2]; /* of a thread's two rows of the input */
    static constexpr bool IS_SCALED = sizeof(Operand) == 1;

    const Product &p;
    Work work;
    Shared<TILE_ROWS> &shared;

    int rank = blockIdx.x % PAIR;
    int first_stage = work.stages * blockIdx.y / gridDim.y;
    int stage_count = work.stages * (blockIdx.y + 1) / gridDim.y - first_stage;

    /* Calls `body` with the first row of the batch and the weight tile, for each of this block's tiles. */
    template <typename Body>
    __device__ void for_each_tile(Body body) const
    {
        for (int index = blockIdx.x / PAIR; index < work.batch_tiles * work.weight_tiles; index += gridDim.x / PAIR) {
            const int band_start = index / (BAND_TILES * work.weight_tiles) * BAND_TILES;
            const int band_tiles = min(BAND_TILES, work.batch_tiles - band_start);
            const int in_band = index - band_start * work.weight_tiles;
            body((band_start + in_band % band_tiles) * PAIR_ROWS + rank * BLOCK_ROWS, in_band / band_tiles);
        }
    }

    __device__ void fetch(const ProductMaps &maps) const
    {
        const uint64_t weight_policy = work.batch_tiles == 1 ? EVICT_FIRST : EVICT_NORMAL;
        auto fetch_weights = [&](int tile, int stage, int index) {
            shared.filled[index].arrive_expecting(sizeof(Stage) + (HAS_SPANS ? sizeof(shared.span_scales[0]) : 0));
            copy_tile_to_cluster(shared.stages[index].weights[rank * TILE_ROWS / 2], maps.weights.map,
                                 half_start<TILE_ROWS>(p, tile, rank), (first_stage + stage) * TILE_COLUMNS,
                                 shared.filled[index], PAIR, weight_policy);
        };
        Ring<Stage> ring = {shared.stages, STAGES};
        for_each_tile([&](int first_row, int tile) {
            int fetched_early = 0;
            if (ring.lap == 0 && ring.index == 0) {
                prefetch_tile_map(maps.in);
                for (; fetched_early < min(STAGES, stage_count); fetched_early++)
                    fetch_weights(tile, fetched_early, fetched_early);
                wait_for_previous();
            }
            for (int stage = 0; stage < stage_count; stage++, ring.advance()) {
                if (ring.lap > 0)
                    shared.drained[ring.index].wait(ring.lap - 1);
                if (stage >= fetched_early)
                    fetch_weights(tile, stage, ring.index);
                copy_tile(ring.stage().in, maps.in, first_row, (first_stage + stage) * TILE_COLUMNS,
                          shared.filled[ring.index], EVICT_NORMAL);
                if constexpr (HAS_SPANS)
                    copy_bytes(shared.span_scales[ring.index],
                               p.in_scales + (first_stage + stage) * span_scales_stride(p.rows) + first_row,
                               sizeof(shared.span_scales[0]), shared.filled[ring.index]);
            }
        });
        let_next_start();
    }

    /* Among the block's; the thread also holds the row 8 below it. */
    static __device__ int own_row()
    {
        return threadIdx.x / WARP * 16 + threadIdx.x % WARP / 4;
    }

    __device__ void release(int index) const
    {
        if (threadIdx.x % WARP < PAIR)
            shared.drained[index].arrive_at(threadIdx.x % WARP);
    }

    __device__ void multiply(Sums &sums, Ring<Stage> &ring) const
    {
        int previous = 0;
        for (int stage = 0; stage < stage_count; stage++, ring.advance()) {
            shared.filled[ring.index].wait(ring.lap);
            multiply_tiles<Operand>(sums, ring.stage().in[threadIdx.x / WARPGROUP * 64], ring.stage().weights,
                                    stage > 0);
            wgmma_wait<1>();
            if (stage > 0)
                release(previous);
            previous = ring.index;
        }
        wgmma_wait<0>();
        wgmma_pin(sums);
        release(previous);
    }

    /* Leaves the last span's scales in `scales`. One warpgroup rescales while the other's products run. */
    __device__ void multiply_spans(Sums &sums, RowScales &scales, Ring<Stage> &ring) const
    {
        for (int stage = 0; stage < stage_count; stage++, ring.advance()) {
            shared.filled[ring.index].wait(ring.lap);
            RowScales ratios;
#pragma unroll
            for (int lower = 0; lower < 2; lower++) {
                const float next = shared.span_scales[ring.index][own_row() + 8 * lower];
                ratios[lower] = __fdividef(scales[lower], next);
                scales[lower] = next;
            }
#pragma unroll
            for (int i = 0; i < TILE_ROWS / 2; i++)
                sums[i] *= ratios[i / 2 % 2];
            wgmma_pin(sums);
            multiply_tiles<Operand>(sums, ring.stage().in[threadIdx.x / WARPGROUP * 64], ring.stage().weights);
            wgmma_wait<0>();
            wgmma_pin(sums);
            release(ring.index);
        }
    }

    /* Once when a tile's scales are in place, and again when they have been used. */
    static __device__ void meet_over_scales()
    {
        meet_named<COMPUTE_THREADS + WARP>(1);
    }

    /* One warp, while the tile is multiplied. */
    __device__ void fetch_scales(const CodeScales &weights) const
    {
        constexpr int HALF_ROWS = TILE_ROWS / 2;
        wait_for_previous();
        for_each_tile([&](int first_row, int tile) {
#pragma unroll
            for (int first = 0; first < TILE_ROWS; first += WARP) {
                const int i = first + threadIdx.x % WARP;
                const int weight_row = half_start<TILE_ROWS>(p, tile, i / HALF_ROWS) + i % HALF_ROWS;
                shared.weight_scales[i] = __ldg(reinterpret_cast<const float *>(weights.of_row(weight_row)));
                if (!HAS_SPANS && first < BLOCK_ROWS)
                    shared.in_scales[i] = p.in_scales[min(first_row + i, p.rows - 1)];
            }
            meet_over_scales();
            meet_over_scales();
        });
    }

    __device__ void apply_scales(Sums &sums, RowScales &in_scales) const
    {
        meet_over_scales();
#pragma unroll
        for (int lower = 0; lower < 2 && !HAS_SPANS; lower++)
            in_scales[lower] = shared.in_scales[own_row() + 8 * lower];
#pragma unroll
        for (int first = 0; first < TILE_ROWS / 2; first += 4) {
            const auto weight_scales = load_floats<2>(&shared.weight_scales[first * 2 + threadIdx.x % 4 * 2]);
#pragma unroll
            for (int i = 0; i < 4; i++)
                sums[first + i] = sums[first + i] * weight_scales.at[i % 2] * in_scales[i / 2];
        }
        meet_over_scales();
    }

    __device__ void compute() const
    {
        Ring<Stage> ring = {shared.stages, STAGES};
        wait_for_previous();
        for_each_tile([&](int first_row, int tile) {
            Sums sums;
            /* Left unset, the last tile's sums would stay alive beside their scaled copies. */
            if constexpr (IS_SCALED)
                memset(sums, 0, sizeof sums);
            RowScales in_scales = {};
            if constexpr (HAS_SPANS)
                multiply_spans(sums, in_scales, ring);
            else
                multiply(sums, ring);
            if constexpr (IS_SCALED)
                apply_scales(sums, in_scales);
            WideEpilogue<T, TILE_ROWS>{p, sums, first_row + own_row(), tile}.template finish<IS_SCALED>();
        });
    }
};

#endif

template <typename T, typename Operand, int TILE_ROWS, bool HAS_SPANS>
__global__ void __launch_bounds__(THREADS<Operand>, 1)
    wide_kernel([[maybe_unused]] const __grid_constant__ Product p,
                [[maybe_unused]] const __grid_constant__ ProductMaps maps, [[maybe_unused]] Work work)
{
#if COMPILING_FOR_HOPPER
    extern __shared__ __align__(1024) char memory[];
    auto &shared = *reinterpret_cast<Shared<TILE_ROWS> *>(memory);
    if (threadIdx.x < shared.STAGES) {
        shared.filled[threadIdx.x].start(1);
        shared.drained[threadIdx.x].start(PAIR * COMPUTE_THREADS / WARP);
        fence_async_proxy();
    }
    cooperative_groups::cluster_group::sync();

    const Block<T, Operand, TILE_ROWS, HAS_SPANS> block = {p, work, shared};
    if (threadIdx.x < COMPUTE_THREADS) {
        if constexpr (block.IS_SCALED)
            asm volatile("setmaxnreg.inc.sync.aligned.u32 224;");
        block.compute();
    } else {
        if constexpr (block.IS_SCALED)
            asm volatile("setmaxnreg.dec.sync.aligned.u32 56;");
        if (threadIdx.x == COMPUTE_THREADS)
            block.fetch(maps);
        else if (block.IS_SCALED && threadIdx.x / WARP == COMPUTE_THREADS / WARP + 1)
            block.fetch_scales(maps.weights.scales);
    }
    __syncwarp();
    outlast_cluster();
#endif
}

Work divide(const Product &product, int tile_rows)
{
    return {DIVIDE_UP(product.rows, PAIR_ROWS), DIVIDE_UP(product.outputs, tile_rows),
            DIVIDE_UP(product.inputs, product.in_scales ? TILE_ROW_BYTES : TILE_COLUMNS)};
}

int count_rounds(const Context &context, const Product &product, int tile_rows)
{
    const Work work = divide(product, tile_rows);
    return DIVIDE_UP(work.batch_tiles * work.weight_tiles, context.sm_count / PAIR);
}

template <typename T, typename Operand, int TILE_ROWS, bool HAS_SPANS>
bool launch_wide(const Context &context, const Product &product, Error *error)
{
    const Work work = divide(product, TILE_ROWS);
    const int pairs = MIN(work.batch_tiles * work.weight_tiles, context.sm_count / PAIR);
    const int most_split = product.epilogue == LINEAR_RESIDUAL && !context.deterministic ? SPLIT_MAX : 1;
    const int split = std::clamp(MIN(context.sm_count / PAIR / pairs, work.stages / SPLIT_STAGES_MIN), 1, most_split);
    ProductMaps maps;
    return describe_product(&maps, product, TILE_ROWS, BLOCK_ROWS, error) &&
           launch(context, wide_kernel<T, Operand, TILE_ROWS, HAS_SPANS>,
                  {dim3(PAIR * pairs, split), THREADS<Operand>, sizeof(Shared<TILE_ROWS>), PAIR}, error, product, maps,
                  work);
}

/* A tile of half the size takes about 60% of the time, and can fill the last round better. */
bool takes_small_tiles(const Context &context, const Product &product)
{
    return 6 * count_rounds(context, product, 128) < 10 * count_rounds(context, product, 256);
}

template <typename T, typename Operand, bool HAS_SPANS>
bool launch_sized(const Context &context, const Product &product, Error *error)
{
    return takes_small_tiles(context, product) ? launch_wide<T, Operand, 128, HAS_SPANS>(context, product, error)
                                               : launch_wide<T, Operand, 256, HAS_SPANS>(context, product, error);
}

} // namespace

/* A large tile's outputs are one span. */
bool wide_product_can_narrow(const Context &context, const Product &product)
{
    return product.outputs % (2 * SPAN_COLUMNS) == 0 && !takes_small_tiles(context, product);
}

bool run_wide_product(const Context &context, DType dtype, const Product &product, Error *error)
{
    CHECK(!product.norm_weight && product.in_parts == 0);
    return with_narrow_type(dtype, [&](auto type) {
        using T = decltype(type);
        const auto run = !product.in_scales     ? launch_sized<T, T, false>
                         : product.scales_spans ? launch_sized<T, __nv_fp8_e4m3, true>
                                                : launch_sized<T, __nv_fp8_e4m3, false>;
        return run(context, product, error);
    });
}
