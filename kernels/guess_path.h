/* Paths through a tree of guesses. A path is a bit for each of its nodes, whose KV entries are consecutive from the
 * first's on. A row in a tree sees its own path alone, and sees it as if it lay at consecutive positions. */
#pragma once

#include "kernels/guess.h"

SAMPLING_FUNCTION uint64_t path_bit(int32_t node)
{
    return UINT64_C(1) << node;
}

SAMPLING_FUNCTION int32_t path_length(uint64_t path)
{
#ifdef __CUDA_ARCH__
    return __popcll(path);
#else
    return __builtin_popcountll(path);
#endif
}

/* `depth` is below the path's length. */
SAMPLING_FUNCTION int32_t path_node(uint64_t path, int32_t depth)
{
    for (; depth > 0; depth--)
        path &= path - 1;
    return path_length((path - 1) & ~path);
}

/* What Batch.row_path holds for it. */
SAMPLING_FUNCTION uint64_t path_unless_straight(uint64_t path)
{
    return path & (path + 1) ? path : 0;
}

/* Where a row at `own_position` finds the entry that it sees at `position`, which is not later. */
SAMPLING_FUNCTION int32_t path_stored_position(uint64_t path, int32_t own_position, int32_t position)
{
    int32_t first = own_position + 1 - path_length(path);
    return position < first ? position : first + path_node(path, position - first);
}

SAMPLING_FUNCTION int32_t batch_kv_index(const Batch *batch, int32_t slot, int32_t position)
{
    int32_t page_tokens = batch->limits.page_tokens;
    int32_t page = batch->page_table[(size_t)slot * batch->limits.pages_per_slot + position / page_tokens];
    return page * page_tokens + position % page_tokens;
}

SAMPLING_FUNCTION uint64_t batch_row_path(const Batch *batch, int32_t row)
{
    return batch->row_path ? batch->row_path[row] : 0;
}

/* A node at which no token could be drawn is never entered. So that failure is met again at a root, where it is the
 * request's own, and the host can rule a node out by masking all tokens there. */
SAMPLING_FUNCTION uint64_t path_accepted(const GuessNode *nodes, const LogitResult *drawn, int32_t node_count)
{
    uint64_t path = 1;
    for (int32_t node = 1, last = 0; node < node_count; node++) {
        if (nodes[node].parent == last && nodes[node].token == drawn[last].token && drawn[node].token != TOKEN_FAILED) {
            path |= path_bit(node);
            last = node;
        }
    }
    return path;
}
