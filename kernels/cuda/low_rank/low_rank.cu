#include "kernels/cuda/low_rank/low_rank.cuh"

#include "kernels/cuda/low_rank/tiles.cuh"

static LowRankArguments describe(const LowRankOp &op, int rows)
{
    LowRankArguments a = {};
    a.tiles = data_of<Tile>(op.plan);
    a.tile_count = tile_count(rows, op.adapter_slots);
    a.in = data_of<void>(op.in);
    a.inputs = op.in->columns;
    for (int i = 0; i < op.part_count; i++)
        a.parts[i] = {data_of<char>(op.parts[i].slots), tensor_row_bytes(op.parts[i].slots), op.parts[i].first_output,
                      op.parts[i].outputs, i};
    a.part_count = op.part_count;
    a.narrow = data_of<float>(op.narrow);
    a.slices = low_rank_slices(a.inputs);
    a.rank_max = op.narrow->columns / (op.part_count * a.slices);
    a.sums = data_of<void>(op.sums);
    a.width = op.sums->columns;
    a.gated = data_of<void>(op.out);
    return a;
}

bool low_rank_supports(const LowRankOp &op, Error *error)
{
    for (const LowRankPart *part = op.parts; part < op.parts + op.part_count; part++)
        if (part->first_output % LOW_RANK_MULTIPLE != 0)
            return error_set(error, ERROR_UNSUPPORTED,
                             "On a GPU, adapters need projections whose widths are multiples of %d.",
                             LOW_RANK_MULTIPLE);
    return true;
}

bool run_low_rank(const Context &context, const LowRankOp &op, int rows, Error *error)
{
    LowRankArguments arguments = describe(op, rows);
    arguments.is_led = context.is_led;
    return run_shrink(context, op.in->dtype, arguments, error) &&
           run_expansion(context, op.in->dtype, arguments, error);
}
