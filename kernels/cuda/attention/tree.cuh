/* Attention for rows in a tree of guesses, around a backend that does not follow paths. The backend takes the tree for
 * a plain sequence, which stores all of its KV and is right for rows whose path is straight. The others are then
 * computed again. */
#pragma once

#include "kernels/cuda/context.cuh"

/* `op` is a layer of either kind. A refusal names what is missing. */
bool tree_attention_supports(const Context &context, const Op &op, Error *error);
size_t tree_attention_workspace_bytes(const Op &op);

/* Before and after the backend, which may overwrite the queries. */
bool save_tree_queries(const Context &context, const Op &op, const Launch &step, void *workspace, Error *error);
bool run_tree_attention(const Context &context, const Op &op, const Launch &step, void *workspace, Error *error);
