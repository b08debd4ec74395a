/* Prefill for Hopper, after FlashAttention-3 (Shah and others, 2024).
 *
 * One thread claims tiles and has the copy engine bring their queries, keys and values. Each consumer warpgroup owns
 * 64 rows. It weighs one key tile's scores while the tensor cores add up the previous tile's values, and the
 * warpgroups take turns to issue, so that one's softmax runs beside another's products. */
#include "kernels/cuda/attention/kernels.cuh"
#include "kernels/cuda/attention/tile_rows.cuh"
#include "kernels/cuda/wgmma.cuh"

namespace
{

constexpr int CONSUMER_ROWS = 64;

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

/* Buffers that the producer fills and the consumers empty in turn. Both sides number their uses from zero. */
template <typename Buffer, unsigned STAGES>
struct Ring {
    Buffer buffers[STAGES];

    __device__ Buffer &operator[](unsigned use)
    {
        return buffers[use % STAGES];
    }
};

template <unsigned STAGES>
struct RingBarriers {
    Barrier full[STAGES], empty[STAGES];

    __device__ void start(int consumer_warps)
    {
        for (unsigned stage = 0; stage < STAGES; stage++) {
            full[stage].start(1);
            empty[stage].start(consumer_warps);
        }
    }

    /* Returns the barrier that the copies must complete on. */
    __device__ Barrier &acquire(unsigned use)
    {
        empty[use % STAGES].wait(use / STAGES + 1);
        return full[use % STAGES];
    }

    __device__ void wait(unsigned use)
    {
        full[use % STAGES].wait(use / STAGES);
    }

    __device__ void release(unsigned use)
    {
        if (threadIdx.x % WARP == 0)
            empty[use % STAGES].arrive();
    }
};

template <int WIDTH>
struct Shared {
    static constexpr unsigned STAGES = 2;
    Ring<SharedTile<tile_rows(WIDTH), WIDTH>, STAGES> queries;
    Ring<SharedTile<KEY_TILE, WIDTH>, STAGES> keys, values;
    Ring<Tile, STAGES> tiles; /* goes with the queries; one with no rows ends the kernel */
    RingBarriers<STAGES> query_barriers, key_barriers, value_barriers;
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
        copy_pages(shared.keys[use], shared.key_barriers.acquire(use), pages, tile.kv_head);
#pragma unroll 1
        for (int key = tile.first_key + KEY_TILE; key < tile.end_key + KEY_TILE; key += KEY_TILE, use++) {
            const int2 next_pages = pages_at(tile, key);
            if (key < tile.end_key)
                copy_pages(shared.keys[use + 1], shared.key_barriers.acquire(use + 1), next_pages, tile.kv_head);
            copy_pages(shared.values[use], shared.value_barriers.acquire(use), pages,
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
            index = claim_tile(arguments.plan, tiles);
        }
        Barrier &arrival = shared.query_barriers.acquire(query_use);
        shared.tiles[query_use].rows = 0;
        arrival.arrive();
    }
};

template <int COUNT>
__device__ float (&flat(float (&fragments)[COUNT][4]))[COUNT * 4]
{
    return reinterpret_cast<float(&)[COUNT * 4]>(fragments);
}

template <typename T, int WIDTH>
struct Consumer {
    static constexpr int CONSUMERS = consumers(WIDTH);
    using Weights = uint32_t[KEY_TILE / 16][4];

    const Arguments<T> &arguments;
    Shared<WIDTH> &shared;
    const int number;
    const WarpRows rows;

    __device__ Consumer(const Arguments<T> &arguments, Shared<WIDTH> &shared, int warp)
        : arguments(arguments), shared(shared), number(warp / 4), rows(arguments.plan, warp)
    {
    }

    __device__ void wait_for_turn() const
    {
        sync_named<2 * WARPGROUP>(1 + number);
    }

    __device__ void pass_turn() const
    {
        asm volatile("bar.arrive %0, %1;" ::"r"(number + 1 == CONSUMERS ? 1 : number + 2), "n"(2 * WARPGROUP));
    }

    /* An operand moves on in pieces of 16 bytes, of which a band's row has 8. */
    __device__ void start_scores(Fragments<KEY_TILE> &scores, uint64_t queries, unsigned use) const
    {
        const uint64_t keys = wgmma_operand(&shared.keys[use]);
        wgmma_begin();
#pragma unroll
        for (int piece = 0; piece < WIDTH / 8; piece += 2)
            wgmma<T>(flat(scores), queries + piece / 8 * tile_rows(WIDTH) * 8 + piece % 8,
                     keys + piece / 8 * KEY_TILE * 8 + piece % 8, piece > 0);
        wgmma_commit();
    }

    __device__ void start_totals(Fragments<WIDTH> &totals, const Weights &weights, unsigned use) const
    {
        const uint64_t values = wgmma_operand(&shared.values[use], KEY_TILE * TILE_ROW_BYTES);
        shared.value_barriers.wait(use);
        wgmma_pin(flat(totals));
        wgmma_begin();
#pragma unroll
        for (int i = 0; i < KEY_TILE / 16; i++)
            wgmma<T, true>(flat(totals), weights[i], values + i * 16 * 8);
        wgmma_commit();
    }

    template <bool MASKED>
    __device__ void weigh(Softmax &softmax, Fragments<KEY_TILE> &scores, const Tile &tile, int key, unsigned use) const
    {
        wgmma_pin(flat(scores));
        shared.key_barriers.release(use);
        if (MASKED)
            mask_scores(scores, {rows.visible_keys(tile, 0, key), rows.visible_keys(tile, 1, key)});
        softmax.weigh(scores, arguments.layer.scale);
    }

    __device__ void finish_totals(Fragments<WIDTH> &totals, unsigned use) const
    {
        wgmma_wait<0>();
        wgmma_pin(flat(totals));
        shared.value_barriers.release(use);
    }

    __device__ void attend(const Tile &tile, SharedTile<tile_rows(WIDTH), WIDTH> &query_tile, unsigned &use) const
    {
        const uint64_t queries = wgmma_operand(query_tile.bands[0][number * CONSUMER_ROWS]);
        const int end_key = tile.end_key, last_unmasked_key = min(tile.first_position + 1, end_key) - KEY_TILE;
        int key = tile.first_key;
        Fragments<KEY_TILE> scores;
        Fragments<WIDTH> totals = {};
        Weights weights;
        Softmax softmax;

        rows.rotate(arguments.layer, tile, query_tile);
        fence_async_proxy();
        sync_named<WARPGROUP>(1 + CONSUMERS + number);
        shared.key_barriers.wait(use);
        start_scores(scores, queries, use);
        wgmma_wait<0>();
        weigh<true>(softmax, scores, tile, key, use);
        pack_weights<T>(weights, scores);

        auto next_keys = [&](auto masked) {
            shared.key_barriers.wait(use + 1);
            wait_for_turn();
            start_scores(scores, queries, use + 1);
            start_totals(totals, weights, use);
            pass_turn();
            wgmma_wait<1>();
            weigh<masked>(softmax, scores, tile, key, use + 1);
            wgmma_pin(flat(scores));
            finish_totals(totals, use++);
            softmax.correct(totals);
            pack_weights<T>(weights, scores);
        };
#pragma unroll 1
        for (key += KEY_TILE; key <= last_unmasked_key; key += KEY_TILE)
            next_keys(std::false_type());
#pragma unroll 1
        for (; key < end_key; key += KEY_TILE)
            next_keys(std::true_type());

        start_totals(totals, weights, use);
        finish_totals(totals, use++);
        rows.store(arguments.layer, arguments.plan, tile, totals, softmax, query_tile, [] { fence_async_proxy(); });
    }

    __device__ void run() const
    {
        if (number == CONSUMERS - 1)
            pass_turn();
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
        shared.key_barriers.start(CONSUMER_WARPS);
        shared.value_barriers.start(CONSUMER_WARPS);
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
