#include "kernels/cuda/experts/experts.cuh"

#include "kernels/cuda/experts/plan.cuh"
#include "kernels/cuda/quantized/quantized.cuh"

constexpr int TILE_SLOTS_MIN = 8;

struct Experts {
    Counter *counters;
};

Experts *experts_create(const Context &context, Error *error)
{
    constexpr size_t BYTES = PLACES_MAX * sizeof(Counter);
    auto *experts = new Experts();
    if (cuda_check(cudaMalloc(&experts->counters, BYTES), "allocate the experts' counters", error) &&
        cuda_check(cudaMemsetAsync(experts->counters, 0, BYTES, context.stream), "clear memory", error))
        return experts;
    experts_destroy(experts);
    return nullptr;
}

void experts_destroy(Experts *experts)
{
    cudaFree(experts->counters);
    delete experts;
}

bool experts_can_be_tuned(const Context &context, DType dtype)
{
    return runs_hopper_code(context) && dtype != DTYPE_F32;
}

static bool is_quantized(const ExpertsOp &op)
{
    return op.gate_up->format.code || op.down->format.code;
}

static bool needs_coded_kernel(const Context &context, const ExpertsOp &op)
{
    const bool is_tiled = runs_hopper_code(context) && has_tiles(op.gate_up->format) && has_tiles(op.down->format);
    return op.gate_up_bias || (is_quantized(op) && !is_tiled);
}

bool experts_supports(const ExpertsOp &op, Error *error)
{
    const int width = op.in.values->columns;
    if (width % 8 != 0 || width > COMBINE_WIDTH_MAX || op.down->columns % 8 != 0)
        return error_set(error, ERROR_UNSUPPORTED,
                         "The CUDA backend needs experts whose widths are multiples of 8, with a hidden size up to %d, "
                         "not %d x %d.",
                         COMBINE_WIDTH_MAX, width, op.down->columns);
    return (!is_quantized(op) && !op.gate_up_bias) || coded_supports(*op.down, error);
}

struct ExpertScratch {
    ExpertPlan plan;
    void *inner;
    void *products;
    size_t bytes;
};

static ExpertScratch lay_out(const ExpertsOp &op, int rows, int tile_slots, Counter *counters, void *memory)
{
    ExpertScratch scratch = {};
    auto reserve = [&](size_t bytes) {
        scratch.bytes += ROUND_UP(bytes, TENSOR_ALIGNMENT);
        return reinterpret_cast<void *>(uintptr_t(memory) + scratch.bytes - ROUND_UP(bytes, TENSOR_ALIGNMENT));
    };
    ExpertPlan &plan = scratch.plan;
    plan.rows = rows;
    plan.row_terms = op.routing.chosen + op.shared_experts;
    plan.places = op.held_experts + op.shared_experts;
    plan.tile_slots = tile_slots;
    const size_t slots = size_t(rows) * MIN(plan.row_terms, plan.places);
    plan.tiles_max = (slots + MIN(slots, size_t(plan.places)) * (tile_slots - 1)) / tile_slots;
    plan.counters = counters;
    plan.terms = static_cast<Term *>(reserve(size_t(rows) * plan.row_terms * sizeof(Term)));
    plan.slots = static_cast<Slot *>(reserve(slots * sizeof(Slot)));
    plan.tiles = static_cast<SlotTile *>(reserve(plan.tiles_max * sizeof(SlotTile)));
    scratch.inner = reserve(slots * op.down->columns * dtype_bytes(op.down->dtype));
    scratch.products = reserve(slots * op.gate_up->columns * dtype_bytes(op.gate_up->dtype));
    return scratch;
}

size_t experts_scratch_bytes(const ExpertsOp &op)
{
    return lay_out(op, op.logits->rows, TILE_SLOTS_MIN, nullptr, nullptr).bytes;
}

static ExpertTiles choose_tiles(const Context &context, const ExpertsOp &op, int rows)
{
    if (needs_coded_kernel(context, op))
        return {CODED_TILE_TOKENS, 0, 0};
    if (!experts_can_be_tuned(context, op.down->dtype))
        return PLAIN_EXPERT_TILES;
    ExpertTiles tiles = op.tuning && op.tuning->count > 0
                            ? expert_tuning_nearest(op.tuning, rows)
                            : expert_tiles_default(double(rows) * op.routing.chosen / op.routing.experts);
    return is_quantized(op) ? expert_tiles_for_codes(tiles) : tiles;
}

bool run_experts(const Experts *experts, Linear *linear, const Context &context, const ExpertsOp &op, int rows,
                 void *memory, Error *error)
{
    const int in_parts = linear_norm_parts(linear, op.in);
    linear_note_finished_norm(linear, op.update.out);
    const ExpertTiles tiles = choose_tiles(context, op, rows);
    const ExpertScratch scratch = lay_out(op, rows, tiles.tokens, experts->counters, memory);
    const int hidden = op.gate_up->columns, inner = op.down->columns;
    auto multiply = [&](const Grouped &product) {
        if (needs_coded_kernel(context, op))
            return run_coded_grouped(context, op, product, error);
        return tiles.gate_up_stages > 0 ? run_grouped_hopper(context, op.down->dtype, product, tiles, error)
                                        : run_grouped_ampere(context, op.down->dtype, product, error);
    };
    return run_route(context, op, scratch.plan, in_parts, error) &&
           multiply({scratch.plan, true, op.in.values->data, op.gate_up->data, scratch.inner, hidden, inner,
                     op.gate_up->format}) &&
           multiply(
               {scratch.plan, false, scratch.inner, op.down->data, scratch.products, inner, hidden, op.down->format}) &&
           run_combine(context, op, scratch.plan, scratch.products, error);
}
