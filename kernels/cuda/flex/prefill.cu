/* Long sequences under any Sight, on Hopper. A block first lists the pages that its queries see: those that all of them
 * see whole, then the others. key_loop.cuh goes through that list as if it were a sequence, and masks only its end. */
#include "kernels/cuda/attention/key_loop.cuh"
#include "kernels/cuda/flex/grouped.cuh"
#include "kernels/cuda/flex/parts.cuh"

#if !COMPILING_FOR_HOPPER
#pragma nv_diag_suppress declared_but_not_referenced /* the kernel is empty */
#endif

namespace
{

constexpr int CONSUMERS = 2;
constexpr int THREADS = (1 + CONSUMERS) * WARPGROUP;
constexpr int QUERIES = CONSUMERS * CONSUMER_ROWS;
constexpr int PAGES_MAX = 16384; /* of a sequence */
using OwnTile = QueryTile<QUERIES>;

struct PageList {
    enum Kind {
        WHOLE,
        PARTIAL,
        KINDS,
    };

    uint32_t members[KINDS][PAGES_MAX / WARP]; /* a bit for each page from the first that is in reach */
    int ends[KINDS];
    uint16_t pages[PAGES_MAX];

    /* The whole block calls it. */
    __device__ void make(const Sight &sight, const Batch &batch, const OwnTile &tile)
    {
        const int first_row = tile.row(0), last_row = tile.row(QUERIES), lane = threadIdx.x % WARP;
        const RowSight first = sight.of(batch, tile.sequence, first_row),
                       last = sight.of(batch, tile.sequence, last_row);
        const int first_page = first.first_key / PAGE_TOKENS, count = last.last_key / PAGE_TOKENS + 1 - first_page;
        for (int index = threadIdx.x; index < ROUND_UP(count, WARP); index += THREADS) {
            const int page = first_page + min(index, count - 1);
            uint64_t all = first.seen(page) & last.seen(page), any = !sight.block_mask;
#pragma unroll 8
            for (int row = first_row; sight.block_mask && row <= last_row; row++) {
                const uint64_t word = sight.block_mask[row * sight.mask_words + page];
                all &= word;
                any |= word;
            }
            const bool is_whole = all == UINT64_MAX, is_listed = index < count && (any || index == count - 1);
            const uint32_t wholes = __ballot_sync(ALL_LANES, is_listed && is_whole);
            const uint32_t partials = __ballot_sync(ALL_LANES, is_listed && !is_whole);
            if (lane < KINDS)
                members[lane][index / WARP] = lane == WHOLE ? wholes : partials;
        }
        __syncthreads();
        for (int kind = 0, listed = 0; threadIdx.x < WARP && kind < KINDS; kind++) {
            for (int index = lane; index < ROUND_UP(count, WARP); index += WARP) {
                const uint32_t bits = members[kind][index / WARP];
                if (bits >> lane & 1)
                    pages[listed + __popc(bits & ((1U << lane) - 1))] = first_page + index;
                listed += __popc(bits);
            }
            if (lane == 0)
                ends[kind] = listed;
        }
        __syncthreads();
    }

    __device__ int count() const
    {
        return ends[PARTIAL];
    }

    /* Past the end the last page stands in. */
    __device__ int at(int index) const
    {
        return pages[min(index, count() - 1)];
    }
};

template <int WIDTH>
struct Shared {
    SharedTile<QUERIES, WIDTH> queries;
    KeyBuffers<WIDTH, WIDTH> kv;
    PageList list;
};

template <typename T>
struct Arguments {
    CUtensorMap kv_map;
    Layer<T> layer;
    Sight sight;
    Batch batch;
};

template <typename T, int WIDTH>
struct Block {
    const Arguments<T> &arguments;
    Shared<WIDTH> &shared;
    const OwnTile &tile;

    __device__ RowSight sight_of(int query) const
    {
        return arguments.sight.of(arguments.batch, tile.sequence, tile.row(query));
    }

    __device__ void copy_pages(SharedTile<KEY_TILE, WIDTH> &to, Barrier &arrival, int2 pages, int plane) const
    {
        copy_key_tile(to, arguments.kv_map, arguments.layer.first_pool_row(pages.x, plane),
                      arguments.layer.first_pool_row(pages.y, plane), arrival);
    }

    /* Keys go one tile ahead of values, which is the order in which they are needed. */
    __device__ void produce() const
    {
        const int *table = sight_of(0).pages, count = shared.list.count();
        auto pages_of = [&](int use) {
            return int2{table[shared.list.at(2 * use)], table[shared.list.at(2 * use + 1)]};
        };
        KeyBuffers<WIDTH, WIDTH> &kv = shared.kv;
        int2 pages = pages_of(0);
        copy_pages(kv.keys[0], kv.key_barriers.acquire(0), pages, blockIdx.y);
#pragma unroll 1
        for (int use = 0; 2 * use < count; use++) {
            const int2 next_pages = pages_of(use + 1);
            if (2 * use + 2 < count)
                copy_pages(kv.keys[use + 1], kv.key_barriers.acquire(use + 1), next_pages, blockIdx.y);
            copy_pages(kv.values[use], kv.value_barriers.acquire(use), pages, arguments.layer.kv_heads + blockIdx.y);
            pages = next_pages;
        }
    }

    __device__ void mask(Fragments<KEY_TILE> &scores, int first_index, int warp_query) const
    {
#pragma unroll
        for (int half = 0; half < 2; half++) {
            const RowSight row = sight_of(warp_query + row_of_half(half));
#pragma unroll
            for (int i = 0; i < 2; i++)
                hide_unseen(reinterpret_cast<Fragments<PAGE_TOKENS>(&)[2]>(scores)[i], half,
                            first_index + i < shared.list.count() ? row.seen(shared.list.at(first_index + i)) : 0);
        }
    }

    __device__ void consume(int warp) const
    {
        const Layer<T> &layer = arguments.layer;
        const Sight &sight = arguments.sight;
        const KeyLoop<T, CONSUMERS, WIDTH, WIDTH> loop = {shared.kv, warp / 4, sight.soft_cap > 0 ? 1 : layer.scale};
        const int warp_query = warp * WARP_ROWS;
        Softmax softmax;
#pragma unroll
        for (int half = 0; half < 2; half++) {
            softmax.max[half] = sight.first_max(tile.head(warp_query + row_of_half(half)));
            softmax.lane_sum[half] = sight.sinks && threadIdx.x % 4 == 0;
        }
        Fragments<WIDTH> totals = {};
        unsigned use = 0;
        auto adjust = [&](Fragments<KEY_TILE> &scores, int key, bool is_masked) {
            if (sight.soft_cap > 0)
                cap_scores(scores, layer.scale, sight.soft_cap);
            if (is_masked)
                mask(scores, key / PAGE_TOKENS, warp_query);
        };
        loop.begin();
        loop.run(totals, softmax, shared.queries,
                 {0, shared.list.count() * PAGE_TOKENS, shared.list.ends[PageList::WHOLE] * PAGE_TOKENS}, use, adjust,
                 [] {});

        const Results<T> results = {layer.out, layer.query_heads, WIDTH, nullptr, 1};
#pragma unroll
        for (int half = 0; half < 2; half++) {
            const int query = warp_query + row_of_half(half);
            results.store(totals, softmax, half, query < tile.query_count, tile.row(query), tile.head(query), 0);
        }
    }
};

template <typename T, int WIDTH>
__global__ void __launch_bounds__(THREADS, 1) prefill([[maybe_unused]] const __grid_constant__ Arguments<T> arguments)
{
#if COMPILING_FOR_HOPPER
    extern __shared__ __align__(1024) char memory[];
    auto &shared = *reinterpret_cast<Shared<WIDTH> *>(memory);
    const Layer<T> &layer = arguments.layer;
    const OwnTile tile = OwnTile::find(arguments.batch, {false, true}, layer.query_heads / layer.kv_heads);
    wait_for_previous();
    if (tile.query_count <= 0)
        return;
    const int warp = uniform_warp();
    if (warp >= 4)
        shared.queries.template request<CONSUMERS * WARPGROUP>(
            [&](int query) { return layer.input(tile.row(query), tile.head(query)); }, QUERIES, read_once_policy());
    commit_requests();
    if (threadIdx.x == 0) {
        prefetch_tile_map(arguments.kv_map);
        shared.kv.start(QUERIES / WARP_ROWS);
        fence_async_proxy();
    }
    shared.list.make(arguments.sight, arguments.batch, tile);

    const Block<T, WIDTH> block = {arguments, shared, tile};
    if (warp < 4) {
        asm volatile("setmaxnreg.dec.sync.aligned.u32 40;");
        if (threadIdx.x == 0)
            block.produce();
    } else {
        asm volatile("setmaxnreg.inc.sync.aligned.u32 232;");
        wait_for_requests<0>();
        fence_async_proxy();
        sync_named<CONSUMERS * WARPGROUP>(1 + CONSUMERS);
        block.consume(warp - 4);
    }
#endif
}

} // namespace

/* Which pages share a key tile depends on the other rows, so deterministic mode keeps to the other kernel. */
bool flex_prefill_serves(const Context &context, const AttentionSpec &spec)
{
    return runs_hopper_code(context) && !context.deterministic && spec.head_width <= 128 &&
           !dtype_is_fp8(spec.kv_dtype) && context.limits.pages_per_slot <= PAGES_MAX;
}

bool run_flex_prefill(const Context &context, const AttentionOp &op, const Launch &step, Error *error)
{
    return with_head_type(op, [&](auto zero, auto width) {
        using T = decltype(zero);
        Arguments<T> arguments = {{}, Layer<T>(op), Sight(op), *step.batch};
        const Grid grid = {dim3(OwnTile::count(context, op.spec, step.shape.rows), op.spec.kv_heads), THREADS,
                           sizeof(Shared<width>)};
        return describe_pool(&arguments.kv_map, op, PAGE_TOKENS, error) &&
               launch(context, prefill<T, width>, grid, error, arguments);
    });
}
