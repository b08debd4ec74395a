/* The fast attention backends, for 16-bit heads of 64 or 128. Hopper's also takes an 8-bit pool.
 *
 * A layer of short sequences is one kernel, `decode`. Long sequences take `store_kv`,
 * then `prefill`, then `merge` for those whose keys were split between blocks. A prefix group is prefill work too:
 * its rows attend to the shared pages together, and `decode` blends that with each sequence's own pages.
 *
 * In deterministic mode every row goes through `store_kv` and `prefill`, unsplit. Key tiles begin at fixed positions
 * and a masked key adds an exact zero, so a row's arithmetic depends on nothing but its own sequence. */
#pragma once

#include "kernels/cuda/attention/attention.cuh"

extern const AttentionBackend HOPPER_ATTENTION; /* wgmma and tensor copies */
extern const AttentionBackend AMPERE_ATTENTION; /* mma.sync and cp.async, for sm_80 and everything later */

/* Refusals that the fast latent backend shares. */
bool check_narrow_type(const AttentionSpec &spec, Error *error);
bool check_hopper(const Context &context, Error *error);
