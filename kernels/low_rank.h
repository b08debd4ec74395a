/* How a LoRA adapter's change to one projection lies in a device slot. Host and device code share this.
 *
 * The slot begins with a LowRankHeader. Then come `rank` rows of the projection's inputs (PEFT's A), and `rank` rows of
 * its outputs (B, transposed), each of the latter padded to LOW_RANK_MULTIPLE values. */
#pragma once

#include <stddef.h>
#include <stdint.h>

enum {
    LOW_RANK_MULTIPLE = 8, /* of ranks too; the added rows are zero */
    LOW_RANK_PARTS_MAX = 3,
    LOW_RANK_TILE_ROWS = 8,
    LOW_RANK_PLAN_COLUMNS = 1 + LOW_RANK_TILE_ROWS,
    LOW_RANK_SLICE_INPUTS = 1024,
    NO_ADAPTER = -1,
};

typedef struct {
    int32_t rank; /* 0 if the adapter leaves this projection alone */
    float scale;
    int32_t padding[2]; /* so that the rows are aligned for wide loads */
} LowRankHeader;

#define LOW_RANK_PADDED(count) (((count) + LOW_RANK_MULTIPLE - 1) / LOW_RANK_MULTIPLE * LOW_RANK_MULTIPLE)

/* A backend may take each slice of the inputs down to the rank apart. */
static inline int32_t low_rank_slices(int32_t inputs)
{
    return (inputs + LOW_RANK_SLICE_INPUTS - 1) / LOW_RANK_SLICE_INPUTS;
}

/* The values that follow the header. */
static inline size_t low_rank_value_count(int32_t rank, int32_t inputs, int32_t outputs)
{
    return (size_t)rank * (size_t)(inputs + LOW_RANK_PADDED(outputs));
}
