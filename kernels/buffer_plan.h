/* Lays buffers out in one block of memory, so that only those whose lifetimes do not meet share any of it. */
#pragma once

#include <stddef.h>

typedef struct {
    size_t bytes;
    size_t first_op; /* it is alive during both, and all between */
    size_t last_op;
    size_t offset; /* the result: a multiple of TENSOR_ALIGNMENT */
} PlannedBuffer;

/* Returns the size of the block. */
size_t buffer_plan(PlannedBuffer *buffers, size_t count);
