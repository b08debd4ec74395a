/* The backends for latent attention. */
#pragma once

#include "kernels/cuda/attention/attention.cuh"

/* For DeepSeek's widths in 16 bits. A row takes one of two ways:
 *
 *   absorbed   absorb.cu carries its queries into the latent's space, decode.cu attends to the cached entries as they
 *              are, and finish.cu carries the results out. Each entry is read once for all heads.
 *   expanded   expand.cu makes the keys and values of a chunk of tokens, and prefill.cu attends to them. A pair of a
 *              query and a key costs under a third as much, which repays the expansion from about 170 rows a sequence.
 */
extern const AttentionBackend HOPPER_LATENT_ATTENTION;

/* Its absorbed way, over `op.chosen_tokens`, for a spec that it supports. It makes its own plan. */
bool run_hopper_over_chosen(const Context &context, const LatentAttentionOp &op, const Launch &step, void *workspace,
                            Error *error);

/* Slow and plain, for any widths, type and GPU. */
extern const AttentionBackend REFERENCE_LATENT_ATTENTION;
/* Its first kernel. */
bool run_store_entries(const Context &context, const LatentAttentionOp &op, const Launch &step, Error *error);
