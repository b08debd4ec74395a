/* OP_PLAN_ADAPTERS. Group 0 is the rows without an adapter. */
#include "kernels/cuda/low_rank/low_rank.cuh"
#include "kernels/cuda/low_rank/tiles.cuh"

namespace
{

constexpr int PLAN_THREADS = 256;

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
__device__ int group_of_row(const PlanArguments &a, int row)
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

__global__ void __launch_bounds__(PLAN_THREADS) plan_kernel(PlanArguments a)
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

} // namespace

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
