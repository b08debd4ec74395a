#include "dp_attention/overlap.h"

#include "common/error.h"
#include "common/memory.h"

/* A norm between two collectives is too small to cover either, so it goes aside with them. */
static bool belongs_to_exchange(OpList ops, size_t index)
{
    const Op *op = &ops.items[index];
    bool is_enclosed = index > 0 && index + 1 < ops.count && op_is_collective(op - 1) && op_is_collective(op + 1);
    return op_is_collective(op) || (op->kind == OP_ADD_NORM && is_enclosed);
}

static size_t end_of_turn(OpList ops, size_t index)
{
    while (index < ops.count && !belongs_to_exchange(ops, index))
        index++;
    while (index < ops.count && belongs_to_exchange(ops, index))
        index++;
    return index;
}

OpList overlap_weave(OpList first_half, OpList second_half)
{
    CHECK(first_half.count == second_half.count && !belongs_to_exchange(first_half, first_half.count - 1));
    const OpList halves[HALF_COUNT] = {first_half, second_half};
    Op *woven = NEW_ARRAY(Op, HALF_COUNT * first_half.count);
    size_t count = 0;
    for (size_t start = 0, end; start < first_half.count; start = end) {
        end = end_of_turn(first_half, start);
        for (const OpList *half = halves; half < halves + HALF_COUNT; half++) {
            for (size_t i = start; i < end; i++) {
                woven[count] = half->items[i];
                woven[count++].is_aside = belongs_to_exchange(*half, i);
            }
        }
    }
    return (OpList){woven, count};
}
