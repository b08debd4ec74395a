/* The plan sorts a step's rows into tiles whose rows have one adapter, so that a block reads an adapter's weights once
 * for all of them. `shrink` then takes each tile down to the adapter's rank, and `expand` brings it back up and adds
 * it. Both have their weights in registers before the previous kernel ends. Every sum has one order, whichever rows
 * share a tile. */
#include "kernels/cuda/low_rank.cuh"

#include "kernels/cuda/linear/product.cuh"

constexpr int TILE_ROWS = LOW_RANK_TILE_ROWS;
constexpr int NO_ROW = -1;
constexpr int PLAN_THREADS = 256;
constexpr int BAND_RANKS = 16; /* that a block works on at a time */
constexpr int SHRINK_THREADS = 256;
constexpr int EXPAND_THREADS = TILE_ROWS * BAND_RANKS;
template <typename T>
constexpr int EXPAND_COLUMNS = 8 / sizeof(T); /* for each thread */

/* Rows fill a tile from its start. Those without an adapter, padding included, have tiles too. */
struct Tile {
    int adapter;
    int rows[TILE_ROWS];
};
static_assert(sizeof(Tile) == LOW_RANK_PLAN_COLUMNS * sizeof(int));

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
    const char *slots; /* NULL for a gate's half that no adapter changes */
    size_t slot_bytes;
    int first_output;
    int outputs;
    int number; /* among the op's */

    __device__ const LowRankHeader *header(int adapter) const
    {
        return reinterpret_cast<const LowRankHeader *>(slots + adapter * slot_bytes);
    }

    __device__ int rank(int adapter) const
    {
        return slots && adapter != NO_ADAPTER ? header(adapter)->rank : 0;
    }
};

template <typename T>
struct LowRankArguments {
    const Tile *tiles;
    const T *in;
    int inputs;
    Part parts[LOW_RANK_PARTS_MAX];
    int part_count;
    float *narrow; /* [rows][part_count][slices][rank_max] */
    int slices;
    int rank_max;
    T *sums;
    int width; /* of the sums */
    T *gated;  /* NULL without a gate */

    __device__ float *narrow_of(int row, const Part &part, int slice) const
    {
        return narrow + ((size_t(row) * part_count + part.number) * slices + slice) * rank_max;
    }
};

/* A block with nothing to do leaves at once. One stays, or the next kernel could overtake the previous one. */
static __device__ void leave_idle()
{
    if (blockIdx.x == 0 && blockIdx.y == 0 && blockIdx.z == 0)
        wait_for_previous();
}

/* Keeps a load from sinking below the wait that follows. */
template <typename Values>
static __device__ void pin(Values &values)
{
#pragma unroll
    for (uint32_t &word : reinterpret_cast<uint32_t(&)[sizeof values / 4]>(values))
        asm volatile("" : "+r"(word));
}

/* A warp's product of a band of ranks with a tile's rows, over some of a slice's inputs. As in mma, lane l ends with
 * ranks l / 4 and 8 further on, for rows l % 4 * 2 and the next. */
template <typename T>
struct Shrinker {
    static constexpr int PIECE = 8, STEP = 4 * PIECE, STEPS = LOW_RANK_SLICE_INPUTS / (SHRINK_THREADS / WARP) / STEP;
    using Piece = Vector<T, PIECE>;

    const LowRankArguments<T> &a;
    const int line = threadIdx.x % WARP / 4;
    const int first_input = blockIdx.y * LOW_RANK_SLICE_INPUTS + threadIdx.x / WARP * STEPS * STEP;
    Piece weights[2][STEPS];

    __device__ void load(Piece (&pieces)[STEPS], const T *row, bool exists) const
    {
#pragma unroll
        for (int step = 0; step < STEPS; step++) {
            const int input = first_input + step * STEP + threadIdx.x % 4 * PIECE;
            pieces[step] = exists && input < a.inputs ? *reinterpret_cast<const Piece *>(row + input) : Piece{};
        }
    }

    __device__ Shrinker(const LowRankArguments<T> &a, const T *down, int ranks) : a(a)
    {
#pragma unroll
        for (int half = 0; half < 2; half++)
            load(weights[half], down + size_t(line + 8 * half) * a.inputs, line + 8 * half < ranks);
        pin(weights);
    }

    /* A sum does not care in what order its terms come, so a lane's piece makes two steps of mma as it lies. */
    __device__ void multiply(float (&sums)[4], int step, const Piece &in) const
    {
        const auto &low = reinterpret_cast<const uint4 &>(weights[0][step]),
                   &high = reinterpret_cast<const uint4 &>(weights[1][step]),
                   &pairs = reinterpret_cast<const uint4 &>(in);
        mma_16x8x16<T>(sums, {low.x, high.x, low.y, high.y}, pairs.x, pairs.y);
        mma_16x8x16<T>(sums, {low.z, high.z, low.w, high.w}, pairs.z, pairs.w);
    }

    __device__ void multiply_without_tensor_cores(float (&sums)[4], int step, const Piece &in) const
    {
#pragma unroll 1
        for (int row = 0; row < TILE_ROWS; row++) {
            float own[2] = {};
#pragma unroll
            for (int i = 0; i < 2 * PIECE; i++)
                own[i % 2] +=
                    weights[i % 2][step].at[i / 2] * __shfl_sync(ALL_LANES, in.at[i / 2], row * 4 + threadIdx.x % 4);
            const float totals[] = {warp_sum<4>(own[0]), warp_sum<4>(own[1])};
#pragma unroll
            for (int i = 0; i < 4; i++)
                sums[i] += row == threadIdx.x % 4 * 2 + i % 2 ? totals[i / 2] : 0;
        }
    }

    __device__ void run(float (&sums)[4], int row) const
    {
        Piece in[STEPS];
        load(in, a.in + size_t(max(row, 0)) * a.inputs, row != NO_ROW);
#pragma unroll
        for (int step = 0; step < STEPS; step++)
            if constexpr (std::is_same_v<T, float>)
                multiply_without_tensor_cores(sums, step, in[step]);
            else
                multiply(sums, step, in[step]);
    }
};

/* The grid is tiles, by slices of the inputs, by bands of each part's ranks. */
template <typename T>
static __global__ void __launch_bounds__(SHRINK_THREADS) shrink_kernel(const __grid_constant__ LowRankArguments<T> a)
{
    __shared__ float warp_sums[SHRINK_THREADS / WARP][TILE_ROWS][BAND_RANKS];
    let_next_start();
    const Tile &tile = a.tiles[blockIdx.x];
    const Part &part = a.parts[blockIdx.z % a.part_count];
    const int first_rank = blockIdx.z / a.part_count * BAND_RANKS, ranks = part.rank(tile.adapter) - first_rank;
    if (ranks <= 0)
        return leave_idle();
    const LowRankHeader *header = part.header(tile.adapter);
    const float scale = header->scale;
    const int place = threadIdx.x / BAND_RANKS % TILE_ROWS, rank = threadIdx.x % BAND_RANKS;
    const int in_row = tile.rows[threadIdx.x % WARP / 4], out_row = tile.rows[place];
    const Shrinker<T> shrinker(a, reinterpret_cast<const T *>(header + 1) + size_t(first_rank) * a.inputs, ranks);
    wait_for_previous();

    float sums[4] = {};
    shrinker.run(sums, in_row);
#pragma unroll
    for (int i = 0; i < 4; i++)
        warp_sums[threadIdx.x / WARP][threadIdx.x % 4 * 2 + i % 2][shrinker.line + i / 2 * 8] = sums[i];
    __syncthreads();
    if (threadIdx.x >= TILE_ROWS * BAND_RANKS || out_row == NO_ROW || rank >= ranks)
        return;
    float total = 0;
    for (const auto &partial : warp_sums)
        total += partial[place][rank];
    a.narrow_of(out_row, part, blockIdx.y)[first_rank + rank] = total * scale;
}

/* What one part adds to a thread's columns of a tile's rows. */
template <typename T>
struct Change {
    using Columns = Vector<T, EXPAND_COLUMNS<T>>;
    using Band = Vector<float, TILE_ROWS>[BAND_RANKS];

    const LowRankArguments<T> &a;
    const Part &part;
    int adapter;
    int column; /* in the part */
    int ranks = part.rank(adapter);
    Columns weights[BAND_RANKS];
    float values[TILE_ROWS][EXPAND_COLUMNS<T>];

    __device__ void load_weights(int first_rank)
    {
        const size_t stride = LOW_RANK_PADDED(part.outputs);
        const T *up = reinterpret_cast<const T *>(part.header(adapter) + 1) + size_t(ranks) * a.inputs + column;
#pragma unroll
        for (int i = 0; i < BAND_RANKS; i++)
            weights[i] = first_rank + i < ranks && column < part.outputs
                             ? *reinterpret_cast<const Columns *>(up + (first_rank + i) * stride)
                             : Columns{};
    }

    /* The sum of the slices, for one row and rank. */
    __device__ float narrow(int row, int rank) const
    {
        constexpr int AT_ONCE = 16;
        float sum = 0;
        for (int first = 0; row != NO_ROW && rank < ranks && first < a.slices; first += AT_ONCE) {
            float terms[AT_ONCE];
#pragma unroll
            for (int i = 0; i < AT_ONCE; i++)
                terms[i] = first + i < a.slices ? a.narrow_of(row, part, first + i)[rank] : 0;
            for (float term : terms)
                sum += term;
        }
        return sum;
    }

    __device__ void add(const Band &band)
    {
#pragma unroll
        for (int rank = 0; rank < BAND_RANKS; rank++) {
            const auto rows = band[rank];
#pragma unroll
            for (int i = 0; i < TILE_ROWS * EXPAND_COLUMNS<T>; i++)
                values[i % TILE_ROWS][i / TILE_ROWS] += rows.at[i % TILE_ROWS] * float(weights[rank].at[i / TILE_ROWS]);
        }
    }

    __device__ float applied_to(const Columns &sums, int place, int i) const
    {
        return float(sums.at[i]) + (column + i < part.outputs ? values[place][i] : 0);
    }
};

/* The grid is tiles, by runs of output columns, by parts; but a block takes both HALVES of a gate. */
template <typename T, int HALVES>
static __global__ void __launch_bounds__(EXPAND_THREADS) expand_kernel(const __grid_constant__ LowRankArguments<T> a)
{
    using Columns = typename Change<T>::Columns;
    __shared__ typename Change<T>::Band bands[HALVES];
    let_next_start();
    const Tile tile = a.tiles[blockIdx.x];
    const int block_column = blockIdx.y * EXPAND_THREADS * EXPAND_COLUMNS<T>,
              column = block_column + threadIdx.x * EXPAND_COLUMNS<T>;
    const int columns = HALVES == 2 ? a.width / 2 : a.parts[blockIdx.z].outputs;
    Change<T> changes[] = {{a, a.parts[blockIdx.z], tile.adapter, column},
                           {a, a.parts[blockIdx.z + HALVES - 1], tile.adapter, column}};
    const int ranks = max(changes[0].ranks, changes[1].ranks);
    if (tile.rows[0] == NO_ROW || block_column >= columns || (HALVES == 1 && ranks == 0))
        return leave_idle();
    const int place = threadIdx.x / BAND_RANKS, rank = threadIdx.x % BAND_RANKS;
    const int own_row = a.tiles[blockIdx.x].rows[place];
#pragma unroll
    for (int half = 0; half < HALVES; half++)
        changes[half].load_weights(0);
#pragma unroll
    for (int half = 0; half < HALVES; half++)
        pin(changes[half].weights);
    wait_for_previous();

    auto sums_of = [&](int row, int half) {
        return reinterpret_cast<Columns *>(a.sums + size_t(row) * a.width + changes[half].part.first_output + column);
    };
    Columns sums[TILE_ROWS][HALVES] = {};
#pragma unroll
    for (int i = 0; i < TILE_ROWS * HALVES; i++)
        if (tile.rows[i / HALVES] != NO_ROW && column < columns)
            sums[i / HALVES][i % HALVES] = *sums_of(tile.rows[i / HALVES], i % HALVES);
#pragma unroll 1
    for (int first = 0; first < ranks; first += BAND_RANKS) {
#pragma unroll
        for (int half = 0; half < HALVES; half++) {
            if (first > 0)
                changes[half].load_weights(first);
            bands[half][rank].at[place] = changes[half].narrow(own_row, first + rank);
        }
        __syncthreads();
#pragma unroll
        for (int half = 0; half < HALVES; half++)
            changes[half].add(bands[half]);
        __syncthreads();
    }

#pragma unroll
    for (int i = 0; i < TILE_ROWS; i++) {
        if (tile.rows[i] == NO_ROW || column >= columns)
            continue;
        Vector<float, EXPAND_COLUMNS<T>> results;
#pragma unroll
        for (int j = 0; j < EXPAND_COLUMNS<T>; j++) {
            results.at[j] = changes[0].applied_to(sums[i][0], i, j);
            if constexpr (HALVES == 2)
                results.at[j] = swiglu(results.at[j], changes[1].applied_to(sums[i][1], i, j));
        }
        store_floats(HALVES == 2 ? a.gated + size_t(tile.rows[i]) * columns + column : sums_of(tile.rows[i], 0)->at,
                     results);
    }
}

template <typename T>
static LowRankArguments<T> describe(const LowRankOp &op)
{
    LowRankArguments<T> a = {};
    a.tiles = data_of<Tile>(op.plan);
    a.in = data_of<T>(op.in);
    a.inputs = op.in->columns;
    for (int i = 0; i < op.part_count; i++)
        a.parts[i] = {data_of<char>(op.parts[i].slots), tensor_row_bytes(op.parts[i].slots), op.parts[i].first_output,
                      op.parts[i].outputs, i};
    a.part_count = op.part_count;
    a.narrow = data_of<float>(op.narrow);
    a.slices = low_rank_slices(a.inputs);
    a.rank_max = op.narrow->columns / (op.part_count * a.slices);
    a.sums = data_of<T>(op.sums);
    a.width = op.sums->columns;
    a.gated = data_of<T>(op.out);
    return a;
}

/* Makes the parts the gate's half and the up projection's, in that order. */
template <typename T>
static LowRankArguments<T> in_halves(const LowRankArguments<T> &a)
{
    LowRankArguments<T> halved = a;
    for (int half = 0; half < 2; half++)
        halved.parts[half] = {nullptr, 0, half * a.width / 2, 0, 0};
    for (const Part *part = a.parts; part < a.parts + a.part_count; part++) {
        CHECK(part->first_output % (a.width / 2) == 0 && part->outputs <= a.width / 2);
        halved.parts[part->first_output > 0] = *part;
    }
    return halved;
}

template <typename T>
static bool launch_products(const Context &context, const LowRankOp &op, int rows, Error *error)
{
    const LowRankArguments<T> a = describe<T>(op);
    const int tiles = tile_count(rows, op.adapter_slots), bands = DIVIDE_UP(a.rank_max, BAND_RANKS);
    if (!launch(context, shrink_kernel<T>, {dim3(tiles, a.slices, bands * a.part_count), SHRINK_THREADS}, error, a))
        return false;
    auto grid = [&](int columns, int parts) -> Grid {
        return {dim3(tiles, DIVIDE_UP(columns, EXPAND_THREADS * EXPAND_COLUMNS<T>), parts), EXPAND_THREADS};
    };
    if (a.gated)
        return launch(context, expand_kernel<T, 2>, grid(a.width / 2, 1), error, in_halves(a));
    const int widest = MAX(MAX(a.parts[0].outputs, a.parts[1].outputs), a.parts[2].outputs);
    return launch(context, expand_kernel<T, 1>, grid(widest, a.part_count), error, a);
}

bool low_rank_supports(const LowRankOp &op, Error *error)
{
    for (const LowRankPart *part = op.parts; part < op.parts + op.part_count; part++)
        if (part->first_output % EXPAND_COLUMNS<__half> != 0)
            return error_set(error, ERROR_UNSUPPORTED,
                             "On a GPU, adapters need projections whose widths are multiples of %d.",
                             EXPAND_COLUMNS<__half>);
    return true;
}

bool run_low_rank(const Context &context, const LowRankOp &op, int rows, Error *error)
{
    return with_type(op.in->dtype,
                     [&](auto type) { return launch_products<decltype(type)>(context, op, rows, error); });
}
