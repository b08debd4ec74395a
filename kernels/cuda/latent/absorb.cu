/* Multiplies each head's queries by that head's key weights, so that they can be scored against cached latents. Other
 * blocks of the same launch rotate the rest of the queries, and cache the rows' own entries. */
#include "kernels/cuda/attention/shared_tile.cuh"
#include "kernels/cuda/latent/kernels.cuh"
#include "kernels/cuda/latent/octets.cuh"
#include "kernels/cuda/wgmma.cuh"

namespace
{

/* A block takes ROW_WARPS * 16 rows. Along x come the blocks for their entries, then for each head those for COLUMNS of
 * its product each, and one for its rotation. The largest blocks fill the card with the products alone, so those do the
 * other two chores while their weights arrive. */
template <typename T, int COLUMNS, int ROW_WARPS, int COLUMN_WARPS>
struct Absorber {
    static constexpr int SLICES = LATENT_WIDTH / COLUMNS, ROWS = ROW_WARPS * WARP_ROWS;
    static constexpr int THREADS = ROW_WARPS * COLUMN_WARPS * WARP;
    static constexpr bool DOES_CHORES = ROW_WARPS == 8;
    static constexpr int ENTRY_SHARES = WARP_ROWS / COLUMN_WARPS, ENTRY_BLOCKS = DOES_CHORES ? 0 : ENTRY_SHARES;
    static constexpr int HEAD_BLOCKS = DOES_CHORES ? SLICES : SLICES + 1;
    using Weights = SharedTile<PLAIN_KEY_WIDTH, COLUMNS>;
    using Queries = uint32_t[PLAIN_KEY_WIDTH / 16][4];

    const LatentLayer<T> &layer;
    const LatentPlan &plan;
    int first_row; /* of the block */
    int end_row;

    __device__ int warp_row() const
    {
        return first_row + threadIdx.x / WARP % ROW_WARPS * WARP_ROWS;
    }

    __device__ static int warp_column()
    {
        return threadIdx.x / WARP / ROW_WARPS * TILE_COLUMNS;
    }

    __device__ int own_row(int half) const
    {
        return warp_row() + lane_row(half);
    }

    __device__ T *absorbed(int row, int head) const
    {
        return static_cast<T *>(plan.queries) + (size_t(row) * plan.heads + head) * ENTRY_WIDTH;
    }

    __device__ void store_entries(const Batch &batch, int share) const
    {
        const int row = first_row + threadIdx.x / WARP * ENTRY_SHARES + share;
        const int kv_index = row < end_row ? batch.row_kv_index[row] : 0;
        if (threadIdx.x == 0)
            prefetch_bulk(layer.norm, LATENT_WIDTH * sizeof(T));
        wait_for_previous();
        if (row < end_row)
            layer.store_entry(row, kv_index);
    }

    __device__ void rotate(int head) const
    {
        wait_for_previous();
        if (warp_column() > 0)
            return;
        constexpr int PIECE = 8, ROW_LANES = ROTATED_WIDTH / PIECE, AT_ONCE = WARP / ROW_LANES;
        const int first = warp_row() + threadIdx.x % WARP / ROW_LANES, column = threadIdx.x % ROW_LANES * PIECE;
        Vector<float, PIECE> pieces[WARP_ROWS / AT_ONCE];
#pragma unroll
        for (int i = 0; i < WARP_ROWS; i += AT_ONCE) {
            const int row = min(first + i, end_row - 1);
            pieces[i / AT_ONCE] =
                layer.template rotated<PIECE / 2>(layer.query(row, head) + PLAIN_KEY_WIDTH, row, column / 2);
        }
#pragma unroll
        for (int i = 0; i < WARP_ROWS; i += AT_ONCE)
            if (first + i < end_row)
                store_floats(absorbed(first + i, head) + LATENT_WIDTH + column, pieces[i / AT_ONCE]);
    }

    __device__ void store(const Fragments<TILE_COLUMNS> &sums, int head, int column) const
    {
#pragma unroll
        for (int half = 0; half < 2; half++)
            store_narrow(absorbed(own_row(half), head) + column, sums, half, column >= OCTET_QUERY_WIDTH,
                         own_row(half) < end_row);
    }

    __device__ void do_chores(const Batch &batch, int head, int slice) const
    {
        if (slice == 0)
            rotate(head);
        for (int share = gridDim.x - 1 - blockIdx.x; share < ENTRY_SHARES; share += gridDim.x)
            store_entries(batch, share);
    }

    static __device__ void request(Weights &weights, const LatentLayer<T> &layer, int head, int first_column)
    {
        weights.template request<THREADS>([&](int i) { return layer.key_weights(head, i) + first_column; },
                                          PLAIN_KEY_WIDTH, read_again_policy());
        commit_requests();
    }

    __device__ void multiply(Weights &weights, int head, int first_column) const
    {
        wait_for_previous();
        Queries queries;
#pragma unroll
        for (int half = 0; half < 2; half++)
            load_octets(queries, half, layer.query(min(own_row(half), end_row - 1), head));
        sort_octets(queries);
        wait_for_requests<0>();
#if COMPILING_FOR_HOPPER
        fence_async_proxy();
#endif
        __syncthreads();

#pragma unroll 1
        for (int column = warp_column(); column < COLUMNS; column += COLUMN_WARPS * TILE_COLUMNS) {
            Fragments<TILE_COLUMNS> sums = {};
            multiply_band(sums, queries, weights, column);
            store(sums, head, first_column + column);
        }
    }

    /* Whole warpgroups read the weights once for all their rows. */
    static __device__ void multiply_band(Fragments<TILE_COLUMNS> &sums, Queries &queries, Weights &weights, int column)
    {
        if constexpr (COMPILING_FOR_HOPPER && ROW_WARPS * WARP % WARPGROUP == 0) {
            const uint64_t band = wgmma_operand(weights.bands[column / TILE_COLUMNS]);
#pragma unroll
            for (auto &operand : queries)
                wgmma_pin(operand);
            wgmma_pin(flat(sums));
            wgmma_begin();
#pragma unroll
            for (int step = 0; step < PLAIN_KEY_WIDTH / 16; step++)
                wgmma<T, true>(flat(sums), queries[step], band + step * 16 * 8);
            wgmma_commit();
            wgmma_wait<0>();
            wgmma_pin(flat(sums));
        } else {
            const unsigned lane = threadIdx.x % WARP;
#pragma unroll
            for (int step = 0; step < PLAIN_KEY_WIDTH / 16; step++)
#pragma unroll
                for (int i = 0; i < TILE_COLUMNS / 8; i += 2) {
                    uint32_t right[4];
                    load_matrices_transposed(right, weights.piece(step * 16 + lane % 16, column / 8 + i + lane / 16));
                    mma_16x8x16<T>(sums[i], queries[step], right[0], right[1]);
                    mma_16x8x16<T>(sums[i + 1], queries[step], right[2], right[3]);
                }
        }
    }
};

/* Memory has little to do during these products, so each team's first pages are sent to L2. */
template <typename T>
__device__ void prefetch_first_pages(const LatentLayer<T> &layer, const LatentPlan &plan, const int *page_table)
{
    constexpr int PAGES = 2;
    const int blocks = gridDim.x * gridDim.y;
    for (int team = blockIdx.y * gridDim.x + blockIdx.x; team < plan.teams; team += blocks) {
        const Stretch &stretch = plan.stretches[1 + team];
        const int page = threadIdx.x % WARP;
        if (page < PAGES && page * PAGE_TOKENS < stretch.keys)
            prefetch_bulk(layer.entry(size_t(page_table[stretch.table_index + page]) * PAGE_TOKENS),
                          PAGE_TOKENS * ENTRY_WIDTH * sizeof(T));
    }
}

template <typename T, int COLUMNS, int ROW_WARPS, int COLUMN_WARPS>
__global__ void __launch_bounds__(Absorber<T, COLUMNS, ROW_WARPS, COLUMN_WARPS>::THREADS)
    absorb(LatentLayer<T> layer, LatentPlan plan, Batch batch)
{
    using Block = Absorber<T, COLUMNS, ROW_WARPS, COLUMN_WARPS>;
    extern __shared__ __align__(1024) char memory[];
    let_next_start();
    const int task = int(blockIdx.x) - Block::ENTRY_BLOCKS, head = task % plan.heads, slice = task / plan.heads;
    const bool multiplies = task >= 0 && slice < Block::SLICES;
    auto &weights = *reinterpret_cast<typename Block::Weights *>(memory);
    if (multiplies)
        Block::request(weights, layer, head, slice * COLUMNS);
    const BatchCounts counts = *batch.counts;
    const Block block = {layer, plan, plan.absorbed.first_row(counts) + int(blockIdx.y) * Block::ROWS,
                         plan.absorbed.end_row(counts)};
    const bool prefetches = threadIdx.x >= Block::THREADS - WARP && !plan.chosen_count;
    if (prefetches && !Block::DOES_CHORES)
        prefetch_first_pages(layer, plan, batch.page_table);

    if (task < 0) {
        block.store_entries(batch, blockIdx.x);
    } else if (block.first_row >= block.end_row) {
        wait_for_requests<0>();
        wait_for_previous();
    } else if (multiplies) {
        if constexpr (Block::DOES_CHORES)
            block.do_chores(batch, head, slice);
        block.multiply(weights, head, slice * COLUMNS);
    } else {
        block.rotate(head);
    }
    /* Large blocks keep the memory busy until here. */
    if (prefetches && Block::DOES_CHORES)
        prefetch_first_pages(layer, plan, batch.page_table);
}

template <typename T, int COLUMNS, int ROW_WARPS, int COLUMN_WARPS>
bool launch_absorb(const LatentStep &step, Error *error)
{
    using Block = Absorber<T, COLUMNS, ROW_WARPS, COLUMN_WARPS>;
    const dim3 blocks(Block::ENTRY_BLOCKS + step.plan.heads * Block::HEAD_BLOCKS,
                      DIVIDE_UP(step.absorbed_rows, Block::ROWS));
    return launch(step.context, absorb<T, COLUMNS, ROW_WARPS, COLUMN_WARPS>,
                  {blocks, Block::THREADS, sizeof(typename Block::Weights)}, error, LatentLayer<T>(step.op), step.plan,
                  step.batch);
}

} // namespace

bool run_absorb(const LatentStep &step, Error *error)
{
    return with_narrow_type(step.op.spec.kv_dtype, [&](auto zero) {
        using T = decltype(zero);
        /* Decode takes whole SMs, and starts early only on those that a few wide blocks leave free. */
        if (step.absorbed_rows <= WARP_ROWS)
            return launch_absorb<T, 256, 1, 4>(step, error);
        return step.has_many_queries(8 * WARP_ROWS) ? launch_absorb<T, 256, 8, 1>(step, error)
                                                    : launch_absorb<T, 64, 4, 1>(step, error);
    });
}
