/* Prefill for any GPU from sm_80 on. Each of eight warps owns 16 rows, and all copy the next page while they work on
 * this one. */
#include "kernels/cuda/attention/kernels.cuh"
#include "kernels/cuda/attention/tile_rows.cuh"

namespace
{

constexpr int TILE_ROWS = 128;
constexpr int THREADS = TILE_ROWS / WARP_ROWS * WARP;

template <int WIDTH>
struct Shared {
    SharedTile<TILE_ROWS, WIDTH> queries;
    SharedTile<PAGE_TOKENS, WIDTH> keys[2], values[2];
    int next_tile;
};

template <typename T, int WIDTH>
struct WarpAttention {
    using Page = SharedTile<PAGE_TOKENS, WIDTH>;
    const unsigned lane = threadIdx.x % WARP;
    uint32_t queries[WIDTH / 16][4];
    Fragments<WIDTH> totals = {};
    Softmax softmax;

    __device__ WarpAttention(SharedTile<TILE_ROWS, WIDTH> &tile, int first_row)
    {
#pragma unroll
        for (int i = 0; i < WIDTH / 16; i++)
            load_matrices(queries[i], tile.piece(first_row + lane % 16, 2 * i + lane / 16));
    }

    /* `mask(scores)` hides keys, whose values must still be finite. */
    template <typename Mask>
    __device__ void attend(Page &keys, Page &values, float scale, Mask mask)
    {
        Fragments<PAGE_TOKENS> scores = {};
#pragma unroll
        for (int piece = 0; piece < WIDTH / 8; piece += 4)
#pragma unroll
            for (int i = 0; i < PAGE_TOKENS / 8; i++) {
                uint32_t key[4];
                load_matrices(key, keys.piece(i * 8 + lane % 8, piece + lane / 8));
                mma_16x8x16<T>(scores[i], queries[piece / 2], key[0], key[1]);
                mma_16x8x16<T>(scores[i], queries[piece / 2 + 1], key[2], key[3]);
            }

        mask(scores);
        softmax.weigh(scores, scale);
        softmax.correct(totals);
        uint32_t weights[PAGE_TOKENS / 16][4];
        pack_weights<T>(weights, scores);

#pragma unroll
        for (int i = 0; i < PAGE_TOKENS / 16; i++)
#pragma unroll
            for (int piece = 0; piece < WIDTH / 8; piece += 2) {
                uint32_t value[4];
                load_matrices_transposed(value, values.piece(i * 16 + lane % 16, piece + lane / 16));
                mma_16x8x16<T>(totals[piece], weights[i], value[0], value[1]);
                mma_16x8x16<T>(totals[piece + 1], weights[i], value[2], value[3]);
            }
    }
};

template <typename T, int WIDTH>
__device__ void attend_tile(Shared<WIDTH> &shared, const Layer<T> &layer, const Plan &plan, const int *page_table,
                            const Trees &trees, const Tile &tile)
{
    const uint64_t policy = read_again_policy();
    auto page_at = [&](int key) { return page_table[tile.table_index + min(key, tile.end_key - 1) / PAGE_TOKENS]; };
    auto request_page = [&](int stage, int page) {
        const T *keys = layer.cached(page, tile.kv_head), *values = layer.cached(page, layer.kv_heads + tile.kv_head);
        shared.keys[stage].template request<THREADS>([&](int row) { return keys + row * WIDTH; }, PAGE_TOKENS, policy);
        shared.values[stage].template request<THREADS>([&](int row) { return values + row * WIDTH; }, PAGE_TOKENS,
                                                       policy);
        commit_requests();
    };
    auto query_at = [&](int row) {
        return layer.input(tile.first_row + min(row % plan.tile_tokens, tile.rows - 1),
                           tile.first_head + row / plan.tile_tokens);
    };

    shared.queries.template request<THREADS>(query_at, TILE_ROWS, policy);
    request_page(0, page_at(tile.first_key));
    int next_page = page_at(tile.first_key + PAGE_TOKENS);
    wait_for_requests<0>();
    __syncthreads();

    const WarpRows rows(plan, threadIdx.x / WARP);
    rows.rotate(layer, tile, shared.queries);
    __syncwarp();
    WarpAttention<T, WIDTH> attention(shared.queries, rows.first_row);
    for (int key = tile.first_key, stage = 0; key < tile.end_key; key += PAGE_TOKENS, stage ^= 1) {
        if (key + PAGE_TOKENS < tile.end_key)
            request_page(stage ^ 1, next_page);
        next_page = page_at(key + 2 * PAGE_TOKENS);
        attention.attend(shared.keys[stage], shared.values[stage], layer.scale, [&](Fragments<PAGE_TOKENS> &scores) {
            if (key + PAGE_TOKENS > min(tile.first_position + 1 - trees.reach, tile.end_key))
                rows.mask(scores, tile, trees, key);
        });
        wait_for_requests<0>();
        __syncthreads();
    }
    rows.store(layer, plan, tile, attention.totals, attention.softmax, shared.queries, [] {});
}

template <typename T, int WIDTH>
__global__ void __launch_bounds__(THREADS, 1) prefill(Layer<T> layer, Plan plan, const int *page_table, Trees trees)
{
    extern __shared__ __align__(128) char memory[];
    auto &shared = *reinterpret_cast<Shared<WIDTH> *>(memory);
    let_next_start();
    const int tiles = plan.counts->tiles;
    wait_for_previous();

    for (int index = blockIdx.x; index < tiles; index = shared.next_tile) {
        const Tile tile = plan.tiles[index];
        const int next_tile = threadIdx.x == 0 ? claim_tile(&plan.counts->claims, tiles) : 0;
        attend_tile(shared, layer, plan, page_table, trees, tile);
        if (threadIdx.x == 0)
            shared.next_tile = next_tile;
        __syncthreads();
    }
}

} // namespace

int prefill_ampere_tile_rows(int)
{
    return TILE_ROWS;
}

bool run_prefill_ampere(const LayerStep &step, Error *error)
{
    return with_head_type(step.op, [&](auto zero, auto width) {
        using T = decltype(zero);
        const Layer<T> layer(step.op);
        const Grid grid = {dim3(step.plan.prefill_blocks), THREADS, sizeof(Shared<width>)};
        return launch(step.context, prefill<T, width>, grid, error, layer, step.plan, step.batch.page_table,
                      Trees(step));
    });
}
