/* The grouped product without Hopper: mma.sync for 16-bit types, and plain sums for float32, which serves to check
 * results. A block takes one tile of slots and one pair of weight halves. */
#include "kernels/cuda/attention/shared_tile.cuh"
#include "kernels/cuda/experts/plan.cuh"
#include "kernels/cuda/linear/product.cuh"

namespace
{

constexpr int TOKENS = 64;
constexpr int WARPS = 4;
constexpr int THREADS = WARPS * WARP;
constexpr int STAGES = 3;
constexpr int MMA_TOKENS = 16;
constexpr int WARP_ROWS = HALF_ROWS / WARPS;

struct Stage {
    SharedTile<TOKENS, TILE_COLUMNS> in;
    SharedTile<HALF_ROWS, TILE_COLUMNS> weights[2];
};

template <typename T>
struct Item {
    const Grouped &g;
    int tile_items = DIVIDE_UP(g.outputs, pair_outputs(g));
    int pair = blockIdx.x % tile_items;
    SlotTile tile = load_tile(g.plan, blockIdx.x / tile_items);

    __device__ int first_output(int half) const
    {
        return pair * pair_outputs(g) + (g.is_gated ? 0 : half * HALF_ROWS);
    }

    /* Tokens and rows past the end repeat the last. */
    __device__ const T *in_row(int token) const
    {
        const int slot = tile.first_slot + min(token, tile.slots - 1);
        return static_cast<const T *>(g.in) + size_t(g.is_gated ? g.plan.slots[slot].row : slot) * g.inputs;
    }

    __device__ const T *weight_row(int half, int row) const
    {
        const int inside = min(row, g.outputs - 1 - first_output(half));
        return static_cast<const T *>(g.weight) + size_t(half_first_row(g, tile.place, pair, half) + inside) * g.inputs;
    }

    __device__ void store(int token, int row, float low, float high) const
    {
        if (token >= tile.slots)
            return;
        const int slot = tile.first_slot + token;
        T *out = static_cast<T *>(g.out) + size_t(slot) * g.outputs;
        if (g.is_gated)
            low = swiglu(low * g.plan.slots[slot].scale, high * g.plan.slots[slot].scale);
        else if (first_output(1) + row < g.outputs)
            out[first_output(1) + row] = T(high);
        if (first_output(0) + row < g.outputs)
            out[first_output(0) + row] = T(low);
    }
};

template <typename T>
__device__ void request_stage(const Item<T> &item, Stage &stage, int input)
{
    const bool is_inside = input + threadIdx.x % 8 * 8 < item.g.inputs;
    const uint64_t policy = read_again_policy();
    if (input < item.g.inputs) {
        stage.in.request<THREADS>([&](int token) { return item.in_row(token) + input; },
                                  is_inside ? item.tile.slots : 0, policy);
#pragma unroll
        for (int half = 0; half < 2; half++)
            stage.weights[half].request<THREADS>([&](int row) { return item.weight_row(half, row) + input; },
                                                 is_inside ? HALF_ROWS : 0, policy);
    }
    commit_requests();
}

using Sums = float[TOKENS / MMA_TOKENS][2][WARP_ROWS / 8][4];

template <typename T>
__device__ void multiply_stage(Sums &sums, Stage &stage, int tokens)
{
    const int lane = threadIdx.x % WARP, row = threadIdx.x / WARP * WARP_ROWS + lane / 16 * 8 + lane % 8;
#pragma unroll
    for (int piece = 0; piece < TILE_COLUMNS / 8; piece += 2) {
        uint32_t weights[2][4], in[4];
        for (int half = 0; half < 2; half++)
            load_matrices(weights[half], stage.weights[half].piece(row, piece + lane / 8 % 2));
#pragma unroll
        for (int m = 0; m < TOKENS / MMA_TOKENS; m++) {
            if (m * MMA_TOKENS >= tokens)
                break;
            load_matrices(in, stage.in.piece(m * MMA_TOKENS + lane % 16, piece + lane / 16));
#pragma unroll
            for (int i = 0; i < 4; i++)
                mma_16x8x16<T>(sums[m][i / 2][i % 2], in, weights[i / 2][i % 2 * 2], weights[i / 2][i % 2 * 2 + 1]);
        }
    }
}

template <typename T>
__device__ void multiply(const Item<T> &item)
{
    extern __shared__ __align__(128) char memory[];
    Stage *stages = reinterpret_cast<Stage *>(memory);
    for (int i = 0; i < STAGES - 1; i++)
        request_stage(item, stages[i], i * TILE_COLUMNS);
    Sums sums = {};
    for (int i = 0; i * TILE_COLUMNS < item.g.inputs; i++) {
        wait_for_requests<STAGES - 2>();
        __syncthreads();
        request_stage(item, stages[(i + STAGES - 1) % STAGES], (i + STAGES - 1) * TILE_COLUMNS);
        multiply_stage<T>(sums, stages[i % STAGES], item.tile.slots);
    }
    const int lane = threadIdx.x % WARP, row = threadIdx.x / WARP * WARP_ROWS + lane % 4 * 2;
#pragma unroll
    for (int m = 0; m < TOKENS / MMA_TOKENS; m++)
#pragma unroll
        for (int i = 0; i < 8; i++)
            item.store(m * MMA_TOKENS + i / 2 % 2 * 8 + lane / 4, row + i / 4 * 8 + i % 2, sums[m][0][i / 4][i % 4],
                       sums[m][1][i / 4][i % 4]);
}

__device__ void multiply(const Item<float> &item)
{
    for (int i = threadIdx.x / WARP; i < item.tile.slots * HALF_ROWS; i += WARPS) {
        const int token = i / HALF_ROWS, row = i % HALF_ROWS;
        const float *in = item.in_row(token), *weights[] = {item.weight_row(0, row), item.weight_row(1, row)};
        float low = 0, high = 0;
        for (int input = threadIdx.x % WARP; input < item.g.inputs; input += WARP) {
            low = fmaf(in[input], weights[0][input], low);
            high = fmaf(in[input], weights[1][input], high);
        }
        low = warp_sum(low);
        high = warp_sum(high);
        if (threadIdx.x % WARP == 0)
            item.store(token, row, low, high);
    }
}

template <typename T>
__global__ void __launch_bounds__(THREADS) plain_grouped_kernel(const __grid_constant__ Grouped g)
{
    wait_for_previous();
    let_next_start();
    const Item<T> item = {g};
    if (item.tile.slots > 0)
        multiply(item);
}

} // namespace

bool run_grouped_ampere(const Context &context, DType dtype, const Grouped &product, Error *error)
{
    CHECK(product.plan.tile_slots == TOKENS);
    const Grid grid = {dim3(product.plan.tiles_max * DIVIDE_UP(product.outputs, pair_outputs(product))), THREADS,
                       dtype == DTYPE_F32 ? 0 : STAGES * sizeof(Stage)};
    return with_type(
        dtype, [&](auto type) { return launch(context, plain_grouped_kernel<decltype(type)>, grid, error, product); });
}
