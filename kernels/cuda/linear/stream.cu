/* A product with up to 8 rows, where nothing matters but reading the weights once, without a pause.
 *
 * A block takes whole tiles of 16 weight rows, so nothing is summed between blocks. One thread copies them through a
 * ring in shared memory, and starts before the previous kernel has ended; most of a small model's matrix is in place
 * by the time its input exists. Eight warps split each stage along the inputs. The weights are mma's A operand and the
 * batch its 8 columns, so 8 rows cost little more than one. */
#include "kernels/cuda/linear/product.cuh"

namespace
{

constexpr int TILE_ROWS = 16;
constexpr int COMPUTE_WARPS = 8;
constexpr int COMPUTE_THREADS = COMPUTE_WARPS * WARP;
constexpr int THREADS = COMPUTE_THREADS + 2 * WARP; /* one more warp copies, and one works out the norm's scales */

/* A sum does not care in what order its terms come, so a lane takes a piece of 8 neighbouring inputs for two mma steps.
 * Four lanes take neighbouring pieces, and each takes two of every stage. */
constexpr int PIECE_INPUTS = 8;
constexpr int PIECE_STRIDE = 4;
constexpr int STAGE_PIECES = COMPUTE_WARPS * 2 * PIECE_STRIDE;
constexpr int STAGE_INPUTS = STAGE_PIECES * PIECE_INPUTS;
constexpr int STAGES_MAX = 4;

/* A large matrix goes to many short-lived blocks, so that the card evens out the load. With one long block for each
 * SM, some SMs get two, and the kernel waits for those. */
constexpr int BLOCK_STAGES_MAX = 8;

enum {
    TILE_BARRIER = 1,
    FIRST_TILE_BARRIER, /* also waits for the scales */
};

struct Stage {
    uint4 pieces[TILE_ROWS][STAGE_PIECES];
};

/* The ring follows this in shared memory. */
struct alignas(128) Shared {
    Barrier filled[STAGES_MAX];
    Barrier drained[STAGES_MAX];
    float scales[STREAM_ROWS_MAX];
    float sums[2][COMPUTE_WARPS][STREAM_ROWS_MAX][TILE_ROWS]; /* tiles take turns, so one barrier a tile is enough */
};

static_assert(sizeof(Shared) + STAGES_MAX * sizeof(Stage) <= HALF_SM_SHARED_BYTES);

#if COMPILING_FOR_HOPPER

/* One thread. A copy takes about 50 ns to issue, however small it is, so each is a whole half of a stage. */
__device__ void fetch_weights(const Product &p, const CUtensorMap &weights, int tile_count, Shared &shared,
                              Ring<Stage> ring)
{
    for (int tile = blockIdx.x; tile < tile_count; tile += gridDim.x) {
        for (int word = 0; word < p.inputs / 2; word += STAGE_INPUTS / 2, ring.advance()) {
            if (ring.lap > 0)
                shared.drained[ring.index].wait(ring.lap - 1);
            shared.filled[ring.index].arrive_expecting(sizeof(Stage));
            for (int half = 0; half < 2; half++)
                copy_tile(ring.stage().pieces[half * TILE_ROWS / 2], weights, half_start<TILE_ROWS>(p, tile, half),
                          word, shared.filled[ring.index], EVICT_FIRST);
        }
    }
}

__device__ uint4 select(bool first, uint4 a, uint4 b)
{
    return {first ? a.x : b.x, first ? a.y : b.y, first ? a.z : b.z, first ? a.w : b.w};
}

/* One compute thread's share of every stage: two pieces of two weight rows, and of one row of the input. */
template <typename T>
struct Share {
    const int row = threadIdx.x % WARP / 4;
    const int first_piece = threadIdx.x / WARP * 2 * PIECE_STRIDE + threadIdx.x % 4;
    int inputs_left; /* from its first piece on */
    const T *in;

    /* Columns of the mma beyond the batch repeat its last row, and are never stored. */
    __device__ explicit Share(const Product &p)
        : inputs_left(p.inputs - first_piece * PIECE_INPUTS),
          in(static_cast<const T *>(p.in) + min(row, p.rows - 1) * p.inputs + first_piece * PIECE_INPUTS)
    {
    }

    __device__ void load(uint4 (&inputs)[2], int first_input) const
    {
#pragma unroll
        for (int piece = 0; piece < 2; piece++) {
            int input = first_input + piece * PIECE_STRIDE * PIECE_INPUTS;
            inputs[piece] = input < inputs_left ? *reinterpret_cast<const uint4 *>(in + input) : uint4{};
        }
    }

    __device__ void multiply(float (&sums)[4], const Stage &stage, const uint4 (&inputs)[2]) const
    {
        /* Odd rows read their two pieces in the other order, which keeps each quarter of a warp on distinct banks. */
        const int odd = row % 2;
        uint4 read[2][2];
#pragma unroll
        for (int i = 0; i < 4; i++)
            read[i / 2][i % 2] = stage.pieces[row + i / 2 * 8][first_piece + (i % 2 ^ odd) * PIECE_STRIDE];
#pragma unroll
        for (int piece = 0; piece < 2; piece++) {
            const uint4 low = select(odd, read[0][piece ^ 1], read[0][piece]);
            const uint4 high = select(odd, read[1][piece ^ 1], read[1][piece]);
            mma_16x8x16<T>(sums, {low.x, high.x, low.y, high.y}, inputs[piece].x, inputs[piece].y);
            mma_16x8x16<T>(sums, {low.z, high.z, low.w, high.w}, inputs[piece].z, inputs[piece].w);
        }
    }
};

template <typename T>
__device__ void multiply(const Product &p, int tile_count, Shared &shared, Ring<Stage> ring)
{
    constexpr int WINDOW_STAGES = 4, WINDOW_INPUTS = WINDOW_STAGES * STAGE_INPUTS;
    const int warp = threadIdx.x / WARP, lane = threadIdx.x % WARP;
    /* The first warps also finish the outputs, with eight lanes to a row of the batch. */
    const int out_row = threadIdx.x / 8, out_offset = threadIdx.x % 8;
    const bool finishes = warp * (WARP / 8) < p.rows;
    const Share<T> share(p);
    int refills = DIVIDE_UP(tile_count - blockIdx.x, gridDim.x) * DIVIDE_UP(p.inputs, STAGE_INPUTS) - ring.size;

    wait_for_previous();
    /* The input runs a few stages ahead, in registers. Where that is all of it, it is loaded only once. */
    uint4 window[WINDOW_STAGES][2];
#pragma unroll
    for (int s = 0; s < WINDOW_STAGES; s++)
        share.load(window[s], s * STAGE_INPUTS);
    float squares = 0;
    for (int tile = blockIdx.x, turn = 0; tile < tile_count; tile += gridDim.x, turn ^= 1) {
        const Outputs<T, TILE_ROWS, 1> outputs(p, finishes, out_row, tile, out_offset);
        float sums[4] = {};
        for (int first = 0; first < p.inputs; first += WINDOW_INPUTS) {
#pragma unroll
            for (int s = 0; s < WINDOW_STAGES; s++) {
                int inputs_left = p.inputs - first - s * STAGE_INPUTS;
                if (inputs_left <= 0)
                    break;
                shared.filled[ring.index].wait(ring.lap);
                share.multiply(sums, ring.stage(), window[s]);
                if (refills-- > 0) {
                    /* Without the fence, the next copy can overtake reads that are still queued. */
                    fence_async_proxy();
                    __syncwarp();
                    if (lane == 0)
                        shared.drained[ring.index].arrive();
                }
                ring.advance();
                if (p.inputs > WINDOW_INPUTS)
                    share.load(window[s], (inputs_left > WINDOW_INPUTS ? first + WINDOW_INPUTS : 0) + s * STAGE_INPUTS);
            }
        }

#pragma unroll
        for (int i = 0; i < 4; i++)
            shared.sums[turn][warp][lane % 4 * 2 + i % 2][i / 2 * 8 + lane / 4] = sums[i];
        if (tile == blockIdx.x)
            meet_named<COMPUTE_THREADS + WARP>(FIRST_TILE_BARRIER);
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

template <typename T>
__global__ void __launch_bounds__(THREADS, 2)
    stream_kernel(const __grid_constant__ Product p, const __grid_constant__ CUtensorMap weights, int tile_count,
                  int stage_count)
{
#if COMPILING_FOR_HOPPER
    extern __shared__ __align__(128) char memory[];
    auto &shared = *reinterpret_cast<Shared *>(memory);
    const Ring<Stage> ring = {reinterpret_cast<Stage *>(&shared + 1), stage_count};
    let_next_start();
    if (threadIdx.x < stage_count) {
        shared.filled[threadIdx.x].start(1);
        shared.drained[threadIdx.x].start(COMPUTE_WARPS);
        fence_async_proxy();
    }
    __syncthreads();
    if (threadIdx.x < COMPUTE_THREADS) {
        multiply<T>(p, tile_count, shared, ring);
    } else if (threadIdx.x == COMPUTE_THREADS) {
        fetch_weights(p, weights, tile_count, shared, ring);
    } else if (threadIdx.x >= COMPUTE_THREADS + WARP) {
        find_scales<2>(p, 0, STREAM_ROWS_MAX, shared.scales);
        meet_named<COMPUTE_THREADS + WARP>(FIRST_TILE_BARRIER);
    }
#endif
}

} // namespace

bool run_stream_product(const Context &context, DType dtype, const Product &product, int *out_parts, Error *error)
{
    CHECK(product.rows <= STREAM_ROWS_MAX);
    const int tiles = DIVIDE_UP(product.outputs, TILE_ROWS), tile_stages = DIVIDE_UP(product.inputs, STAGE_INPUTS);
    const int fewest_tiles = product.norm_weight ? DIVIDE_UP(tiles, int(NORM_PARTS)) : 1;
    const int block_tiles = MAX(fewest_tiles, MIN(DIVIDE_UP(tiles, context.sm_count), BLOCK_STAGES_MAX / tile_stages));
    const int blocks = *out_parts = DIVIDE_UP(tiles, block_tiles);
    const int stages = MIN(STAGES_MAX, block_tiles * tile_stages);
    const Grid grid = {dim3(blocks), THREADS, sizeof(Shared) + stages * sizeof(Stage)};

    CUtensorMap weights;
    return describe_plain_tiles(&weights, product.weight, product.outputs, product.inputs * dtype_bytes(dtype),
                                TILE_ROWS / 2, sizeof(Stage) / TILE_ROWS, error) &&
           with_narrow_type(dtype, [&](auto type) {
               return launch(context, stream_kernel<decltype(type)>, grid, error, product, weights, tiles, stages);
           });
}
