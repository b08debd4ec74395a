/* What the kernels of one OP_EXPERTS hand to each other.
 *
 * A row has a term for each chosen or shared expert. The terms that this rank computes are sorted by expert into
 * slots, and each expert's run of slots is cut into tiles. Which slot a term gets varies from run to run; its value
 * does not.
 *
 * The first product calls let_next_start() only after wait_for_previous(). So the plan is complete when the kernels
 * after it start, and they may read it, from L2, before their own wait. */
#pragma once

#include "kernels/cuda/instructions.cuh"

struct alignas(16) Term {
    int place; /* of the expert among this rank's weights, or -1 */
    int slot;
    float weight;
    float scale; /* that finishes the norm of the row's input */
};

struct alignas(8) Slot {
    int row;
    float scale;
};

struct alignas(16) SlotTile {
    int place;
    int first_slot;
    int slots; /* 0 past the last tile */
};

constexpr int PLACES_MAX = EXPERTS_MAX + EXPERTS_PER_TOKEN_MAX;

/* Atomics on one cache line wait for each other. */
struct alignas(128) Counter {
    int value;
};

struct ExpertPlan {
    int rows;
    int row_terms;
    int places;
    int tile_slots;
    int tiles_max;
    Counter *counters; /* of each place's terms; zero between ops */
    Term *terms;
    Slot *slots;
    SlotTile *tiles;
};

__device__ inline SlotTile load_tile(const ExpertPlan &plan, int index)
{
    const int4 stored = index < plan.tiles_max ? __ldcg(reinterpret_cast<const int4 *>(plan.tiles + index)) : int4{};
    return {stored.x, stored.y, stored.z};
}

/* out[slot] = in[slot] * weight[place]^T. If gated, it reads in[row] instead, and applies SwiGLU. */
struct Grouped {
    ExpertPlan plan;
    bool is_gated;
    const void *in;
    const void *weight;
    void *out;
    int inputs;
    int outputs; /* the width of `out` */
    WeightFormat format;
};

/* Weight rows are taken in pairs of halves. Gated, the halves are the gate and the up rows of the same outputs. */
constexpr int HALF_ROWS = 64;

__host__ __device__ inline int pair_outputs(const Grouped &g)
{
    return g.is_gated ? HALF_ROWS : 2 * HALF_ROWS;
}

__device__ inline int half_first_row(const Grouped &g, int place, int pair, int half)
{
    return pair * pair_outputs(g) +
           (g.is_gated ? (2 * place + half) * g.outputs : place * g.outputs + half * HALF_ROWS);
}

constexpr int COMBINE_WIDTH_MAX = 8192;

bool run_route(const Context &context, const ExpertsOp &op, const ExpertPlan &plan, int in_parts, Error *error);
bool run_grouped_hopper(const Context &context, DType dtype, const Grouped &product, ExpertTiles tiles, Error *error);
bool run_grouped_ampere(const Context &context, DType dtype, const Grouped &product, Error *error);
bool run_combine(const Context &context, const ExpertsOp &op, const ExpertPlan &plan, const void *products,
                 Error *error);
