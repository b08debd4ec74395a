/* Peers knows only the whole instance. So under DP attention every exchange is one sum over the rows of all shards, to
 * which a rank brings zeros where it has nothing to say. Adding zeros is exact, so a row's bits do not depend on the
 * shard that it is in. */
#include "kernels/cpu/collectives.h"

#include <string.h>

#include "kernels/cpu/cpu_ops.h"

/* The rows of all shards, and the part of them that is this rank's shard's. */
typedef struct {
    float *all;
    size_t value_count;
    float *own;
    size_t own_bytes;
} Rows;

static Rows find_rows(const Peers *peers, ShardRows shards, void *all, size_t columns)
{
    int32_t shard = peers->rank / (peers->count / shards.count);
    return (Rows){.all = all,
                  .value_count = shard_rows_before(shards, shards.count) * columns,
                  .own = (float *)all + shard_rows_before(shards, shard) * columns,
                  .own_bytes = shards.rows[shard] * columns * sizeof(float)};
}

/* `own` is NULL for a rank that adds nothing. */
static bool sum_own_rows(Peers *peers, Rows rows, const Tensor *own, Error *error)
{
    memset(rows.all, 0, rows.value_count * sizeof(float));
    if (own)
        memcpy(rows.own, own->data, rows.own_bytes);
    return peers->all_reduce(peers, rows.all, rows.value_count, error);
}

static bool gather_rows(Peers *peers, const ExchangeOp *op, ShardRows shards, Error *error)
{
    bool speaks_for_shard = peers->rank % (peers->count / shards.count) == 0;
    Rows rows = find_rows(peers, shards, op->all->data, op->all->columns);
    return sum_own_rows(peers, rows, speaks_for_shard ? op->own : NULL, error);
}

static bool scatter_rows(Peers *peers, const ExchangeOp *op, ShardRows shards, Error *error)
{
    Rows rows = find_rows(peers, shards, op->all->data, op->all->columns);
    if (!peers->all_reduce(peers, rows.all, rows.value_count, error))
        return false;
    memcpy(op->own->data, rows.own, rows.own_bytes);
    return true;
}

static bool all_reduce(Peers *peers, const Tensor *tensor, const Launch *launch, void *workspace, Error *error)
{
    if (launch->shards.count <= 1)
        return !peers || peers->all_reduce(peers, tensor->data, (size_t)launch->shape.rows * tensor->columns, error);
    Rows rows = find_rows(peers, launch->shards, workspace, tensor->columns);
    if (!sum_own_rows(peers, rows, tensor, error))
        return false;
    memcpy(tensor->data, rows.own, rows.own_bytes);
    return true;
}

static bool all_gather(Peers *peers, const AllGatherOp *op, int32_t rows, void *workspace, Error *error)
{
    size_t row_bytes = tensor_row_bytes(op->in);
    if (!peers) {
        memcpy(op->out->data, op->in->data, rows * row_bytes);
        return true;
    }
    if (!peers->all_gather(peers, op->in->data, rows * row_bytes, workspace, error))
        return false;
    const char *part = workspace;
    for (size_t rank = 0; rank < (size_t)peers->count; rank++)
        for (int32_t row = 0; row < rows; row++, part += row_bytes)
            memcpy(float_row(op->out, row) + rank * op->in->columns, part, row_bytes);
    return true;
}

size_t cpu_collective_workspace_bytes(const Op *op, int32_t shard_count)
{
    if (op->kind == OP_ALL_REDUCE && shard_count > 1)
        return shard_count * tensor_bytes(op->all_reduce);
    return op->kind == OP_ALL_GATHER ? tensor_bytes(op->all_gather.out) : 0;
}

bool cpu_collective(Peers *peers, const Op *op, const Launch *launch, void *workspace, Error *error)
{
    switch (op->kind) {
    case OP_GATHER_ROWS:
        return gather_rows(peers, &op->exchange, launch->shards, error);
    case OP_SCATTER_ROWS:
        return scatter_rows(peers, &op->exchange, launch->shards, error);
    case OP_ALL_GATHER:
        return all_gather(peers, &op->all_gather, launch->shape.rows, workspace, error);
    default:
        return all_reduce(peers, op->all_reduce, launch, workspace, error);
    }
}
