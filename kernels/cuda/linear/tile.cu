/* A product with some tens of rows, on wgmma, with the weights on its 64-row side and the batch as its columns.
 *
 * A block takes one tile of weight rows and one of the batch. Where that would leave SMs idle, a cluster of blocks
 * splits the inputs, and they add up each other's partial sums straight from shared memory. A quantized weight
 * differs only in how a stage is multiplied (code_reader.cuh). If the input is E4M3 too, both are taken as plain
 * operands, and their scales are applied to the finished sums. */
#include <cooperative_groups.h>
#include <cuda_fp8.h>

#include "kernels/cuda/linear/product.cuh"
#include "kernels/cuda/quantized/code_reader.cuh"

namespace
{

constexpr int STAGES_MAX = 12;
constexpr int SPLIT_MAX = 4; /* clusters of 8 take longer to start than they save */
constexpr int TILE_ROWS = 64;
constexpr size_t THIRD_SM_SHARED_BYTES = 75 << 10;
constexpr int THREADS = WARPGROUP + 2 * WARP; /* then a warp that copies, and one that works out the norm's scales */

template <WeightCode CODE, int BATCH>
struct Tiling {
    static constexpr int SM_BLOCKS_MAX = INPUT_TILES<CODE> == 2 && BATCH <= 32 ? 3 : 2; /* by their registers */

    struct alignas(1024) Stage {
        char weights[TILE_ROWS][TILE_ROW_BYTES];
        char in[INPUT_TILES<CODE>][BATCH][TILE_ROW_BYTES];
    };

    /* Takes the ring's place once that has drained. The padding spreads a warp's stores over all banks. */
    using Sums = float[BATCH][TILE_ROWS + 4];

    /* The ring follows this in shared memory. */
    struct alignas(1024) Shared {
        Barrier filled[STAGES_MAX];
        Barrier drained[STAGES_MAX];
        float scales[BATCH];
    };
};

template <typename Operand, WeightCode CODE>
__host__ __device__ int count_stages(const Product &p)
{
    return DIVIDE_UP(p.inputs, int(INPUT_TILES<CODE> * TILE_ROW_BYTES / sizeof(Operand)));
}

#if COMPILING_FOR_HOPPER

template <typename T, typename Operand, WeightCode CODE, int BATCH>
struct Block {
    using Layout = Tiling<CODE, BATCH>;
    using Stage = typename Layout::Stage;
    static constexpr int ROW_LANES = TILE_ROWS / 8; /* that finish one row of the batch */
    static constexpr int PASS_ROWS = WARPGROUP / ROW_LANES;
    static constexpr bool IS_SCALED = sizeof(Operand) == 1;
    using TileOutputs = Outputs<T, TILE_ROWS, 4>;

    const Product &p;
    typename Layout::Shared &shared;
    Ring<Stage> ring;
    int split;

    int tile = blockIdx.x / split;
    int rank = blockIdx.x % split;
    int first_row = blockIdx.y * BATCH;
    int first_stage = count_stages<Operand, CODE>(p) * rank / split;
    int stage_count = count_stages<Operand, CODE>(p) * (rank + 1) / split - first_stage;
    /* Of the batch tile, the rows that this block finishes. */
    int own_rows = BATCH / split;
    int first_own_row = rank * own_rows;

    __device__ void fetch(const ProductMaps &maps) const
    {
        auto fetch_weights = [&](int stage, int index) {
            shared.filled[index].arrive_expecting(sizeof(Stage));
            for (int half = 0; half < 2; half++)
                copy_tile(ring.stages[index].weights[half * TILE_ROWS / 2], maps.weights.map,
                          half_start<TILE_ROWS>(p, tile, half), (first_stage + stage) * TILE_COLUMNS,
                          shared.filled[index], gridDim.y == 1 ? EVICT_FIRST : EVICT_NORMAL);
        };
        if ((stage_count <= ring.size || BATCH <= 32) && !p.leads)
            let_next_start();
        prefetch_tile_map(maps.in);
        for (int stage = 0; stage < min(ring.size, stage_count); stage++)
            fetch_weights(stage, stage);

        wait_for_previous();
        if (p.leads)
            let_next_start();
        Ring<Stage> at = ring;
        for (int stage = 0; stage < stage_count; stage++, at.advance()) {
            if (at.lap > 0) {
                shared.drained[at.index].wait(at.lap - 1);
                fetch_weights(stage, at.index);
            }
            for (int i = 0; i < INPUT_TILES<CODE>; i++)
                copy_tile(at.stage().in[i], maps.in, first_row,
                          (first_stage + stage) * TILE_INPUTS<CODE> + i * TILE_COLUMNS, shared.filled[at.index],
                          EVICT_NORMAL);
        }
        let_next_start();
    }

    __device__ auto open_reader([[maybe_unused]] const CodeScales &scales) const
    {
        [[maybe_unused]] const int warp = threadIdx.x / WARP,
                                   warp_row = half_start<TILE_ROWS>(p, tile, warp / 2) + warp % 2 * 16;
        if constexpr (IS_SCALED) {
            const int row = warp_row + threadIdx.x % WARP / 4;
            return scales.of_round<CODE_E4M3>({scales.of_row(row), scales.of_row(row + 8)}, 0);
        } else if constexpr (CODE == CODE_NONE) {
            return nullptr;
        } else {
            return CodeReader<T, CODE>(scales, warp_row, first_stage);
        }
    }

    __device__ void multiply(float (&sums)[BATCH / 2], CodeReader<T, CODE> &reader) const
    {
        Ring<Stage> at = ring;
        for (int stage = 0; stage < stage_count; stage++, at.advance()) {
            shared.filled[at.index].wait(at.lap);
            reader.multiply(sums, at.stage().weights, at.stage().in);
            if (threadIdx.x % WARP == 0)
                shared.drained[at.index].arrive();
        }
    }

    __device__ void multiply(float (&sums)[BATCH / 2], std::nullptr_t) const
    {
        Ring<Stage> at = ring;
        for (int stage = 0, previous = 0; stage < stage_count; stage++, at.advance()) {
            shared.filled[at.index].wait(at.lap);
            multiply_tiles<Operand>(sums, at.stage().weights, at.stage().in);
            wgmma_wait<1>();
            if (stage > 0 && threadIdx.x % WARP == 0)
                shared.drained[previous].arrive();
            previous = at.index;
        }
        wgmma_wait<0>();
        wgmma_pin(sums);
    }

    __device__ void multiply(float (&sums)[BATCH / 2], const Round &whole_rows) const
    {
        float unscaled[BATCH / 2] = {};
        multiply(unscaled, nullptr);
        whole_rows.add(sums, unscaled);
    }

    /* One warp. */
    __device__ void fetch_scales() const
    {
        if constexpr (IS_SCALED) {
            wait_for_previous();
            for (int row = threadIdx.x % WARP; row < own_rows; row += WARP)
                shared.scales[row] = p.in_scales[min(first_row + first_own_row + row, p.rows - 1)];
        } else {
            find_scales<4>(p, first_row + first_own_row, own_rows, shared.scales);
        }
    }

    __device__ void share(const float (&sums)[BATCH / 2]) const
    {
        const int lane = threadIdx.x % WARP, warp = threadIdx.x / WARP;
        sync_named<WARPGROUP>(1);
        auto &stored = *reinterpret_cast<typename Layout::Sums *>(ring.stages);
#pragma unroll
        for (int i = 0; i < BATCH / 2; i++)
            stored[i / 4 * 8 + lane % 4 * 2 + i % 2][16 * warp + i / 2 % 2 * 8 + lane / 4] = sums[i];
    }

    __device__ TileOutputs outputs_of_pass(int first) const
    {
        int row = first + threadIdx.x / ROW_LANES;
        return TileOutputs(p, row < own_rows, first_row + first_own_row + row, tile, threadIdx.x % ROW_LANES * 4);
    }

    __device__ void finish(TileOutputs outputs) const
    {
        for (int first = 0; first < own_rows; first += PASS_ROWS) {
            const TileOutputs next = outputs_of_pass(first + PASS_ROWS);
            const int row = min(first + threadIdx.x / ROW_LANES, own_rows - 1);
            float *partial = (*reinterpret_cast<typename Layout::Sums *>(ring.stages))[first_own_row + row] +
                             threadIdx.x % ROW_LANES * 4;
            Vector<float, 4> totals[2] = {};
#pragma unroll
            for (int peer = 0; peer < SPLIT_MAX; peer++) {
                if (peer >= split)
                    continue;
                const float *theirs =
                    split == 1 ? partial : cooperative_groups::cluster_group::map_shared_rank(partial, peer);
#pragma unroll
                for (int half = 0; half < 2; half++) {
                    auto values = load_floats<4>(theirs + half * TILE_ROWS / 2);
                    for (int i = 0; i < 4; i++)
                        totals[half].at[i] += values.at[i];
                }
            }
            float squares = warp_sum<ROW_LANES>(outputs.finish(p, totals, shared.scales[row]));
            if (p.norm_weight && outputs.columns[0] >= 0 && threadIdx.x % ROW_LANES == 0)
                p.out_squares[size_t(outputs.row) * NORM_PARTS + tile] = squares;
            if (p.best)
                offer_best<ROW_LANES>(p, outputs.row, outputs.best(p, totals));
            outputs = next;
        }
    }

    __device__ void sync_all() const
    {
        __syncwarp();
        if (split == 1)
            asm volatile("barrier.sync 0;" ::: "memory");
        else
            cooperative_groups::cluster_group::sync();
    }

    __device__ void run(const ProductMaps &maps) const
    {
        if (threadIdx.x < WARPGROUP) {
            auto reader = open_reader(maps.weights.scales);
            wait_for_previous();
            const TileOutputs outputs = outputs_of_pass(0);
            float sums[BATCH / 2] = {};
            multiply(sums, reader);
            share(sums);
            sync_all();
            finish(outputs);
        } else {
            if (threadIdx.x == WARPGROUP)
                fetch(maps);
            else if (threadIdx.x >= WARPGROUP + WARP)
                fetch_scales();
            sync_all();
        }
        if (split > 1)
            outlast_cluster();
    }
};

#endif

template <typename T, typename Operand, WeightCode CODE, int BATCH>
__global__ void __launch_bounds__(THREADS, Tiling<CODE, BATCH>::SM_BLOCKS_MAX)
    tile_kernel(const __grid_constant__ Product p, const __grid_constant__ ProductMaps maps, int ring_size, int split)
{
#if COMPILING_FOR_HOPPER
    using Layout = Tiling<CODE, BATCH>;
    extern __shared__ __align__(1024) char memory[];
    auto &shared = *reinterpret_cast<typename Layout::Shared *>(memory);
    if (threadIdx.x < ring_size) {
        shared.filled[threadIdx.x].start(1);
        shared.drained[threadIdx.x].start(WARPGROUP / WARP);
        fence_async_proxy();
    }
    __syncthreads();
    Block<T, Operand, CODE, BATCH>{
        p, shared, {reinterpret_cast<typename Layout::Stage *>(&shared + 1), ring_size}, split}
        .run(maps);
#endif
}

int choose_split(const Context &context, int tiles, int stages, int sm_blocks)
{
    int split = 1;
    while (!context.deterministic && split < SPLIT_MAX && 2 * split * tiles <= sm_blocks * context.sm_count &&
           4 * split <= stages)
        split *= 2;
    return split;
}

template <typename T, typename Operand, WeightCode CODE, int BATCH>
bool launch_tiles(const Context &context, const Product &product, int *out_parts, Error *error)
{
    using Layout = Tiling<CODE, BATCH>;
    /* A block that widens codes stands still while it multiplies, so an SM wants a second one. */
    constexpr int SM_BLOCKS = CODE == CODE_NONE ? 1 : 2;
    constexpr size_t STAGE_BYTES = sizeof(typename Layout::Stage), FIXED_BYTES = sizeof(typename Layout::Shared);

    ProductMaps maps;
    if (!describe_product(&maps, product, TILE_ROWS, BATCH, error))
        return false;
    const int tiles = *out_parts = DIVIDE_UP(product.outputs, TILE_ROWS);
    const int stages = count_stages<Operand, CODE>(product), split = choose_split(context, tiles, stages, SM_BLOCKS);
    /* Long blocks that each have an SM to themselves do better with all of its shared memory than with overlap. */
    const bool takes_sm =
        SM_BLOCKS == 1 && product.rows <= BATCH && tiles * split <= context.sm_count && split <= 2 && stages >= 64;
    /* Clusters cannot use every place on the card, so with just enough places the last would wait for a second round.
     */
    const size_t share = split > 1 && Layout::SM_BLOCKS_MAX > 2 ? THIRD_SM_SHARED_BYTES : HALF_SM_SHARED_BYTES;
    const int fitting = ((takes_sm ? context.shared_bytes_max : share) - FIXED_BYTES) / STAGE_BYTES;
    const int ring_size = MIN(MIN(STAGES_MAX, fitting), DIVIDE_UP(stages, split));
    const Grid grid = {dim3(tiles * split, DIVIDE_UP(product.rows, BATCH)), THREADS,
                       FIXED_BYTES + MAX(ring_size * STAGE_BYTES, sizeof(typename Layout::Sums)), unsigned(split)};
    return launch(context, tile_kernel<T, Operand, CODE, BATCH>, grid, error, product, maps, ring_size, split);
}

template <typename T, typename Operand, WeightCode CODE>
auto choose_launch(int rows)
{
    constexpr int LEAST = CODE == CODE_NONE ? 32 : 16; /* codes need a second set of sums */
    return rows <= LEAST       ? launch_tiles<T, Operand, CODE, LEAST>
           : rows <= 2 * LEAST ? launch_tiles<T, Operand, CODE, 2 * LEAST>
                               : launch_tiles<T, Operand, CODE, 4 * LEAST>;
}

} // namespace

bool run_tile_product(const Context &context, DType dtype, const Product &product, int *out_parts, Error *error)
{
    return with_narrow_type(dtype, [&](auto type) {
        using T = decltype(type);
        if (product.in_scales)
            return choose_launch<T, __nv_fp8_e4m3, CODE_NONE>(product.rows)(context, product, out_parts, error);
        return with_tile_code(product.format, [&](auto code) {
            return choose_launch<T, T, decltype(code)::value>(product.rows)(context, product, out_parts, error);
        });
    });
}
