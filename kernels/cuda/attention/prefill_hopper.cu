/* Prefill for Hopper. One thread claims tiles and has the copy engine bring their queries, keys and values, and
 * key_loop.cuh does the arithmetic. The keys and values of an 8-bit pool go through widener.cuh on their way. */
#include "kernels/cuda/attention/kernels.cuh"
#include "kernels/cuda/attention/key_loop.cuh"
#include "kernels/cuda/attention/tile_rows.cuh"
#include "kernels/cuda/attention/widener.cuh"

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

template <typename Stored, int WIDTH>
struct Shared {
    static constexpr unsigned STAGES = 2;
    Buffers<SharedTile<tile_rows(WIDTH), WIDTH>, STAGES> queries;
    KeyBuffers<WIDTH, WIDTH> kv;
    Buffers<Tile, STAGES> tiles; /* goes with the queries; one with no rows ends the kernel */
    BufferBarriers<STAGES> query_barriers;
};

template <int WIDTH>
struct Shared<uint8_t, WIDTH> : Shared<__half, WIDTH> {
    ByteQueue<WIDTH> queue;
};

static_assert(sizeof(Shared<uint8_t, 128>) <= 227 << 10, "more shared memory than Hopper gives a block");

template <typename T, typename Stored>
struct Arguments {
    CUtensorMap qkv_map, kv_map;
    Layer<T, Stored> layer;
    Plan plan;
    const int *page_table;
    Trees trees;
    ByteFormat format;
};

template <typename T, typename Stored, int WIDTH>
struct Producer {
    const Arguments<T, Stored> &arguments;
    Shared<Stored, WIDTH> &shared;
    unsigned queue_use = 0;

    /* Past the end the last page stands in: its keys are masked, and its values are finite. */
    __device__ int2 pages_at(const Tile &tile, int key) const
    {
        const int *table = arguments.page_table + tile.table_index;
        const unsigned last_key = tile.end_key - 1;
        return {table[min(key, last_key) / PAGE_TOKENS], table[min(key + PAGE_TOKENS, last_key) / PAGE_TOKENS]};
    }

    __device__ void copy_pages(SharedTile<KEY_TILE, WIDTH> &to, Barrier &arrival, int2 pages, int plane) const
    {
        copy_key_tile(to, arguments.kv_map, arguments.layer.first_pool_row(pages.x, plane),
                      arguments.layer.first_pool_row(pages.y, plane), arrival);
    }

    template <Queued CONTENT>
    __device__ void request(unsigned use, int2 pages, int kv_head)
    {
        const Layer<T, Stored> &layer = arguments.layer;
        if constexpr (IS_BYTE<Stored>) {
            const int plane = (CONTENT == Queued::KEYS ? 0 : layer.kv_heads) + kv_head;
            shared.queue.push(queue_use++, CONTENT, arguments.kv_map, int(layer.first_pool_row(pages.x, plane)),
                              int(layer.first_pool_row(pages.y, plane)));
        } else if constexpr (CONTENT == Queued::KEYS) {
            copy_pages(shared.kv.keys[use], shared.kv.key_barriers.acquire(use), pages, kv_head);
        } else {
            copy_pages(shared.kv.values[use], shared.kv.value_barriers.acquire(use), pages, layer.kv_heads + kv_head);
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
    __device__ void copy_keys_and_values(const Tile &tile, int2 pages, unsigned &use)
    {
        request<Queued::KEYS>(use, pages, tile.kv_head);
#pragma unroll 1
        for (int key = tile.first_key + KEY_TILE; key < tile.end_key + KEY_TILE; key += KEY_TILE, use++) {
            const int2 next_pages = pages_at(tile, key);
            if (key < tile.end_key)
                request<Queued::KEYS>(use + 1, next_pages, tile.kv_head);
            request<Queued::VALUES>(use, pages, tile.kv_head);
            pages = next_pages;
        }
    }

    /* A few rows over a short context are all latency. */
    __device__ void prefetch_start(const Tile &tile) const
    {
        constexpr int PAGES = 6;
        const Layer<T, Stored> &layer = arguments.layer;
        const int *table = arguments.page_table + tile.table_index + tile.first_key / PAGE_TOKENS;
        const int pages = min(PAGES, DIVIDE_UP(tile.end_key - tile.first_key, PAGE_TOKENS));
#pragma unroll 1
        for (int i = 0; i < 2 * pages; i++)
            prefetch_bulk(layer.cached(table[i / 2], i % 2 * layer.kv_heads + tile.kv_head),
                          PAGE_TOKENS * WIDTH * sizeof(Stored));
    }

    __device__ void run()
    {
        prefetch_tile_map(arguments.qkv_map);
        prefetch_tile_map(arguments.kv_map);
        const int tiles = arguments.plan.counts->tiles, blocks = arguments.plan.counts->blocks;
        if (int(blockIdx.x) < tiles)
            prefetch_start(arguments.plan.tiles[blockIdx.x]);
        wait_for_previous();

        unsigned query_use = 0, key_use = 0;
        for (int index = blockIdx.x; index < tiles; query_use++) {
            const Tile tile = arguments.plan.tiles[index];
            const int2 first_pages = pages_at(tile, tile.first_key);
            copy_queries(tile, query_use);
            copy_keys_and_values(tile, first_pages, key_use);
            index = claim_tile(&arguments.plan.counts->claims, tiles, blocks);
        }
        Barrier &arrival = shared.query_barriers.acquire(query_use);
        shared.tiles[query_use].rows = 0;
        arrival.arrive();
        if constexpr (IS_BYTE<Stored>)
            shared.queue.close(queue_use);
    }
};

template <typename T, typename Stored, int WIDTH>
struct Consumer {
    static constexpr int CONSUMERS = consumers(WIDTH);

    const Arguments<T, Stored> &arguments;
    Shared<Stored, WIDTH> &shared;
    const PoolScales scales;
    const KeyLoop<Operand<Stored>, CONSUMERS, WIDTH, WIDTH> loop;
    const WarpRows rows;

    __device__ Consumer(const Arguments<T, Stored> &arguments, Shared<Stored, WIDTH> &shared, int warp)
        : arguments(arguments), shared(shared),
          scales(pool_scales<Stored>(arguments.format)), loop{shared.kv, warp / 4, arguments.layer.scale * scales.key},
          rows(arguments.plan, warp)
    {
    }

    __device__ void attend(const Tile &tile, SharedTile<tile_rows(WIDTH), WIDTH> &queries, unsigned &use) const
    {
        const KeyRange range = {tile.first_key, tile.end_key, tile.first_position + 1 - arguments.trees.reach};
        Fragments<WIDTH> totals = {};
        Softmax softmax;
        rows.rotate(arguments.layer, tile, queries);
        fence_async_proxy();
        sync_named<WARPGROUP>(1 + CONSUMERS + loop.number);
        auto mask = [&](Fragments<KEY_TILE> &scores, int key, bool is_masked) {
            if (is_masked)
                rows.mask(scores, tile, arguments.trees, key);
        };
        loop.run(totals, softmax, queries, range, use, mask, [] {});
        if constexpr (IS_BYTE<Stored>) {
#pragma unroll
            for (float &total : flat(totals))
                total *= scales.value;
        }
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

template <typename T, typename Stored, int WIDTH>
__global__ void __launch_bounds__(block_threads(WIDTH), 1)
    prefill([[maybe_unused]] const __grid_constant__ Arguments<T, Stored> arguments)
{
#if COMPILING_FOR_HOPPER
    extern __shared__ __align__(1024) char memory[];
    auto &shared = *reinterpret_cast<Shared<Stored, WIDTH> *>(memory);
    constexpr int CONSUMER_WARPS = tile_rows(WIDTH) / WARP_ROWS;
    /* An idle block makes room for the next kernel. The first one stays, since some block must wait. */
    const PrefillCounts &counts = *arguments.plan.counts;
    const bool is_beside_decode = counts.is_beside_decode;
    if (blockIdx.x > 0 && int(blockIdx.x) >= counts.blocks)
        return;
    if (!is_beside_decode)
        let_next_start();
    if (threadIdx.x == 0) {
        shared.query_barriers.start(CONSUMER_WARPS);
        shared.kv.start(CONSUMER_WARPS, IS_BYTE<Stored> ? WIDENER_WARPS : 1);
        if constexpr (IS_BYTE<Stored>)
            shared.queue.barriers.start(WIDENER_WARPS);
        fence_async_proxy();
    }
    if (is_beside_decode) {
        wait_for_previous();
        let_next_start();
    }
    __syncthreads();

    const int warp = uniform_warp();
    if (warp < 4) {
        asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(consumers(WIDTH) == 2 ? 40 : 32));
        if (threadIdx.x == 0)
            Producer<T, Stored, WIDTH>{arguments, shared}.run();
        else if constexpr (IS_BYTE<Stored>)
            if (warp > 0)
                Widener<WIDTH>{shared.queue, shared.kv, unsigned(warp - 1)}.run(arguments.format);
    } else {
        asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(consumers(WIDTH) == 2 ? 232 : 160));
        Consumer<T, Stored, WIDTH>(arguments, shared, warp - 4).run();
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
    return with_pool_types(step.op, [&](auto zero, auto stored, auto width) {
        using T = decltype(zero);
        using Stored = decltype(stored);
        const Tensor &qkv = *step.op.qkv;
        Arguments<T, Stored> arguments = {
            {}, {}, Layer<T, Stored>(step.op), step.plan, step.batch.page_table, Trees(step), ByteFormat(step.op)};
        const Grid grid = {dim3(step.plan.prefill_blocks), block_threads(width), sizeof(Shared<Stored, width>)};
        return describe_tiles(&arguments.qkv_map, qkv.data, step.rows, qkv.columns, step.plan.tile_tokens, error) &&
               (IS_BYTE<Stored> ? ByteQueue<width>::describe(&arguments.kv_map, *step.op.kv, error)
                                : describe_pool(&arguments.kv_map, step.op, PAGE_TOKENS, error)) &&
               launch(step.context, prefill<T, Stored, width>, grid, error, arguments);
    });
}
