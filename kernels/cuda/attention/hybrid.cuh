/* Picks the attention backends by name or by speed, and runs them. Where the long and the short sequences have
 * different backends, each is shown a step with only its own kind. */
#pragma once

#include "kernels/cuda/attention/attention.cuh"

/* Nothing has been picked while it is zeroed. */
struct Attention {
    const AttentionBackend *prefill;
    const AttentionBackend *decode;
    size_t prefill_bytes;
    size_t decode_bytes; /* they follow the prefill backend's; 0 when one backend does both */
    char name[32];       /* "hopper", or the two as in "hopper+reference" */
};

/* The first spec picks the backends, and later ones must suit them. The flag parser has already turned SGLang's names
 * into NULL, which picks the fastest. */
bool attention_admit(Attention &attention, const Context &context, const BackendConfig &config,
                     const AttentionSpec &spec, Error *error);

inline size_t attention_workspace_bytes(const Attention &attention)
{
    return attention.prefill_bytes + attention.decode_bytes;
}

/* `op` is a plan, or a layer of either kind. */
bool run_attention(const Attention &attention, const Context &context, const Op &op, const Launch &step,
                   void *workspace, Linear *linear, Error *error);
