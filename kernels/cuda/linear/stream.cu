/* A product with up to 8 rows, where nothing matters but reading the weights once, without a pause.
 *
 * A block takes whole tiles of 16 weight rows, so nothing is summed between blocks. One thread copies them through a
 * ring in shared memory, and starts before the previous kernel has ended; most of a small model's matrix is in place
 * by the time its input exists. Eight warps split each stage along the inputs. The weights are mma's A operand and the
 * batch its 8 columns, so 8 rows cost little more than one. A quantized weight differs only in what a thread does with
 * a stage (stream_share.cuh). */
#include "kernels/cuda/linear/stream_share.cuh"

namespace
{

using Stage = StreamStage;
constexpr int TILE_ROWS = STREAM_TILE_ROWS;
constexpr int THREADS = STREAM_THREADS + 2 * WARP; /* one more warp copies, and one works out the norm's scales */
constexpr int STAGES_MIN = 3;                      /* that copies of the input must leave room for */
constexpr int STAGES_MAX = 4;

/* A large matrix goes to many short-lived blocks, so that the card evens out the load. With one long block for each
 * SM, some SMs get two, and the kernel waits for those. */
constexpr int BLOCK_STAGES_MAX = 8;
constexpr int CODED_BLOCK_STAGES_MAX = 32; /* such a block takes longer to start */

/* The ring follows this in shared memory. */
struct alignas(128) Shared {
    Barrier filled[STAGES_MAX];
    Barrier drained[STAGES_MAX];
    float scales[STREAM_ROWS_MAX];
    float sums[2][STREAM_WARPS][STREAM_ROWS_MAX][TILE_ROWS]; /* tiles take turns, so one barrier a tile is enough */
};

static_assert(sizeof(Shared) + STAGES_MAX * sizeof(Stage) <= HALF_SM_SHARED_BYTES);

#if COMPILING_FOR_HOPPER

constexpr int STAGE_WORDS = STAGE_PIECES * sizeof(uint4) / sizeof(uint32_t);

/* One thread. A copy takes about 50 ns to issue, however small it is, so each is a whole half of a stage. */
__device__ void fetch_weights(const Product &p, const CUtensorMap &weights, const StreamWork &work, Shared &shared,
                              Ring<Stage> ring)
{
    for (int tile = blockIdx.x; tile < work.tiles; tile += gridDim.x) {
        for (int word = 0; word < work.tile_stages * STAGE_WORDS; word += STAGE_WORDS, ring.advance()) {
            if (ring.lap > 0)
                shared.drained[ring.index].wait(ring.lap - 1);
            shared.filled[ring.index].arrive_expecting(sizeof(Stage));
            for (int half = 0; half < 2; half++)
                copy_tile(ring.stage().pieces[half * TILE_ROWS / 2], weights, half_start<TILE_ROWS>(p, tile, half),
                          word, shared.filled[ring.index], EVICT_FIRST);
        }
    }
}

template <typename T, typename Share>
__device__ void multiply(const Product &p, const CodeScales &scales, const StreamWork &work, Shared &shared,
                         Ring<Stage> ring)
{
    const int warp = threadIdx.x / WARP, lane = threadIdx.x % WARP;
    /* The first warps also finish the outputs, with eight lanes to a row of the batch. */
    const int out_row = threadIdx.x / 8, out_offset = threadIdx.x % 8;
    const bool finishes = warp * (WARP / 8) < p.rows;
    Share share(p, scales, work, reinterpret_cast<uint4 *>(ring.stages + ring.size));
    int refills = DIVIDE_UP(work.tiles - blockIdx.x, gridDim.x) * work.tile_stages - ring.size;

    wait_for_previous();
    if (p.leads)
        let_next_start();
    share.take_input();
    float squares = 0;
    Ranked best = 0;
    for (int tile = blockIdx.x, turn = 0; tile < work.tiles; tile += gridDim.x, turn ^= 1) {
        const Outputs<T, TILE_ROWS, 1> outputs(p, finishes, out_row, tile, out_offset);
        float sums[4] = {};
        share.begin_tile(tile);
        for (int first = 0; first < work.tile_stages; first += share.WINDOW_STAGES) {
#pragma unroll
            for (int place = 0; place < share.WINDOW_STAGES; place++) {
                if (first + place >= work.tile_stages)
                    break;
                shared.filled[ring.index].wait(ring.lap);
                share.multiply(sums, ring.stage(), first + place, place);
                if (refills-- > 0) {
                    /* Without the fence, the next copy can overtake reads that are still queued. */
                    fence_async_proxy();
                    __syncwarp();
                    if (lane == 0)
                        shared.drained[ring.index].arrive();
                }
                ring.advance();
                share.end_stage(first + place, place);
            }
        }
        share.end_tile(sums);

#pragma unroll
        for (int i = 0; i < 4; i++)
            shared.sums[turn][warp][lane % 4 * 2 + i % 2][i / 2 * 8 + lane / 4] = sums[i];
        if (tile == blockIdx.x)
            meet_named<STREAM_THREADS + WARP>(FIRST_TILE_BARRIER);
        else
            sync_named<STREAM_THREADS>(TILE_BARRIER);
        if (!finishes)
            continue;
        Vector<float, 1> totals[2] = {};
#pragma unroll
        for (int i = 0; i < 2 * STREAM_WARPS; i++)
            totals[i % 2].at[0] += shared.sums[turn][i / 2][out_row][i % 2 * 8 + out_offset];
        squares += outputs.finish(p, totals, shared.scales[out_row]);
        if (p.best)
            best = max(best, outputs.best(p, totals));
    }
    if (p.best)
        offer_best<8>(p, out_row, best);
    squares = warp_sum<8>(squares);
    if (p.norm_weight && out_row < p.rows && out_offset == 0)
        p.out_squares[out_row * NORM_PARTS + blockIdx.x] = squares;
}

#endif

template <typename T, typename Share>
__global__ void __launch_bounds__(THREADS, 2)
    stream_kernel(const __grid_constant__ Product p, const __grid_constant__ WeightTiles weights,
                  const __grid_constant__ StreamWork work)
{
#if COMPILING_FOR_HOPPER
    extern __shared__ __align__(128) char memory[];
    auto &shared = *reinterpret_cast<Shared *>(memory);
    const Ring<Stage> ring = {reinterpret_cast<Stage *>(&shared + 1), work.ring_size};
    if (!p.leads)
        let_next_start();
    if (threadIdx.x < ring.size) {
        shared.filled[threadIdx.x].start(1);
        shared.drained[threadIdx.x].start(STREAM_WARPS);
        fence_async_proxy();
    }
    __syncthreads();
    if (threadIdx.x < STREAM_THREADS) {
        multiply<T, Share>(p, weights.scales, work, shared, ring);
    } else if (threadIdx.x == STREAM_THREADS) {
        fetch_weights(p, weights.map, work, shared, ring);
    } else if (threadIdx.x >= STREAM_THREADS + WARP) {
        find_scales<2>(p, 0, STREAM_ROWS_MAX, shared.scales);
        meet_named<STREAM_THREADS + WARP>(FIRST_TILE_BARRIER);
    }
#endif
}

size_t shared_bytes(const StreamWork &work, int rows, int block_tiles)
{
    const size_t copied_pieces = size_t(rows) * work.input_pieces + size_t(block_tiles) * TILE_ROWS * work.scale_pieces;
    return sizeof(Shared) + work.ring_size * sizeof(Stage) + copied_pieces * sizeof(uint4);
}

bool needs_copies(WeightFormat format)
{
    return format.code == CODE_INT4 || (format.code && format.group_columns);
}

template <typename T, WeightCode CODE>
auto choose_kernel(WeightFormat format)
{
    if constexpr (CODE == CODE_NONE)
        return stream_kernel<T, WindowShare<T, CODE>>;
    else if constexpr (CODE == CODE_INT4)
        return stream_kernel<T, CopyShare<T, CODE>>;
    else
        return needs_copies(format) ? stream_kernel<T, CopyShare<T, CODE>> : stream_kernel<T, WindowShare<T, CODE>>;
}

struct Division {
    StreamWork work;
    Grid grid;
};

Division divide(const Context &context, const Product &product)
{
    const WeightCode code = product.format.code;
    const int stage_inputs = STAGE_PIECES * piece_inputs(code);
    StreamWork work = {DIVIDE_UP(product.outputs, TILE_ROWS), DIVIDE_UP(product.inputs, stage_inputs), 0, 0, 0};
    const int fewest_tiles = product.norm_weight ? DIVIDE_UP(work.tiles, int(NORM_PARTS)) : 1;
    /* Widening codes keeps an SM busy only with two blocks. */
    const int even_tiles = DIVIDE_UP(work.tiles, (code ? 2 : 1) * context.sm_count);
    const int block_tiles =
        MAX(fewest_tiles, MIN(even_tiles, (code ? CODED_BLOCK_STAGES_MAX : BLOCK_STAGES_MAX) / work.tile_stages));
    work.ring_size = MIN(STAGES_MAX, block_tiles * work.tile_stages);
    if (needs_copies(product.format)) {
        const CodedRow row = coded_row(product.format, product.inputs);
        /* The padding puts neighbouring rows on different banks. */
        work.input_pieces = work.tile_stages * stage_inputs / 8 + PIECE_STRIDE;
        work.scale_pieces = DIVIDE_UP(row.groups * (code == CODE_INT4 ? 5 : 4), int(sizeof(uint4)));
    }
    while (work.ring_size > STAGES_MIN && shared_bytes(work, product.rows, block_tiles) > HALF_SM_SHARED_BYTES)
        work.ring_size--;
    return {work, {dim3(DIVIDE_UP(work.tiles, block_tiles)), THREADS, shared_bytes(work, product.rows, block_tiles)}};
}

bool describe_stages(WeightTiles *weights, DType dtype, const Product &p, Error *error)
{
    const CodedRow coded = coded_row(p.format, p.inputs);
    const size_t row_bytes = p.format.code ? coded.scales_offset : p.inputs * dtype_bytes(dtype);
    weights->scales = describe_scales(p.weight, p.format, p.outputs, p.inputs);
    return describe_plain_tiles(&weights->map, p.weight, p.outputs, row_bytes, p.format.code ? coded.bytes : row_bytes,
                                TILE_ROWS / 2, sizeof(Stage) / TILE_ROWS, error);
}

} // namespace

bool can_stream(const Context &context, const Product &product)
{
    return product.rows <= STREAM_ROWS_MAX && divide(context, product).grid.shared_bytes <= HALF_SM_SHARED_BYTES;
}

bool run_stream_product(const Context &context, DType dtype, const Product &product, int *out_parts, Error *error)
{
    CHECK(can_stream(context, product));
    const Division division = divide(context, product);
    *out_parts = division.grid.blocks.x;
    WeightTiles weights;
    return describe_stages(&weights, dtype, product, error) && with_narrow_type(dtype, [&](auto type) {
               return with_tile_code(product.format, [&](auto code) {
                   return launch(context, choose_kernel<decltype(type), decltype(code)::value>(product.format),
                                 division.grid, error, product, weights, division.work);
               });
           });
}
