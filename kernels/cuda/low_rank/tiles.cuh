/* The plan sorts a step's rows into tiles whose rows have one adapter, so that a block reads an adapter's weights once
 * for all of them. shrink.cu then takes each tile down to the adapter's rank, and expand.cu brings it back up and adds
 * it. Where the product leads, shrink.cu runs beside it, and expand.cu has its weights in registers before it ends.
 * Every sum has one order, whichever rows share a tile. */
#pragma once

#include "kernels/cuda/instructions.cuh"

constexpr int TILE_ROWS = LOW_RANK_TILE_ROWS;
constexpr int NO_ROW = -1;
constexpr int BAND_RANKS = 16; /* that a block works on at a time */

/* Rows fill a tile from its start. Those without an adapter, padding included, have tiles too. */
struct Tile {
    int adapter;
    int rows[TILE_ROWS];
};
static_assert(sizeof(Tile) == LOW_RANK_PLAN_COLUMNS * sizeof(int));

/* Each adapter, and the lack of one, may leave a tile part full. */
inline int tile_count(int rows, int adapter_slots)
{
    return MIN(rows, rows / TILE_ROWS + adapter_slots + 1);
}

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

struct LowRankArguments {
    const Tile *tiles;
    int tile_count;
    const void *in;
    int inputs;
    Part parts[LOW_RANK_PARTS_MAX];
    int part_count;
    float *narrow; /* [rows][part_count][slices][rank_max] */
    int slices;
    int rank_max;
    bool is_led; /* see Context */
    void *sums;
    int width;   /* of the sums */
    void *gated; /* NULL without a gate */

    __device__ float *narrow_of(int row, const Part &part, int slice) const
    {
        return narrow + ((size_t(row) * part_count + part.number) * slices + slice) * rank_max;
    }
};

/* Keeps a load from sinking below the wait that follows. */
template <typename Values>
__device__ inline void pin(Values &values)
{
#pragma unroll
    for (uint32_t &word : reinterpret_cast<uint32_t(&)[sizeof values / 4]>(values))
        asm volatile("" : "+r"(word));
}

bool run_shrink(const Context &context, DType dtype, const LowRankArguments &a, Error *error);
bool run_expansion(const Context &context, DType dtype, const LowRankArguments &a, Error *error);
