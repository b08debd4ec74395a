/* The plan sorts a step's rows into tiles whose rows have one adapter, so that a block reads an adapter's weights once
 * for all of them. `shrink` then takes each tile down to the adapter's rank, and `expand` brings it back up and adds
 * it. Every sum has one order, whichever rows share a tile. */
#include "kernels/cuda/low_rank.cuh"

#include "kernels/cuda/linear/product.cuh"

constexpr int TILE_ROWS = LOW_RANK_TILE_ROWS;
constexpr int NO_ROW = -1;
constexpr int PLAN_THREADS = 256;
constexpr int SHRINK_THREADS = 256;
constexpr int SHRINK_RANKS = 4; /* for each block */
constexpr int EXPAND_THREADS = 128;
constexpr int PIECE = LOW_RANK_MULTIPLE;

/* Rows fill a tile from its start. Those without an adapter, padding included, have tiles too. */
struct Tile {
    int adapter;
    int rows[TILE_ROWS];
};
static_assert(sizeof(Tile) == LOW_RANK_PLAN_COLUMNS * sizeof(int));
static_assert(TILE_ROWS * SHRINK_RANKS == WARP);

/* Each adapter, and the lack of one, may leave a tile part full. */
static int tile_count(int rows, int adapter_slots)
{
    return MIN(rows, rows / TILE_ROWS + adapter_slots + 1);
}

/* Planning. Group 0 is the rows without an adapter. */

struct PlanArguments {
    Batch batch;
    const int *slot_adapters;
    int group_count;
    int rows;
    Tile *tiles;
    int tile_count;
    float *marks;
};

/* Sequences lie in the order of their rows. */
static __device__ int group_of_row(const PlanArguments &a, int row)
{
    if (!a.slot_adapters)
        return int(a.marks[row]);
    if (row >= a.batch.counts->rows)
        return 0;
    int low = 0, high = a.batch.counts->sequences - 1;
    while (low < high) {
        int middle = (low + high + 1) / 2;
        if (a.batch.sequences[middle].first_row <= row)
            low = middle;
        else
            high = middle - 1;
    }
    return 1 + a.slot_adapters[a.batch.sequences[low].slot];
}

static __global__ void __launch_bounds__(PLAN_THREADS) plan_kernel(PlanArguments a)
{
    extern __shared__ int next_place[]; /* for each group: first its size, then a cursor over the tiles' rows */
    wait_for_previous();
    for (int group = threadIdx.x; group < a.group_count; group += PLAN_THREADS)
        next_place[group] = 0;
    for (int tile = threadIdx.x; tile < a.tile_count; tile += PLAN_THREADS) {
        a.tiles[tile].adapter = NO_ADAPTER;
        for (int &row : a.tiles[tile].rows)
            row = NO_ROW;
    }
    __syncthreads();
    for (int row = threadIdx.x; row < a.rows; row += PLAN_THREADS)
        atomicAdd(&next_place[group_of_row(a, row)], 1);
    __syncthreads();
    for (int group = 0, place = 0; threadIdx.x == 0 && group < a.group_count; group++) {
        int size = next_place[group];
        next_place[group] = place;
        place += ROUND_UP(size, TILE_ROWS);
    }
    __syncthreads();
    for (int row = threadIdx.x; row < a.rows; row += PLAN_THREADS) {
        int group = group_of_row(a, row), place = atomicAdd(&next_place[group], 1);
        Tile &tile = a.tiles[place / TILE_ROWS];
        tile.rows[place % TILE_ROWS] = row;
        if (place % TILE_ROWS == 0)
            tile.adapter = group - 1;
        if (a.slot_adapters && a.marks)
            a.marks[row] = float(group);
    }
}

bool run_plan_adapters(const Context &context, const PlanAdaptersOp &op, const Launch &step, Error *error)
{
    const int rows = step.shape.rows, group_count = op.adapter_slots + 1;
    PlanArguments arguments = {*step.batch,
                               data_of<int>(op.slot_adapters),
                               group_count,
                               rows,
                               data_of<Tile>(op.plan),
                               tile_count(rows, op.adapter_slots),
                               data_of<float>(op.marks)};
    return launch(context, plan_kernel, {dim3(1), dim3(PLAN_THREADS), group_count * sizeof(int)}, error, arguments);
}

/* The products */

struct Part {
    const char *slots;
    size_t slot_bytes;
    int first_output;
    int outputs;

    __device__ const LowRankHeader *header(int adapter) const
    {
        return reinterpret_cast<const LowRankHeader *>(slots + adapter * slot_bytes);
    }
};

template <typename T>
struct LowRankArguments {
    const Tile *tiles;
    const T *in;
    int inputs;
    Part parts[LOW_RANK_PARTS_MAX];
    int part_count;
    float *narrow; /* [rows][part_count][rank_max] */
    int rank_max;
    T *sums;
    int width; /* of the sums */
    T *gated;  /* NULL without a gate */

    __device__ float *narrow_of(int row, int part) const
    {
        return narrow + (size_t(row) * part_count + part) * rank_max;
    }
};

/* The grid is tiles by ranks by parts. */
template <typename T>
static __global__ void __launch_bounds__(SHRINK_THREADS) shrink_kernel(const __grid_constant__ LowRankArguments<T> a)
{
    __shared__ float warp_sums[SHRINK_THREADS / WARP][WARP];
    let_next_start();
    wait_for_previous();
    const Tile &tile = a.tiles[blockIdx.x];
    const int first_rank = blockIdx.y * SHRINK_RANKS, part = blockIdx.z, lane = threadIdx.x % WARP;
    if (tile.adapter == NO_ADAPTER || first_rank >= a.parts[part].header(tile.adapter)->rank)
        return;
    const LowRankHeader *header = a.parts[part].header(tile.adapter);
    const T *down = reinterpret_cast<const T *>(header + 1) + size_t(first_rank) * a.inputs;

    float sums[TILE_ROWS * SHRINK_RANKS] = {};
    for (int column = threadIdx.x * PIECE; column < a.inputs; column += SHRINK_THREADS * PIECE) {
        Vector<float, PIECE> weights[SHRINK_RANKS];
#pragma unroll
        for (int rank = 0; rank < SHRINK_RANKS; rank++)
            weights[rank] = load_floats<PIECE>(down + size_t(rank) * a.inputs + column);
#pragma unroll
        for (int i = 0; i < TILE_ROWS; i++) {
            if (tile.rows[i] == NO_ROW)
                continue;
            auto values = load_floats<PIECE>(a.in + size_t(tile.rows[i]) * a.inputs + column);
#pragma unroll
            for (int j = 0; j < SHRINK_RANKS * PIECE; j++)
                sums[i * SHRINK_RANKS + j / PIECE] += values.at[j % PIECE] * weights[j / PIECE].at[j % PIECE];
        }
    }
#pragma unroll
    for (int i = 0; i < WARP; i++) {
        float sum = warp_sum(sums[i]);
        if (lane == i)
            warp_sums[threadIdx.x / WARP][i] = sum;
    }
    __syncthreads();
    const int row = tile.rows[lane / SHRINK_RANKS];
    if (threadIdx.x >= WARP || row == NO_ROW)
        return;
    float total = 0;
    for (const float(&partial)[WARP] : warp_sums)
        total += partial[lane];
    a.narrow_of(row, part)[first_rank + lane % SHRINK_RANKS] = total * header->scale;
}

/* Adds the adapter's change to one column of a tile's rows, and returns whether it has one. */
template <typename T>
static __device__ bool add_change(const LowRankArguments<T> &a, const Tile &tile, int column, float (&sums)[TILE_ROWS])
{
    int part = 0;
    while (part < a.part_count && unsigned(column - a.parts[part].first_output) >= unsigned(a.parts[part].outputs))
        part++;
    if (tile.adapter == NO_ADAPTER || part == a.part_count)
        return false;
    const LowRankHeader *header = a.parts[part].header(tile.adapter);
    const int ranks = header->rank, stride = LOW_RANK_PADDED(a.parts[part].outputs);
    const T *up =
        reinterpret_cast<const T *>(header + 1) + size_t(ranks) * a.inputs + column - a.parts[part].first_output;
    for (int first = 0; first < ranks; first += PIECE) {
        float weights[PIECE];
#pragma unroll
        for (int j = 0; j < PIECE; j++)
            weights[j] = float(up[size_t(first + j) * stride]);
#pragma unroll
        for (int i = 0; i < TILE_ROWS; i++) {
            if (tile.rows[i] == NO_ROW)
                continue;
            auto narrow = load_floats<PIECE>(a.narrow_of(tile.rows[i], part) + first);
#pragma unroll
            for (int j = 0; j < PIECE; j++)
                sums[i] += narrow.at[j] * weights[j];
        }
    }
    return ranks > 0;
}

template <typename T>
static __device__ void load_column(const LowRankArguments<T> &a, const Tile &tile, int column, float (&sums)[TILE_ROWS])
{
#pragma unroll
    for (int i = 0; i < TILE_ROWS; i++)
        sums[i] = tile.rows[i] == NO_ROW ? 0 : float(a.sums[size_t(tile.rows[i]) * a.width + column]);
}

/* The grid is tiles by runs of output columns. */
template <typename T>
static __global__ void __launch_bounds__(EXPAND_THREADS) expand_kernel(const __grid_constant__ LowRankArguments<T> a)
{
    let_next_start();
    wait_for_previous();
    const Tile tile = a.tiles[blockIdx.x];
    const int column = blockIdx.y * EXPAND_THREADS + threadIdx.x, out_width = a.gated ? a.width / 2 : a.width;
    if (column >= out_width || tile.rows[0] == NO_ROW || (tile.adapter == NO_ADAPTER && !a.gated))
        return;
    float sums[TILE_ROWS], ups[TILE_ROWS];
    load_column(a, tile, column, sums);
    if (!add_change(a, tile, column, sums) && !a.gated)
        return;
    if (a.gated) {
        load_column(a, tile, out_width + column, ups);
        add_change(a, tile, out_width + column, ups);
    }
    T *out = (a.gated ? a.gated : a.sums) + column;
#pragma unroll
    for (int i = 0; i < TILE_ROWS; i++)
        if (tile.rows[i] != NO_ROW)
            out[size_t(tile.rows[i]) * out_width] = T(a.gated ? swiglu(sums[i], ups[i]) : sums[i]);
}

template <typename T>
static bool launch_products(const Context &context, const LowRankOp &op, int rows, Error *error)
{
    LowRankArguments<T> a = {};
    a.tiles = data_of<Tile>(op.plan);
    a.in = data_of<T>(op.in);
    a.inputs = op.in->columns;
    for (int i = 0; i < op.part_count; i++)
        a.parts[i] = {data_of<char>(op.parts[i].slots), tensor_row_bytes(op.parts[i].slots), op.parts[i].first_output,
                      op.parts[i].outputs};
    a.part_count = op.part_count;
    a.narrow = data_of<float>(op.narrow);
    a.rank_max = op.narrow->columns / op.part_count;
    a.sums = data_of<T>(op.sums);
    a.width = op.sums->columns;
    a.gated = data_of<T>(op.out);

    const int tiles = tile_count(rows, op.adapter_slots), out_width = (op.out ? op.out : op.sums)->columns;
    const Grid shrink = {dim3(tiles, a.rank_max / SHRINK_RANKS, op.part_count), dim3(SHRINK_THREADS)};
    const Grid expand = {dim3(tiles, DIVIDE_UP(out_width, EXPAND_THREADS)), dim3(EXPAND_THREADS)};
    return launch(context, shrink_kernel<T>, shrink, error, a) && launch(context, expand_kernel<T>, expand, error, a);
}

bool run_low_rank(const Context &context, const LowRankOp &op, int rows, Error *error)
{
    return with_type(op.in->dtype,
                     [&](auto type) { return launch_products<decltype(type)>(context, op, rows, error); });
}
