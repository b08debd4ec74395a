/* The grouped product on wgmma, with the weights on its 64-row side and a tile's tokens as its columns. So it streams
 * the weights of one token as well as it multiplies thousands, and only the tile's shape changes.
 *
 * Blocks stay, and take turns at the items: a tile of slots times a pair of weight halves for each warpgroup. One
 * thread copies weights into a ring, and two warps gather tokens into it. The second product's weights are on their
 * way while the first still runs. Nothing is summed between blocks, so a row's bits do not depend on the batch.
 *
 * A quantized weight differs only in how a stage is multiplied (code_reader.cuh). */
#include "kernels/cuda/experts/plan.cuh"
#include "kernels/cuda/linear/product.cuh"
#include "kernels/cuda/quantized/code_reader.cuh"

namespace
{

constexpr int GATHER_THREADS = 2 * WARP;
constexpr int ROW_PIECES = TILE_ROW_BYTES / sizeof(uint4);
constexpr int PIECE = TILE_COLUMNS / ROW_PIECES;
constexpr size_t RESERVED_SHARED_BYTES = 1024; /* by the system, for each block */

template <WeightCode CODE, int TOKENS, int GROUPS>
struct Tiling {
    static constexpr int THREADS = GROUPS * WARPGROUP + GATHER_THREADS + WARP;
    /* By their registers, of which widening codes takes more. */
    static constexpr int SM_BLOCKS_MAX = (GROUPS > 1 ? 1 : TOKENS > 32 ? 2 : 3) - (CODE != CODE_NONE);
    static constexpr int CHUNK_TOKENS = MIN(TOKENS, 32);

    struct alignas(1024) Stage {
        char weights[GROUPS][2][HALF_ROWS][TILE_ROW_BYTES];
        uint4 in[INPUT_TILES<CODE>][TOKENS][ROW_PIECES];
    };

    /* The ring follows this in shared memory. */
    struct alignas(1024) Shared {
        uint4 results[GROUPS][CHUNK_TOKENS][2 * HALF_ROWS / PIECE + 1]; /* the padding spreads rows over the banks */
        float scales[GROUPS][TOKENS];
        Barrier filled[EXPERT_STAGES_MAX];
        Barrier drained[EXPERT_STAGES_MAX];
    };
};

#if COMPILING_FOR_HOPPER

template <typename T, WeightCode CODE, int TOKENS, int GROUPS>
struct Block {
    using Layout = Tiling<CODE, TOKENS, GROUPS>;
    using Stage = typename Layout::Stage;

    const Grouped &g;
    const WeightTiles &weights;
    typename Layout::Shared &shared;
    Ring<Stage> ring;
    int tile_items;

    /* Calls body(tile, first_pair) for each of the block's items. The next tile is loaded one item ahead. */
    template <typename Body>
    __device__ void for_items(Body body)
    {
        SlotTile tile = load_tile(g.plan, blockIdx.x / tile_items);
        for (int item = blockIdx.x; tile.slots > 0; item += gridDim.x) {
            const SlotTile next = load_tile(g.plan, (item + gridDim.x) / tile_items);
            body(tile, item % tile_items * GROUPS);
            tile = next;
        }
    }

    __device__ Stage &free_stage()
    {
        if (ring.lap > 0)
            shared.drained[ring.index].wait(ring.lap - 1);
        return ring.stage();
    }

    __device__ void fetch_weights(uint64_t policy)
    {
        for_items([&](SlotTile tile, int first_pair) {
            for (int input = 0; input < g.inputs; input += TILE_INPUTS<CODE>, ring.advance()) {
                Stage &stage = free_stage();
                shared.filled[ring.index].arrive_expecting(sizeof(stage.weights));
#pragma unroll
                for (int i = 0; i < 2 * GROUPS; i++)
                    copy_tile(stage.weights[i / 2][i % 2], weights.map,
                              half_first_row(g, tile.place, first_pair + i / 2, i % 2), input / INPUT_TILES<CODE>,
                              shared.filled[ring.index], policy);
            }
        });
    }

    static __device__ void copy_piece(uint32_t to, const uint4 *from, bool is_inside)
    {
        asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(to), "l"(from), "r"(is_inside ? 16 : 0)
                     : "memory");
    }

    /* Rows past the tile's end keep whatever they held, which reaches only outputs that are never stored. */
    __device__ void gather_tokens(int thread)
    {
        constexpr int PASS_TOKENS = GATHER_THREADS / ROW_PIECES, PASSES = TOKENS / PASS_TOKENS;
        const int token = thread / ROW_PIECES, piece = thread % ROW_PIECES, row_pieces = g.inputs / PIECE;
        for_items([&](SlotTile tile, int) {
            uint32_t starts[PASSES];
#pragma unroll
            for (int i = 0; i < PASSES; i++) {
                const int slot = tile.first_slot + min(token + i * PASS_TOKENS, tile.slots - 1);
                starts[i] = uint32_t(g.is_gated ? g.plan.slots[slot].row : slot) * row_pieces;
            }
            wait_for_previous();
            for (int at = piece; at - piece < row_pieces; ring.advance()) {
                Stage &stage = free_stage();
#pragma unroll
                for (int part = 0; part < INPUT_TILES<CODE>; part++, at += ROW_PIECES) {
                    const uint32_t to = shared_address(&stage.in[part][token][piece ^ token]);
                    const uint4 *from = static_cast<const uint4 *>(g.in) + min(at, row_pieces - 1);
#pragma unroll
                    for (int i = 0; i < PASSES; i++)
                        if (token + i * PASS_TOKENS < tile.slots)
                            copy_piece(to + i * PASS_TOKENS * TILE_ROW_BYTES, from + starts[i], at < row_pieces);
                }
                asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(
                                 shared_address(&shared.filled[ring.index]))
                             : "memory");
            }
        });
        asm volatile("cp.async.wait_all;" ::: "memory");
    }

    template <int COUNT>
    __device__ void multiply(float (&sums)[2][COUNT], int group)
    {
        constexpr int STEPS = 4, STEP_PIECES = ROW_PIECES / STEPS;
        const bool releases = threadIdx.x % WARP == 0;
        int previous = -1;
        for (int input = 0; input < g.inputs; input += TILE_COLUMNS, ring.advance()) {
            shared.filled[ring.index].wait(ring.lap);
            fence_async_proxy();
            const uint64_t in = wgmma_operand(ring.stage().in);
            wgmma_begin();
#pragma unroll
            for (int i = 0; i < 2 * STEPS; i++)
                wgmma<T>(sums[i % 2], wgmma_operand(ring.stage().weights[group][i % 2]) + i / 2 * STEP_PIECES,
                         in + i / 2 * STEP_PIECES);
            wgmma_commit();
            wgmma_wait<1>();
            if (previous >= 0 && releases)
                shared.drained[previous].arrive();
            previous = ring.index;
        }
        wgmma_wait<0>();
        wgmma_pin(sums[0]);
        wgmma_pin(sums[1]);
        if (releases)
            shared.drained[previous].arrive();
    }

    __device__ void multiply_codes(float (&sums)[2][TOKENS / 2], int place, int pair)
    {
        static_assert(GROUPS == 1);
        const int warp_row = threadIdx.x / WARP * 16;
        CodeReader<T, CODE> low(weights.scales, half_first_row(g, place, pair, 0) + warp_row, 0);
        CodeReader<T, CODE> high(weights.scales, half_first_row(g, place, pair, 1) + warp_row, 0);
        for (int input = 0; input < g.inputs; input += TILE_INPUTS<CODE>, ring.advance()) {
            shared.filled[ring.index].wait(ring.lap);
            fence_async_proxy();
            low.multiply(sums[0], ring.stage().weights[0][0], ring.stage().in);
            high.multiply(sums[1], ring.stage().weights[0][1], ring.stage().in);
            if (threadIdx.x % WARP == 0)
                shared.drained[ring.index].arrive();
        }
    }

    /* Four sums are a warp's 16 weight rows times 8 tokens. They land with each token's outputs side by side. */
    static __device__ void store_transposed(uint4 &row, float a, float b, float c, float d)
    {
        asm volatile("stmatrix.sync.aligned.m8n8.x2.trans.shared.b16 [%0], {%1, %2};" ::"r"(shared_address(&row)),
                     "r"(pack_pair<T>(a, b)), "r"(pack_pair<T>(c, d))
                     : "memory");
    }

    template <int COUNT>
    __device__ void stage_results(const float (&sums)[2][COUNT], int group, int first_token)
    {
        const int lane = threadIdx.x % WARP, piece = threadIdx.x % WARPGROUP / WARP * 2 + lane / 8 % 2;
#pragma unroll
        for (int token = 0; token < Layout::CHUNK_TOKENS; token += 8) {
            const int at = (first_token + token) / 2;
            const float *low = &sums[0][at], *high = &sums[1][at];
            uint4 *row = shared.results[group][token + lane % 8];
            if (g.is_gated) {
                const auto scale = load_floats<2>(&shared.scales[group][first_token + token + lane % 4 * 2]);
                auto gated = [&](int i) { return swiglu(low[i] * scale.at[i % 2], high[i] * scale.at[i % 2]); };
                store_transposed(row[piece], gated(0), gated(1), gated(2), gated(3));
            } else {
                store_transposed(row[piece], low[0], low[1], low[2], low[3]);
                store_transposed(row[piece + HALF_ROWS / PIECE], high[0], high[1], high[2], high[3]);
            }
        }
    }

    __device__ void store_results(SlotTile tile, int pair, int group, int first_token) const
    {
        const int thread = threadIdx.x % WARPGROUP, shift = g.is_gated ? 3 : 4, piece = thread & ((1 << shift) - 1);
        const int column = pair * pair_outputs(g) + piece * PIECE;
        const int tokens = column < g.outputs ? min(Layout::CHUNK_TOKENS, tile.slots - first_token) : 0;
        T *out = static_cast<T *>(g.out) + size_t(tile.first_slot + first_token) * g.outputs + column;
#pragma unroll
        for (int i = 0; i < Layout::CHUNK_TOKENS / 8; i++) {
            const int token = (thread + i * WARPGROUP) >> shift;
            if (token < tokens)
                *reinterpret_cast<uint4 *>(out + token * g.outputs) = shared.results[group][token][piece];
        }
    }

    template <int TILE_TOKENS>
    __device__ void compute_item(SlotTile tile, int pair, int group)
    {
        const int thread = threadIdx.x % WARPGROUP;
        const float scale = g.is_gated && thread < tile.slots ? g.plan.slots[tile.first_slot + thread].scale : 0;
        float sums[2][TILE_TOKENS / 2] = {};
        if constexpr (CODE == CODE_NONE)
            multiply(sums, group);
        else
            multiply_codes(sums, tile.place, pair);
        if (thread < TILE_TOKENS)
            shared.scales[group][thread] = scale;
#pragma unroll
        for (int first_token = 0; first_token < TILE_TOKENS; first_token += Layout::CHUNK_TOKENS) {
            if (first_token >= tile.slots)
                break;
            sync_named<WARPGROUP>(1 + group);
            stage_results(sums, group, first_token);
            sync_named<WARPGROUP>(1 + group);
            store_results(tile, pair, group, first_token);
        }
    }

    __device__ void compute(int group)
    {
        wait_for_previous();
        for_items([&](SlotTile tile, int first_pair) {
            if constexpr (TOKENS > 64)
                if (__shfl_sync(ALL_LANES, tile.slots, 0) <= TOKENS / 2)
                    return compute_item<TOKENS / 2>(tile, first_pair + group, group);
            compute_item<TOKENS>(tile, first_pair + group, group);
        });
    }
};

#endif

template <typename T, WeightCode CODE, int TOKENS, int GROUPS>
__global__ void __launch_bounds__(Tiling<CODE, TOKENS, GROUPS>::THREADS, Tiling<CODE, TOKENS, GROUPS>::SM_BLOCKS_MAX)
    grouped_kernel(const __grid_constant__ Grouped g, const __grid_constant__ WeightTiles weights, int ring_size,
                   int tile_items, uint64_t policy)
{
#if COMPILING_FOR_HOPPER
    using Layout = Tiling<CODE, TOKENS, GROUPS>;
    extern __shared__ __align__(1024) char memory[];
    auto &shared = *reinterpret_cast<typename Layout::Shared *>(memory);
    if (threadIdx.x < ring_size) {
        shared.filled[threadIdx.x].start(1 + GATHER_THREADS);
        shared.drained[threadIdx.x].start(GROUPS * WARPGROUP / WARP);
        fence_async_proxy();
    }
    if (threadIdx.x == 0)
        prefetch_tile_map(weights.map);
    __syncthreads();
    if (g.is_gated)
        wait_for_previous();
    let_next_start();

    Block<T, CODE, TOKENS, GROUPS> block = {
        g, weights, shared, {reinterpret_cast<typename Layout::Stage *>(&shared + 1), ring_size}, tile_items};
    const int group = __shfl_sync(ALL_LANES, threadIdx.x / WARPGROUP, 0), helper = threadIdx.x - GROUPS * WARPGROUP;
    if (group < GROUPS)
        block.compute(group);
    else if (helper < GATHER_THREADS)
        block.gather_tokens(helper);
    else if (helper == GATHER_THREADS)
        block.fetch_weights(policy);
#endif
}

template <typename T, WeightCode CODE, int TOKENS, int GROUPS = 1>
bool launch_grouped(const Context &context, const Grouped &g, int stages, Error *error)
{
    using Layout = Tiling<CODE, TOKENS, GROUPS>;
    constexpr size_t FIXED_BYTES = sizeof(typename Layout::Shared), STAGE_BYTES = sizeof(typename Layout::Stage);
    const int ring_size = MIN(stages, int((context.shared_bytes_max - FIXED_BYTES) / STAGE_BYTES));
    const size_t shared_bytes = FIXED_BYTES + ring_size * STAGE_BYTES;
    const int fitting = (context.shared_bytes_max + RESERVED_SHARED_BYTES) / (shared_bytes + RESERVED_SHARED_BYTES);
    const int tile_items = DIVIDE_UP(g.outputs, GROUPS * pair_outputs(g));
    const int blocks = MIN(g.plan.tiles_max * tile_items, context.sm_count * MIN(fitting, Layout::SM_BLOCKS_MAX));
    /* Only an expert with a second tile reads its weights again. */
    const uint64_t policy = g.plan.rows * g.plan.row_terms <= g.plan.places * TOKENS / 2 ? EVICT_FIRST : EVICT_NORMAL;

    WeightTiles weights;
    const int weight_rows = g.plan.places * g.outputs * (g.is_gated ? 2 : 1);
    return describe_weight(&weights, g.weight, g.format, weight_rows, g.inputs, HALF_ROWS, error) &&
           launch(context, grouped_kernel<T, CODE, TOKENS, GROUPS>, {dim3(blocks), Layout::THREADS, shared_bytes},
                  error, g, weights, ring_size, tile_items, policy);
}

template <typename T, WeightCode CODE>
auto choose_launch(int tokens)
{
    if constexpr (CODE == CODE_NONE)
        if (tokens == 8 || tokens == 128)
            return tokens == 8 ? launch_grouped<T, CODE, 8> : launch_grouped<T, CODE, 128, 2>;
    CHECK(tokens >= TILED_CODES_TOKENS_MIN && tokens <= TILED_CODES_TOKENS_MAX);
    return tokens == 16   ? launch_grouped<T, CODE, 16>
           : tokens == 32 ? launch_grouped<T, CODE, 32>
                          : launch_grouped<T, CODE, 64>;
}

} // namespace

bool run_grouped_hopper(const Context &context, DType dtype, const Grouped &product, ExpertTiles tiles, Error *error)
{
    return with_narrow_type(dtype, [&](auto type) {
        return with_tile_code(product.format, [&](auto code) {
            return choose_launch<decltype(type), decltype(code)::value>(tiles.tokens)(
                context, product, product.is_gated ? tiles.gate_up_stages : tiles.down_stages, error);
        });
    });
}
