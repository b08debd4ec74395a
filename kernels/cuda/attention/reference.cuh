/* Attention written for clarity: any dtype, head width and variant, with no tensor cores.
 * A row's result never depends on the batch. */
#pragma once

#include "kernels/cuda/attention/attention.cuh"

extern const AttentionBackend REFERENCE_ATTENTION;

inline bool supports_everything(const Context &, const AttentionSpec &, Error *)
{
    return true;
}

inline size_t needs_no_workspace(const Context &, const AttentionSpec &)
{
    return 0;
}

inline bool needs_no_plan(const Context &, const AttentionSpec &, const Launch &, void *, Error *)
{
    return true;
}
