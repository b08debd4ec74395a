/* Attention of 64 absorbed queries over cached entries, which serve as both keys and values.
 *
 * As in FlashMLA (Li and Liu, 2025), two warpgroups hold 256 columns of the result each. Here a third does all the
 * scoring, with two thirds of the queries in its registers. That leaves shared memory for nearly three pages: one being
 * scored, one being added up, and one on its way. The columns that are scored last, a page's tail, have only two
 * buffers, and wait their turn in L2. A page's weights take the place of its rotated keys once those are scored. */
#include <cfloat>

#include "kernels/cuda/latent/feeders.cuh"
#include "kernels/cuda/latent/kernels.cuh"

#if !COMPILING_FOR_HOPPER
#pragma nv_diag_suppress declared_but_not_referenced /* the kernel is empty */
#endif

namespace
{

constexpr int ADDERS = 2;
constexpr int ADDER_COLUMNS = LATENT_WIDTH / ADDERS;
constexpr int THREADS = (1 + ADDERS) * WARPGROUP;
constexpr int MAX_SLACK = 6; /* weights reach 2^6 at most */

enum NamedBarrier {
    SCORERS = 1,
    ADDED
};

/* Step number `step` of 16 columns, along a tile of 64 rows. */
__device__ inline uint64_t along(const void *tile, int step)
{
    return wgmma_operand(tile) + step / 4 * (BAND_BYTES / 16) + step % 4 * 2;
}

/* What both kinds of warpgroup know of their place. */
template <typename T>
struct Member {
    const DecodeArguments &arguments;
    DecodeMemory &shared;
    int warp;         /* in its warpgroup */
    unsigned use = 0; /* counts the block's pages */

    template <typename Visit>
    __device__ void for_each_stretch(Visit visit) const
    {
#pragma unroll 1
        for (int visited = 0, index = 0;; visited++) {
            const Stretch &stretch = shared.itinerary.stretch(arguments.plan.stretches, visited, index);
            if (stretch.keys == 0)
                return;
            visit(stretch);
            index = stretch.next;
        }
    }

    __device__ int block_query(int half) const
    {
        return warp * WARP_ROWS + lane_row(half);
    }

    __device__ int item_query(int half) const
    {
        return blockIdx.x * BLOCK_QUERIES + block_query(half);
    }

    __device__ T *absorbed(const Stretch &stretch, int query) const
    {
        return static_cast<T *>(arguments.plan.queries) + size_t(stretch.first_query + query) * ENTRY_WIDTH;
    }

    __device__ size_t part(const Stretch &stretch, int half) const
    {
        return stretch.first_part + item_query(half) * stretch.splits;
    }
};

template <typename T, typename Feeder>
struct Scorer : Member<T> {
    using Member<T>::arguments;
    using Member<T>::shared;
    using Member<T>::use;
    using Queries = uint32_t[OCTET_QUERY_WIDTH / 16][4];

    __device__ void load(Queries &queries, const Stretch &stretch) const
    {
        const int first = blockIdx.x * BLOCK_QUERIES, count = stretch.queries;
        const T *rest = this->absorbed(stretch, first) + OCTET_QUERY_WIDTH;
        for (int band = 0; band < shared.queries.BANDS; band++)
            reinterpret_cast<SharedTile<BLOCK_QUERIES, TILE_COLUMNS> &>(shared.queries.bands[band])
                .request<WARPGROUP>([&](int i) { return rest + i * ENTRY_WIDTH + band * TILE_COLUMNS; }, count - first,
                                    EVICT_FIRST);
        commit_requests();
        if (first + this->warp * WARP_ROWS < count) {
#pragma unroll
            for (int half = 0; half < 2; half++)
                load_octets(queries, half, this->absorbed(stretch, min(this->item_query(half), count - 1)));
        }
        wait_for_requests<0>();
        fence_async_proxy();
        sync_named<WARPGROUP>(SCORERS);
    }

    __device__ void score(Fragments<PAGE_TOKENS> &scores, const Queries &queries) const
    {
        const Body &body = shared.bodies[use];
        shared.body_arrived[use].wait(use / BODIES);
        Feeder::after_arrival();
        wgmma_begin();
#pragma unroll
        for (int step = 0; step < OCTET_QUERY_WIDTH / 16; step++)
            wgmma<T>(flat(scores), queries[step], along(&body.latents, step), step > 0);
#pragma unroll
        for (int step = 0; step < ROTATED_WIDTH / 16; step++)
            wgmma<T>(flat(scores), along(shared.queries.bands[TAIL_BANDS], step), along(&body.rotated, step));
        wgmma_commit();
        shared.tail_arrived[use].wait(use / TAILS);
        Feeder::after_arrival();
        wgmma_begin();
#pragma unroll
        for (int step = 0; step < TAIL_WIDTH / 16; step++)
            wgmma<T>(flat(scores), along(&shared.queries, step), along(&shared.tails[use], step));
        wgmma_commit();
        wgmma_wait<0>();
        wgmma_pin(flat(scores));
    }

    __device__ void mask(Fragments<PAGE_TOKENS> &scores, const Stretch &stretch, int key) const
    {
        auto visible = [&](int half) {
            return min(stretch.first_visible + this->item_query(half) / arguments.plan.heads, stretch.keys) - key;
        };
        mask_scores(scores, {visible(0), visible(1)});
    }

    __device__ void hand_over(const Fragments<PAGE_TOKENS> &weights, const Softmax &softmax) const
    {
        uint32_t packed[PAGE_TOKENS / 16][4];
        pack_weights<T>(packed, weights);
        sync_named<WARPGROUP>(SCORERS);
        const unsigned lane = threadIdx.x % WARP;
#pragma unroll
        for (int step = 0; step < PAGE_TOKENS / 16; step++)
            store_matrices(shared.bodies[use].rotated.piece(this->warp * WARP_ROWS + lane % 16, step * 2 + lane / 16),
                           packed[step]);
        if (lane % 4 < 2)
            shared.notes[use].corrections[this->block_query(lane % 4)] =
                lane % 4 ? softmax.correction[1] : softmax.correction[0];
    }

    /* What lies past the last key may be NaN, which a weight of zero would not hide. */
    __device__ void close(const Stretch &stretch, int last_page_keys, const Softmax &softmax) const
    {
        constexpr int PIECES = LATENT_WIDTH / 8;
        const int band = threadIdx.x % PIECES / 8;
        auto &rows =
            band < BODY_BANDS ? shared.bodies[use].latents.bands[band] : shared.tails[use].bands[band - BODY_BANDS];
#pragma unroll 4
        for (int row = last_page_keys + threadIdx.x / PIECES; row < PAGE_TOKENS; row += WARPGROUP / PIECES)
            rows[row][threadIdx.x % 8] = {};
#pragma unroll
        for (int half = 0; half < 2; half++) {
            const float sum = softmax.sum(half);
            if (threadIdx.x % 4 != 0)
                continue;
            shared.notes[use].inverse_sums[this->block_query(half)] = sum == 0 ? 0 : __fdividef(1, sum);
            if (stretch.first_part != NO_PARTS && this->item_query(half) < stretch.queries)
                arguments.plan.part_log_sums[this->part(stretch, half)] = softmax.max[half] + __log2f(sum);
        }
    }

    __device__ void attend(const Stretch &stretch)
    {
        Queries queries = {};
        load(queries, stretch);
        if (use == 0 && threadIdx.x == 0)
            shared.has_queries.arrive();
        /* An item's first rows may see nothing of its last stretch. A finite start keeps their weights zero. */
        Softmax softmax = {{-FLT_MAX, -FLT_MAX}};
        const int keys = stretch.keys, unmasked_keys = min(stretch.first_visible, keys);
#pragma unroll 1
        for (int key = 0; key < keys; key += PAGE_TOKENS, use++) {
            Fragments<PAGE_TOKENS> scores;
            score(scores, queries);
            if (key + PAGE_TOKENS > unmasked_keys)
                mask(scores, stretch, key);
            softmax.weigh<MAX_SLACK>(scores, arguments.scale);
            hand_over(scores, softmax);
            if (key + PAGE_TOKENS >= keys)
                close(stretch, keys - key, softmax);
            fence_async_proxy();
            shared.weighed[use].arrive();
        }
    }

    __device__ void run()
    {
        wait_for_previous();
        this->for_each_stretch([&](const Stretch &stretch) { attend(stretch); });
    }
};

template <typename T, typename Feeder>
struct Adder : Member<T> {
    using Member<T>::arguments;
    using Member<T>::shared;
    using Member<T>::use;
    int number;
    Feeder feeder;

    __device__ void add_page(Fragments<ADDER_COLUMNS> &totals, bool is_first)
    {
        shared.weighed[use].wait(use / BODIES);
        Softmax softmax;
#pragma unroll
        for (int half = 0; half < 2; half++)
            softmax.correction[half] = shared.notes[use].corrections[this->block_query(half)];
        if (!is_first && __any_sync(ALL_LANES, softmax.correction[0] != 1 || softmax.correction[1] != 1))
            softmax.correct(totals);

        static_assert(ADDER_COLUMNS == 2 * TAIL_WIDTH);
        const Body &body = shared.bodies[use];
        const auto *own_bands = body.latents.bands + number * 2 * TAIL_BANDS;
        const uint64_t values[] = {
            wgmma_operand(own_bands, BAND_BYTES),
            wgmma_operand(number ? shared.tails[use].bands : own_bands + TAIL_BANDS, BAND_BYTES)};
        auto &halves = reinterpret_cast<Fragments<TAIL_WIDTH>(&)[2]>(totals);
        wgmma_pin(flat(totals));
        wgmma_begin();
#pragma unroll
        for (int step = 0; step < PAGE_TOKENS / 16; step++)
#pragma unroll
            for (int half = 0; half < 2; half++)
                wgmma<T, true>(flat(halves[half]), along(&body.rotated, step), values[half] + step * 16 * 8);
        wgmma_commit();
        wgmma_wait<0>();
        wgmma_pin(flat(totals));
    }

    __device__ void release_page()
    {
        sync_named<ADDERS * WARPGROUP>(ADDED);
        feeder.feed(use++ + feeder.lead());
    }

    __device__ void attend(const Stretch &stretch)
    {
        Fragments<ADDER_COLUMNS> totals = {};
#pragma unroll 1
        for (int keys_left = stretch.keys, is_first = true;; keys_left -= PAGE_TOKENS, is_first = false) {
            add_page(totals, is_first);
            if (keys_left <= PAGE_TOKENS)
                break;
            release_page();
        }
        const float *noted = shared.notes[use].inverse_sums;
        const float inverse_sums[] = {noted[this->block_query(0)], noted[this->block_query(1)]};
        release_page();
#pragma unroll
        for (int half = 0; half < 2; half++) {
            if (this->item_query(half) >= stretch.queries)
                continue;
            const int column = number * ADDER_COLUMNS;
            if (stretch.first_part == NO_PARTS)
                store_octets(this->absorbed(stretch, this->item_query(half)) + column, totals, half,
                             inverse_sums[half]);
            else
                store_octets(arguments.plan.part_columns + this->part(stretch, half) * LATENT_WIDTH + column, totals,
                             half, inverse_sums[half]);
        }
    }

    __device__ void run()
    {
        wait_for_previous();
        feeder.start();
#pragma unroll 1
        for (unsigned i = 0; i < feeder.lead(); i++) {
            if (i == 1 && feeder.keys_left > 0) /* or the queries would queue behind these pages too */
                shared.has_queries.wait(0);
            feeder.feed(i);
        }
        this->for_each_stretch([&](const Stretch &stretch) { attend(stretch); });
    }
};

/* A team's blocks lie along x. */
template <typename T, typename Feeder>
__global__ void __launch_bounds__(THREADS, 1) decode([[maybe_unused]] const __grid_constant__ DecodeArguments arguments)
{
#if COMPILING_FOR_HOPPER
    extern __shared__ __align__(1024) char memory[];
    auto &shared = *reinterpret_cast<DecodeMemory *>(memory);
    const int first_stretch = 1 + blockIdx.y;
    let_next_start();
    /* An idle team makes room for the next kernel. The first one stays, since some block must wait. */
    if (blockIdx.y > 0 && arguments.plan.stretches[first_stretch].keys == 0)
        return;
    shared.itinerary.copy(arguments.plan.stretches, arguments.page_table, first_stretch);
    if (threadIdx.x < BODIES) {
        prefetch_tile_map(arguments.kv_map);
        shared.body_arrived[threadIdx.x].start((BODY_BANDS + 1) * Feeder::BAND_ARRIVALS);
        shared.weighed[threadIdx.x].start(WARPGROUP);
        if (threadIdx.x == 0)
            shared.has_queries.start(1);
        if (threadIdx.x < TAILS)
            shared.tail_arrived[threadIdx.x].start(TAIL_BANDS * Feeder::BAND_ARRIVALS);
        fence_async_proxy();
    }
    __syncthreads();

    const int warp = uniform_warp();
    const Member<T> member = {arguments, shared, warp % 4};
    if (warp < 4)
        Scorer<T, Feeder>{member}.run();
    else
        Adder<T, Feeder>{member, warp / 4 - 1, {{arguments, shared, warp - 4}}}.run();
#endif
}

} // namespace

bool run_latent_decode(const LatentStep &step, Error *error)
{
    return with_narrow_type(step.op.spec.kv_dtype, [&](auto zero) {
        using T = decltype(zero);
        const int *chosen_tokens = data_of<int>(step.op.chosen_tokens);
        DecodeArguments arguments = {{},
                                     step.plan,
                                     chosen_tokens ? nullptr : step.batch.page_table,
                                     chosen_tokens,
                                     data_of<uint16_t>(step.op.kv),
                                     LatentLayer<T>(step.op).scale};
        const Grid grid = {dim3(step.plan.team_blocks, step.plan.teams), THREADS, sizeof(DecodeMemory)};
        return describe_entries(&arguments.kv_map, step.op, error) &&
               launch(step.context, chosen_tokens ? decode<T, ChosenFeeder> : decode<T, PageFeeder>, grid, error,
                      arguments);
    });
}
