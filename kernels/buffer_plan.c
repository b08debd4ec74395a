#include "kernels/buffer_plan.h"

#include <stdbool.h>
#include <string.h>

#include "common/arithmetic.h"
#include "common/memory.h"
#include "kernels/tensor.h"

static int compare_largest_first(const void *left, const void *right)
{
    const PlannedBuffer *a = *(PlannedBuffer *const *)left, *b = *(PlannedBuffer *const *)right;
    if (a->bytes != b->bytes)
        return a->bytes > b->bytes ? -1 : 1;
    return (a > b) - (a < b);
}

static bool lifetimes_meet(const PlannedBuffer *a, const PlannedBuffer *b)
{
    return a->first_op <= b->last_op && b->first_op <= a->last_op;
}

static size_t end_of(const PlannedBuffer *buffer)
{
    return ROUND_UP(buffer->offset + buffer->bytes, TENSOR_ALIGNMENT);
}

/* `placed` ascends by offset. */
static size_t lowest_free_offset(const PlannedBuffer *buffer, PlannedBuffer *const *placed, size_t count)
{
    size_t offset = 0;
    for (size_t i = 0; i < count && placed[i]->offset < offset + buffer->bytes; i++)
        if (lifetimes_meet(buffer, placed[i]))
            offset = MAX(offset, end_of(placed[i]));
    return offset;
}

/* Large buffers are placed first, and small ones fill the gaps that they leave. */
size_t buffer_plan(PlannedBuffer *buffers, size_t count)
{
    PlannedBuffer **order = NEW_ARRAY(PlannedBuffer *, count);
    for (size_t i = 0; i < count; i++)
        order[i] = &buffers[i];
    qsort(order, count, sizeof *order, compare_largest_first);

    size_t total_bytes = 0;
    for (size_t placed = 0; placed < count; placed++) {
        PlannedBuffer *buffer = order[placed];
        buffer->offset = lowest_free_offset(buffer, order, placed);
        total_bytes = MAX(total_bytes, end_of(buffer));

        size_t position = placed;
        for (; position > 0 && order[position - 1]->offset > buffer->offset; position--)
            order[position] = order[position - 1];
        order[position] = buffer;
    }
    free(order);
    return total_bytes;
}
