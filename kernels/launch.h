/* What a list of ops is run on: the rows of this rank's shard, and how many the other shards have. */
#pragma once

#include "kernels/batch.h"
#include "kernels/ops.h"
#include "kernels/sampling.h"

/* Every rank is given the same. Empty without DP attention. */
typedef struct {
    int32_t count;
    const int32_t *rows; /* padding included */
} ShardRows;

typedef struct Launch Launch;

struct Launch {
    const Batch *batch;
    Shape shape;             /* shape.rows is an op's row count, so in the head it is logits->row_count */
    const LogitPass *logits; /* NULL outside the head */
    ShardRows shards;
    const Launch *second_half; /* NULL unless the step is split, and then this is the first */
};

/* Where a shard's rows begin among those of all shards. */
static inline int32_t shard_rows_before(ShardRows shards, int32_t shard)
{
    int32_t rows = 0;
    for (int32_t i = 0; i < shard; i++)
        rows += shards.rows[i];
    return rows;
}

/* The launch as one op sees it. */
static inline Launch launch_of_op(const Launch *launch, const Op *op)
{
    Launch own = *(op->half ? launch->second_half : launch);
    if (op->spans_shards)
        own.shape.rows = shard_rows_before(own.shards, own.shards.count);
    return own;
}
