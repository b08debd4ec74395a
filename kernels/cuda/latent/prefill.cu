/* Attention of the long sequences over one chunk's expanded keys and values. A tile is some rows of one head. The
 * rotated part of each key comes straight from the cache. */
#include "kernels/cuda/attention/key_loop.cuh"
#include "kernels/cuda/latent/kernels.cuh"
#include "kernels/cuda/latent/octets.cuh"

#if !COMPILING_FOR_HOPPER
#pragma nv_diag_suppress declared_but_not_referenced /* the kernel is empty */
#endif

namespace
{

constexpr int CONSUMERS = PROMPT_TILE_ROWS / CONSUMER_ROWS;
constexpr int THREADS = (CONSUMERS + 1) * WARPGROUP;
constexpr int KEY_WIDTH = PLAIN_KEY_WIDTH + ROTATED_WIDTH;
constexpr int EXPANDED_WIDTH = PLAIN_KEY_WIDTH + VALUE_WIDTH;
/* How many keys and values of one head can be counted on to stay in L2. */
constexpr int CACHE_TOKENS = (16 << 20) / (EXPANDED_WIDTH * 2);

/* Keys and positions are counted within the sequence. */
struct PromptTile {
    int first_row;
    int rows; /* 0 ends the kernel */
    int head;
    int first_position;
    int first_key; /* 0, unless earlier chunks have left results to merge with */
    int end_key;
};

struct Shared {
    SharedTile<PROMPT_TILE_ROWS, KEY_WIDTH> queries;
    KeyBuffers<KEY_WIDTH, VALUE_WIDTH> kv;
    PromptTile tile;
    BufferBarriers<1> query_barriers;
};

template <typename T>
struct Arguments {
    CUtensorMap queries_map, expanded_map, kv_map;
    LatentLayer<T> layer;
    LatentPlan plan;
    const int *page_table;
    Chunk chunk;
};

template <typename T>
struct Producer {
    const Arguments<T> &arguments;
    Shared &shared;

    /* The longest tiles go first, so that the kernel ends evenly, but among only as many heads as fit in L2. */
    __device__ PromptTile describe(const Prompt &prompt, int index) const
    {
        const int first_key = max(arguments.chunk.first_page - prompt.first_page, 0) * PAGE_TOKENS;
        const int end_page = arguments.chunk.first_page + arguments.chunk.pages - prompt.first_page;
        const int end_key = min(end_page * PAGE_TOKENS, prompt.kv_length);
        const int heads = arguments.plan.heads, row_tiles = DIVIDE_UP(prompt.rows, PROMPT_TILE_ROWS);
        const int band_heads = min(heads, max(1, CACHE_TOKENS / (end_key - first_key)));
        const int first_head = index / (band_heads * row_tiles) * band_heads, in_band = index - first_head * row_tiles;
        const int heads_here = min(band_heads, heads - first_head);
        const int row = (row_tiles - 1 - in_band / heads_here) * PROMPT_TILE_ROWS;
        const int rows = min(PROMPT_TILE_ROWS, prompt.rows - row), position = prompt.kv_length - prompt.rows + row;
        return {prompt.first_row + row,       rows, first_head + in_band % heads_here, position, first_key,
                min(end_key, position + rows)};
    }

    /* Past the end the last page stands in: its keys are masked, and its values are finite. */
    __device__ static int page_at(const PromptTile &tile, int key, int half)
    {
        return min(key + half * PAGE_TOKENS, tile.end_key - 1) / PAGE_TOKENS;
    }

    template <int WIDTH>
    __device__ void copy_expanded(SharedTile<KEY_TILE, WIDTH> &to, Barrier &arrival, const Prompt &prompt,
                                  const PromptTile &tile, int key, int column) const
    {
        static_assert(PLAIN_KEY_WIDTH == VALUE_WIDTH);
        arrival.arrive_expecting(sizeof(to));
#pragma unroll
        for (int half = 0; half < 2; half++) {
            const int page = prompt.first_page - arguments.chunk.first_page + page_at(tile, key, half);
#pragma unroll
            for (int band = 0; band < VALUE_WIDTH / TILE_COLUMNS; band++)
                copy_tile(to.bands[band][half * PAGE_TOKENS], arguments.expanded_map, page * PAGE_TOKENS,
                          tile.head * EXPANDED_WIDTH + column + band * TILE_COLUMNS, arrival, EVICT_NORMAL);
        }
    }

    __device__ void copy_keys(const Prompt &prompt, const PromptTile &tile, int key, unsigned use) const
    {
        const int *table = arguments.page_table + prompt.table_index;
        const int pages[] = {table[page_at(tile, key, 0)], table[page_at(tile, key, 1)]};
        auto &to = shared.kv.keys[use];
        Barrier &arrival = shared.kv.key_barriers.acquire(use);
        copy_expanded(to, arrival, prompt, tile, key, 0);
#pragma unroll
        for (int half = 0; half < 2; half++)
            copy_tile(to.bands[to.BANDS - 1][half * PAGE_TOKENS], arguments.kv_map, pages[half] * PAGE_TOKENS,
                      LATENT_WIDTH, arrival, EVICT_NORMAL);
    }

    __device__ void copy_queries(const PromptTile &tile, unsigned use) const
    {
        Barrier &arrival = shared.query_barriers.acquire(use);
        shared.tile = tile;
        arrival.arrive_expecting(sizeof(shared.queries));
#pragma unroll
        for (int band = 0; band < shared.queries.BANDS; band++)
            copy_tile(shared.queries.bands[band], arguments.queries_map, tile.first_row,
                      tile.head * KEY_WIDTH + band * TILE_COLUMNS, arrival, EVICT_FIRST);
    }

    /* Keys go one tile ahead of values, which is the order in which they are needed. */
    __device__ void copy(const Prompt &prompt, const PromptTile &tile, unsigned query_use, unsigned &use) const
    {
        copy_keys(prompt, tile, tile.first_key, use);
        copy_queries(tile, query_use);
#pragma unroll 1
        for (int key = tile.first_key; key < tile.end_key; key += KEY_TILE, use++) {
            if (key + KEY_TILE < tile.end_key)
                copy_keys(prompt, tile, key + KEY_TILE, use + 1);
            copy_expanded(shared.kv.values[use], shared.kv.value_barriers.acquire(use), prompt, tile, key,
                          PLAIN_KEY_WIDTH);
        }
    }

    __device__ void run() const
    {
        const LatentPlan &plan = arguments.plan;
        const Chunk chunk = arguments.chunk;
        const Prompt *totals = plan.prompts + plan.counts->prompts;
        auto prompt_with = [&](int page) {
            return &find_last(plan.prompts, int(totals - plan.prompts) + 1, &Prompt::first_page, page);
        };
        const Prompt *prompt = prompt_with(chunk.first_page), *last = prompt_with(chunk.first_page + chunk.pages - 1);
        const int first_tile = prompt->first_tile, tiles = (last == totals ? last : last + 1)->first_tile - first_tile;
        wait_for_previous();

        unsigned query_use = 0, key_use = 0;
        for (int index = blockIdx.x; index < tiles; index = claim_tile(&plan.counts->claims, tiles)) {
            while (prompt[1].first_tile <= first_tile + index)
                prompt++;
            const Prompt own = *prompt;
            const PromptTile tile = describe(own, first_tile + index - own.first_tile);
            if (tile.first_key < tile.end_key)
                copy(own, tile, query_use++, key_use);
        }
        Barrier &arrival = shared.query_barriers.acquire(query_use);
        shared.tile.rows = 0;
        arrival.arrive();
    }
};

template <typename T>
struct Consumer {
    const Arguments<T> &arguments;
    Shared &shared;
    const int warp;
    const KeyLoop<T, CONSUMERS, KEY_WIDTH, VALUE_WIDTH> loop = {shared.kv, warp / 4, arguments.layer.scale};

    __device__ int own_row(int half) const
    {
        return warp * WARP_ROWS + lane_row(half);
    }

    __device__ float &log_sum(const PromptTile &tile, int half) const
    {
        return arguments.plan.log_sums[size_t(tile.first_row + own_row(half)) * arguments.plan.heads + tile.head];
    }

    /* To the softmax, the earlier chunks are one key whose score is their log-sum and whose value is their result. */
    __device__ Softmax resume(const PromptTile &tile) const
    {
        Softmax softmax;
#pragma unroll
        for (int half = 0; half < 2; half++) {
            if (tile.first_key == 0 || own_row(half) >= tile.rows)
                continue;
            softmax.max[half] = log_sum(tile, half);
            softmax.lane_sum[half] = threadIdx.x % 4 == 0;
        }
        return softmax;
    }

    __device__ void store(const PromptTile &tile, const Fragments<VALUE_WIDTH> &totals, const Softmax &softmax) const
    {
#pragma unroll
        for (int half = 0; half < 2; half++) {
            const bool is_real = own_row(half) < tile.rows, merges = is_real && tile.first_key > 0;
            const float earlier_weight = merges ? power_of_2(log_sum(tile, half) - softmax.max[half]) : 0;
            __syncwarp();
            const float sum = softmax.sum(half), inverse = __fdividef(1, sum);
            if (!is_real)
                continue;
            T *out = arguments.layer.output(tile.first_row + own_row(half), tile.head) + threadIdx.x % 4 * 2;
            Vector<float, 2> pairs[VALUE_WIDTH / 8];
#pragma unroll
            for (int i = 0; i < VALUE_WIDTH / 8; i++)
                pairs[i] = merges ? load_floats<2>(out + i * 8) : Vector<float, 2>{};
#pragma unroll
            for (int i = 0; i < VALUE_WIDTH / 8; i++) {
                for (int j = 0; j < 2; j++)
                    pairs[i].at[j] = (pairs[i].at[j] * earlier_weight + totals[i][half * 2 + j]) * inverse;
                store_floats(out + i * 8, pairs[i]);
            }
            if (threadIdx.x % 4 == 0)
                log_sum(tile, half) = softmax.max[half] + __log2f(sum);
        }
    }

    __device__ void run() const
    {
        loop.begin();
        wait_for_previous();
        for (unsigned query_use = 0, key_use = 0;; query_use++) {
            shared.query_barriers.wait(query_use);
            const PromptTile tile = shared.tile;
            if (tile.rows == 0)
                return;
            Fragments<VALUE_WIDTH> totals = {};
            Softmax softmax = resume(tile);
            auto mask = [&](Fragments<KEY_TILE> &scores, int key, bool is_masked) {
                auto visible = [&](int half) {
                    return min(tile.first_position + own_row(half) + 1, tile.end_key) - key;
                };
                if (is_masked)
                    mask_scores(scores, {visible(0), visible(1)});
            };
            loop.run(totals, softmax, shared.queries, {tile.first_key, tile.end_key, tile.first_position + 1}, key_use,
                     mask, [&] { shared.query_barriers.release(query_use); });
            store(tile, totals, softmax);
        }
    }
};

template <typename T>
__global__ void __launch_bounds__(THREADS, 1) prefill([[maybe_unused]] const __grid_constant__ Arguments<T> arguments)
{
#if COMPILING_FOR_HOPPER
    extern __shared__ __align__(1024) char memory[];
    auto &shared = *reinterpret_cast<Shared *>(memory);
    let_next_start();
    if (threadIdx.x == 0) {
        shared.query_barriers.start(PROMPT_TILE_ROWS / WARP_ROWS);
        shared.kv.start(PROMPT_TILE_ROWS / WARP_ROWS);
        fence_async_proxy();
    }
    __syncthreads();

    const int warp = uniform_warp();
    if (warp < 4) {
        asm volatile("setmaxnreg.dec.sync.aligned.u32 56;");
        if (threadIdx.x == 0)
            Producer<T>{arguments, shared}.run();
    } else {
        asm volatile("setmaxnreg.inc.sync.aligned.u32 224;");
        Consumer<T>{arguments, shared, warp - 4}.run();
    }
#endif
}

} // namespace

bool run_latent_prefill(const LatentStep &step, Chunk chunk, Error *error)
{
    return with_narrow_type(step.op.spec.kv_dtype, [&](auto zero) {
        using T = decltype(zero);
        const Tensor &queries = *step.op.queries;
        Arguments<T> arguments = {{}, {}, {}, LatentLayer<T>(step.op), step.plan, step.batch.page_table, chunk};
        return describe_tiles(&arguments.queries_map, queries.data, step.rows, queries.columns, PROMPT_TILE_ROWS,
                              error) &&
               describe_tiles(&arguments.expanded_map, step.plan.keys_and_values, chunk.pages * PAGE_TOKENS,
                              step.plan.heads * EXPANDED_WIDTH, PAGE_TOKENS, error) &&
               describe_entries(&arguments.kv_map, step.op, error) &&
               launch(step.context, prefill<T>, {dim3(step.context.sm_count), THREADS, sizeof(Shared)}, error,
                      arguments);
    });
}
