/* The backends that serve every variant of attention on tensor cores, from sm_80 on, and the ops that feed them. They
 * need no plan: a block finds its work from the batch. */
#pragma once

#include "kernels/cuda/attention/attention.cuh"

/* For heads of 64, 128 or 256 in 16 bits. */
extern const AttentionBackend FLEX_ATTENTION;
/* For a latent of 512 and a rotated key of 64 in 16 bits, over all tokens or the chosen ones. */
extern const AttentionBackend FLEX_LATENT_ATTENTION;

bool run_block_mask(const Context &context, const BlockMaskOp &op, const Launch &step, Error *error);

size_t index_scratch_bytes(const Context &context);
bool run_index_tokens(const Context &context, const IndexTokensOp &op, const Launch &step, void *scratch, Error *error);
