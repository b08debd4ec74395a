/* A product with up to 16 rows, where nothing matters but reading the weights once, without a pause.
 *
 * A block takes whole tiles of 16 weight rows, so nothing is summed between blocks. One warp copies them through a
 * ring in shared memory, and starts before the previous kernel has ended; a small model's whole matrix is in place by
 * the time its input exists. Eight warps split each stage along the inputs. The weights are mma's A operand and the
 * batch its 8 columns, so 8 rows cost what one does. */
#include "kernels/cuda/linear/product.cuh"

constexpr int TILE_ROWS = 16;
constexpr int COMPUTE_WARPS = 8;
constexpr int COMPUTE_THREADS = COMPUTE_WARPS * WARP;
constexpr int THREADS = COMPUTE_THREADS + 2 * WARP; /* one more warp copies, and one works out the norm's scales */

/* A sum does not care in what order its terms come, so each lane takes 8 neighbouring inputs for two mma steps. */
constexpr int PIECE_INPUTS = 8;
constexpr int WARP_PIECES = 2; /* for each lane, in each stage */
constexpr int STAGE_INPUTS = COMPUTE_WARPS * WARP_PIECES * 4 * PIECE_INPUTS;
constexpr int STAGES_MAX = 6;

enum {
    TILE_BARRIER = 1,
    FIRST_TILE_BARRIER, /* also waits for the scales */
};

/* The padding puts the two rows that a quarter of a warp reads into different banks. */
struct Stage {
    uint4 pieces[TILE_ROWS][STAGE_INPUTS / PIECE_INPUTS + 4];
};

/* GROUPS counts the batch in eights. The ring follows this in shared memory. */
template <int GROUPS>
struct alignas(128) Shared {
    Barrier filled[STAGES_MAX];
    Barrier drained[STAGES_MAX];
    float scales[8 * GROUPS];
    float sums[2][COMPUTE_WARPS][8 * GROUPS][TILE_ROWS]; /* tiles take turns, so one barrier a tile is enough */
};

struct Ring {
    Stage *stages;
    int size;
    int index = 0;
    int lap = 0;

    __device__ void advance()
    {
        if (++index == size) {
            index = 0;
            lap++;
        }
    }
};

#if COMPILING_FOR_HOPPER

template <typename T, int GROUPS>
static __device__ void fetch_weights(const Product &p, int tile_count, Shared<GROUPS> &shared, Ring ring)
{
    const int lane = threadIdx.x % WARP;
    for (int tile = blockIdx.x; tile < tile_count; tile += gridDim.x) {
        int row = min(half_start<TILE_ROWS>(p, tile, lane / 8) + lane % 8, p.outputs - 1);
        const T *weights = static_cast<const T *>(p.weight) + size_t(row) * p.inputs;
        for (int first = 0; first < p.inputs; first += STAGE_INPUTS, ring.advance()) {
            uint32_t bytes = min(STAGE_INPUTS, p.inputs - first) * sizeof(T);
            if (ring.lap > 0)
                shared.drained[ring.index].wait(ring.lap - 1);
            if (lane == 0)
                shared.filled[ring.index].arrive_expecting(TILE_ROWS * bytes);
            __syncwarp();
            if (lane < TILE_ROWS)
                copy_bulk(ring.stages[ring.index].pieces[lane], weights + first, bytes, shared.filled[ring.index],
                          EVICT_FIRST);
        }
    }
    /* Now, so that the next kernel's first copies queue right behind this one's last. */
    let_next_start();
}

/* One compute thread's share of every stage: which pieces, and of which rows of the input. */
template <typename T, int GROUPS>
struct Share {
    static constexpr int PIECE_STRIDE = 4;
    using Inputs = uint4[WARP_PIECES][GROUPS];

    int first_piece = threadIdx.x / WARP * WARP_PIECES * PIECE_STRIDE + threadIdx.x % 4;
    int inputs_left; /* from its first piece on */
    const T *in[GROUPS];

    __device__ explicit Share(const Product &p) : inputs_left(p.inputs - first_piece * PIECE_INPUTS)
    {
        /* Columns of the mma beyond the batch repeat its last row, and are never stored. */
        for (int group = 0; group < GROUPS; group++)
            in[group] = static_cast<const T *>(p.in) + first_piece * PIECE_INPUTS +
                        min(8 * group + int(threadIdx.x % WARP / 4), p.rows - 1) * p.inputs;
    }

    __device__ void load(Inputs &inputs, int first_input) const
    {
#pragma unroll
        for (int i = 0; i < WARP_PIECES * GROUPS; i++) {
            int input = first_input + i / GROUPS * PIECE_STRIDE * PIECE_INPUTS;
            inputs[i / GROUPS][i % GROUPS] =
                input < inputs_left ? *reinterpret_cast<const uint4 *>(in[i % GROUPS] + input) : uint4{};
        }
    }

    __device__ void multiply(float (&sums)[WARP_PIECES][GROUPS][4], const Stage &stage, const Inputs &inputs,
                             int first_input) const
    {
        const int row = threadIdx.x % WARP / 4;
#pragma unroll
        for (int piece = 0; piece < WARP_PIECES; piece++) {
            uint4 low = {}, high = {};
            if (first_input + piece * PIECE_STRIDE * PIECE_INPUTS < inputs_left) {
                low = stage.pieces[row][first_piece + piece * PIECE_STRIDE];
                high = stage.pieces[row + 8][first_piece + piece * PIECE_STRIDE];
            }
#pragma unroll
            for (int group = 0; group < GROUPS; group++) {
                const uint4 &b = inputs[piece][group];
                mma_16x8x16<T>(sums[piece][group], {low.x, high.x, low.y, high.y}, b.x, b.y);
                mma_16x8x16<T>(sums[piece][group], {low.z, high.z, low.w, high.w}, b.z, b.w);
            }
        }
    }
};

template <typename T, int GROUPS>
static __device__ void multiply(const Product &p, int tile_count, Shared<GROUPS> &shared, Ring ring)
{
    constexpr int WINDOW_STAGES = 4 / GROUPS, WINDOW_INPUTS = WINDOW_STAGES * STAGE_INPUTS;
    const int warp = threadIdx.x / WARP, lane = threadIdx.x % WARP;
    /* The first warps also finish the outputs, with eight lanes to a row of the batch. */
    const int out_row = threadIdx.x / 8, out_offset = threadIdx.x % 8;
    const bool finishes = warp * (WARP / 8) < p.rows;

    const Share<T, GROUPS> share(p);

    wait_for_previous();
    /* The input runs a few stages ahead, in registers. Where that is all of it, it is loaded only once. */
    uint4 window[WINDOW_STAGES][WARP_PIECES][GROUPS];
#pragma unroll
    for (int s = 0; s < WINDOW_STAGES; s++)
        share.load(window[s], s * STAGE_INPUTS);
    float squares = 0;
    for (int tile = blockIdx.x, turn = 0; tile < tile_count; tile += gridDim.x, turn ^= 1) {
        const Outputs<T, TILE_ROWS, 1> outputs(p, finishes, out_row, tile, out_offset);
        float sums[WARP_PIECES][GROUPS][4] = {};
        for (int first = 0; first < p.inputs; first += WINDOW_INPUTS) {
#pragma unroll
            for (int s = 0; s < WINDOW_STAGES; s++) {
                int inputs_left = p.inputs - first - s * STAGE_INPUTS;
                if (inputs_left <= 0)
                    break;
                shared.filled[ring.index].wait(ring.lap);
                share.multiply(sums, ring.stages[ring.index], window[s], first + s * STAGE_INPUTS);
                __syncwarp();
                if (lane == 0)
                    shared.drained[ring.index].arrive();
                ring.advance();
                if (p.inputs > WINDOW_INPUTS)
                    share.load(window[s], (inputs_left > WINDOW_INPUTS ? first + WINDOW_INPUTS : 0) + s * STAGE_INPUTS);
            }
        }

#pragma unroll
        for (int i = 0; i < 4 * GROUPS; i++)
            shared.sums[turn][warp][i / 4 * 8 + lane % 4 * 2 + i % 2][i / 2 % 2 * 8 + lane / 4] =
                sums[0][i / 4][i % 4] + sums[1][i / 4][i % 4];
        if (tile == blockIdx.x)
            sync_named<COMPUTE_THREADS + WARP>(FIRST_TILE_BARRIER);
        else
            sync_named<COMPUTE_THREADS>(TILE_BARRIER);
        if (!finishes)
            continue;
        Vector<float, 1> totals[2] = {};
#pragma unroll
        for (int i = 0; i < 2 * COMPUTE_WARPS; i++)
            totals[i % 2].at[0] += shared.sums[turn][i / 2][out_row][i % 2 * 8 + out_offset];
        squares += outputs.finish(p, totals, shared.scales[out_row]);
    }
    squares = warp_sum<8>(squares);
    if (p.norm_weight && out_row < p.rows && out_offset == 0)
        p.out_squares[out_row * NORM_PARTS + blockIdx.x] = squares;
}

#endif

template <typename T, int GROUPS>
static __global__ void __launch_bounds__(THREADS, 2)
    stream_kernel(const __grid_constant__ Product p, int tile_count, int stage_count)
{
#if COMPILING_FOR_HOPPER
    extern __shared__ __align__(128) char memory[];
    auto &shared = *reinterpret_cast<Shared<GROUPS> *>(memory);
    const Ring ring = {reinterpret_cast<Stage *>(&shared + 1), stage_count};
    if (threadIdx.x < stage_count) {
        shared.filled[threadIdx.x].start(1);
        shared.drained[threadIdx.x].start(COMPUTE_WARPS);
        fence_async_proxy();
    }
    __syncthreads();
    if (threadIdx.x < COMPUTE_THREADS) {
        multiply<T>(p, tile_count, shared, ring);
    } else if (threadIdx.x < COMPUTE_THREADS + WARP) {
        fetch_weights<T>(p, tile_count, shared, ring);
    } else {
        find_scales<2>(p, 0, 8 * GROUPS, shared.scales);
        sync_named<COMPUTE_THREADS + WARP>(FIRST_TILE_BARRIER);
    }
#endif
}

template <typename T, int GROUPS>
static bool launch_stream(const Context &context, const Product &product, int *out_parts, Error *error)
{
    constexpr int STAGES_FITTING = MIN(STAGES_MAX, (HALF_SM_SHARED_BYTES - sizeof(Shared<GROUPS>)) / sizeof(Stage));
    /* Equal shares on fewer SMs end sooner than unequal ones on all, since the limit is the memory's. */
    const int tiles = DIVIDE_UP(product.outputs, TILE_ROWS);
    const int block_tiles = DIVIDE_UP(tiles, MIN(context.sm_count, int(NORM_PARTS)));
    const int blocks = *out_parts = DIVIDE_UP(tiles, block_tiles);
    const int stages = MIN(STAGES_FITTING, block_tiles * DIVIDE_UP(product.inputs, STAGE_INPUTS));
    return launch(context, stream_kernel<T, GROUPS>,
                  {dim3(blocks), THREADS, sizeof(Shared<GROUPS>) + stages * sizeof(Stage)}, error, product, tiles,
                  stages);
}

bool run_stream_product(const Context &context, DType dtype, const Product &product, int *out_parts, Error *error)
{
    CHECK(product.rows <= STREAM_ROWS_MAX);
    return with_narrow_type(dtype, [&](auto type) {
        using T = decltype(type);
        return (product.rows <= 8 ? launch_stream<T, 1> : launch_stream<T, 2>)(context, product, out_parts, error);
    });
}
