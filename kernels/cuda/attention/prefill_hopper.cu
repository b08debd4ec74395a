/* Prefill for Hopper. One thread claims tiles and has the copy engine bring their queries, keys and values, and
 * key_loop.cuh does the arithmetic. */
#include "kernels/cuda/attention/kernels.cuh"
#include "kernels/cuda/attention/key_loop.cuh"
#include "kernels/cuda/attention/tile_rows.cuh"

namespace
{

/* Narrow heads have half the products for the same softmax, so a third warpgroup is needed to cover it. */
constexpr int consumers(int head_width)
{
    return head_width == 64 ? 3 : 2;
}

constexpr int tile_rows(int head_width)
{
    return consumers(head_width) * CONSUMER_ROWS;
}

constexpr int block_threads(int head_width)
{
    return (consumers(head_width) + 1) * WARPGROUP;
}

template <int WIDTH>
struct Shared {
    static constexpr unsigned STAGES = 2;
    Buffers<SharedTile<tile_rows(WIDTH), WIDTH>, STAGES> queries;
    KeyBuffers<WIDTH, WIDTH> kv;
    Buffers<Tile, STAGES> tiles; /* goes with the queries; one with no rows ends the kernel */
    BufferBarriers<STAGES> query_barriers;
};

template <typename T>
struct Arguments {
    CUtensorMap qkv_map, kv_map;
    Layer<T> layer;
    Plan plan;
    const int *page_table;
};

template <typename T, int WIDTH>
struct Producer {
    const Arguments<T> &arguments;
    Shared<WIDTH> &shared;

    /* Past the end the last page stands in: its keys are masked, and its values are finite. */
    __device__ int2 pages_at(const Tile &tile, int key) const
    {
        const int *table = arguments.page_table + tile.table_index;
        const unsigned last_key = tile.end_key - 1;
        return {table[min(key, last_key) / PAGE_TOKENS], table[min(key + PAGE_TOKENS, last_key) / PAGE_TOKENS]};
    }

    __device__ void copy_pages(SharedTile<KEY_TILE, WIDTH> &to, Barrier &arrival, int2 pages, int plane) const
    {
        arrival.arrive_expecting(sizeof(to));
#pragma unroll
        for (int half = 0; half < 2; half++) {
            const int row = arguments.layer.first_pool_row(half ? pages.y : pages.x, plane);
#pragma unroll
            for (int band = 0; band < to.BANDS; band++)
                copy_tile(to.bands[band][half * PAGE_TOKENS], arguments.kv_map, row, band * TILE_COLUMNS, arrival,
                          EVICT_NORMAL);
        }
    }

    __device__ void copy_queries(const Tile &tile, unsigned use) const
    {
        auto &to = shared.queries[use];
        Barrier &arrival = shared.query_barriers.acquire(use);
        shared.tiles[use] = tile;
        arrival.arrive_expecting(sizeof(to));
#pragma unroll 1
        for (int head = 0; head < arguments.plan.tile_heads; head++)
#pragma unroll
            for (int band = 0; band < to.BANDS; band++)
                copy_tile(to.bands[band][head * arguments.plan.tile_tokens], arguments.qkv_map, tile.first_row,
                          (tile.first_head + head) * WIDTH + band * TILE_COLUMNS, arrival, EVICT_FIRST);
    }

    /* Keys go one tile ahead of values, which is the order in which they are needed. */
    __device__ void copy_keys_and_values(const Tile &tile, int2 pages, unsigned &use) const
    {
        copy_pages(shared.kv.keys[use], shared.kv.key_barriers.acquire(use), pages, tile.kv_head);
#pragma unroll 1
        for (int key = tile.first_key + KEY_TILE; key < tile.end_key + KEY_TILE; key += KEY_TILE, use++) {
            const int2 next_pages = pages_at(tile, key);
            if (key < tile.end_key)
                copy_pages(shared.kv.keys[use + 1], shared.kv.key_barriers.acquire(use + 1), next_pages, tile.kv_head);
            copy_pages(shared.kv.values[use], shared.kv.value_barriers.acquire(use), pages,
                       arguments.layer.kv_heads + tile.kv_head);
            pages = next_pages;
        }
    }

    __device__ void run() const
    {
        prefetch_tile_map(arguments.qkv_map);
        prefetch_tile_map(arguments.kv_map);
        const int tiles = arguments.plan.counts->tiles;
        wait_for_previous();

        unsigned query_use = 0, key_use = 0;
        for (int index = blockIdx.x; index < tiles; query_use++) {
            const Tile tile = arguments.plan.tiles[index];
            const int2 first_pages = pages_at(tile, tile.first_key);
            copy_queries(tile, query_use);
            copy_keys_and_values(tile, first_pages, key_use);
            index = claim_tile(&arguments.plan.counts->claims, tiles);
        }
        Barrier &arrival = shared.query_barriers.acquire(query_use);
        shared.tiles[query_use].rows = 0;
        arrival.arrive();
    }
};

template <typename T, int WIDTH>
struct Consumer {
    static constexpr int CONSUMERS = consumers(WIDTH);

    const Arguments<T> &arguments;
    Shared<WIDTH> &shared;
    const KeyLoop<T, CONSUMERS, WIDTH, WIDTH> loop;
    const WarpRows rows;

    __device__ Consumer(const Arguments<T> &arguments, Shared<WIDTH> &shared, int warp)
        : arguments(arguments), shared(shared), loop{shared.kv, warp / 4, arguments.layer.scale},
          rows(arguments.plan, warp)
    {
    }

    __device__ void attend(const Tile &tile, SharedTile<tile_rows(WIDTH), WIDTH> &queries, unsigned &use) const
    {
        const KeyRange range = {tile.first_key, tile.end_key, tile.first_position + 1};
        Fragments<WIDTH> totals = {};
        Softmax softmax;
        rows.rotate(arguments.layer, tile, queries);
        fence_async_proxy();
        sync_named<WARPGROUP>(1 + CONSUMERS + loop.number);
        loop.run(
            totals, softmax, queries, range, use, [&](int half, int key) { return rows.visible_keys(tile, half, key); },
            [] {});
        rows.store(arguments.layer, arguments.plan, tile, totals, softmax, queries, [] { fence_async_proxy(); });
    }

    __device__ void run() const
    {
        loop.begin();
        wait_for_previous();
        for (unsigned query_use = 0, key_use = 0;; query_use++) {
            shared.query_barriers.wait(query_use);
            if (shared.tiles[query_use].rows == 0)
                return;
            attend(shared.tiles[query_use], shared.queries[query_use], key_use);
            __syncwarp();
            shared.query_barriers.release(query_use);
        }
    }
};

template <typename T, int WIDTH>
__global__ void __launch_bounds__(block_threads(WIDTH), 1)
    prefill([[maybe_unused]] const __grid_constant__ Arguments<T> arguments)
{
#if COMPILING_FOR_HOPPER
    extern __shared__ __align__(1024) char memory[];
    auto &shared = *reinterpret_cast<Shared<WIDTH> *>(memory);
    constexpr int CONSUMER_WARPS = tile_rows(WIDTH) / WARP_ROWS;
    let_next_start();
    if (threadIdx.x == 0) {
        shared.query_barriers.start(CONSUMER_WARPS);
        shared.kv.start(CONSUMER_WARPS);
        fence_async_proxy();
    }
    __syncthreads();

    const int warp = uniform_warp();
    if (warp < 4) {
        asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(consumers(WIDTH) == 2 ? 40 : 32));
        if (threadIdx.x == 0)
            Producer<T, WIDTH>{arguments, shared}.run();
    } else {
        asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(consumers(WIDTH) == 2 ? 232 : 160));
        Consumer<T, WIDTH>(arguments, shared, warp - 4).run();
    }
#endif
}

} // namespace

int prefill_hopper_tile_rows(int head_width)
{
    return tile_rows(head_width);
}

bool run_prefill_hopper(const LayerStep &step, Error *error)
{
    return with_head_type(step.op.spec, [&](auto zero, auto width) {
        using T = decltype(zero);
        const Tensor &qkv = *step.op.qkv;
        Arguments<T> arguments = {{}, {}, Layer<T>(step.op), step.plan, step.batch.page_table};
        const Grid grid = {dim3(step.plan.prefill_blocks), block_threads(width), sizeof(Shared<width>)};
        return describe_tiles(&arguments.qkv_map, qkv.data, step.rows, qkv.columns, step.plan.tile_tokens, error) &&
               describe_pool(&arguments.kv_map, step.op, PAGE_TOKENS, error) &&
               launch(step.context, prefill<T, width>, grid, error, arguments);
    });
}
