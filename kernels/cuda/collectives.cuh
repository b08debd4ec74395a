/* Collectives among the ranks of an instance, through NCCL. The library is loaded only when there is more than one
 * rank. Every call can be captured in a graph. */
#pragma once

#include "kernels/cuda/context.cuh"

struct Collectives;

/* Returns once all ranks have joined and every kind of collective has run, or fails after the timeout. */
Collectives *collectives_join(const Context &context, const BackendConfig &config, Error *error);
/* Abandons whatever is in flight, so it does not wait for a dead peer. */
void collectives_leave(Collectives *collectives);

/* NCCL reports a lost peer only when asked; the kernel that waits for it never ends. */
bool collectives_check(Collectives *collectives, Error *error);

/* Symmetric memory, where this NCCL has it: small all-reduces within a node then take their fastest path.
 * Leaves `*memory` NULL where it has not. */
bool collectives_allocate(Collectives *collectives, size_t bytes, void **memory, Error *error);

bool run_all_reduce(Collectives *collectives, const Context &context, const Tensor &tensor, int rows, Error *error);
bool run_gather_rows(Collectives *collectives, const Context &context, const ExchangeOp &op, ShardRows shards,
                     Error *error);
bool run_scatter_rows(Collectives *collectives, const Context &context, const ExchangeOp &op, ShardRows shards,
                      Error *error);
/* `scratch` is as large as op.out. */
bool run_all_gather(Collectives *collectives, const Context &context, const AllGatherOp &op, int rows, void *scratch,
                    Error *error);
