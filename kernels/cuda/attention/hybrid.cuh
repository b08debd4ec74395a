/* Picks the attention backends by name or by speed, and runs them. Plain causal layers and the variants each have their
 * own. Where the long and the short sequences have different backends, each is shown a step with only its own kind. */
#pragma once

#include "kernels/cuda/attention/attention.cuh"

/* Nothing has been picked while it is zeroed. */
struct BackendPair {
    const AttentionBackend *prefill;
    const AttentionBackend *decode;
    size_t prefill_bytes;
    size_t decode_bytes; /* they follow the prefill backend's; 0 when one backend does both */

    size_t bytes() const
    {
        return prefill_bytes + decode_bytes;
    }
};

struct Attention {
    BackendPair plain;
    BackendPair variant; /* its workspace follows the other's */
    char name[96];       /* "hopper"; two for a pair, as in "hopper+reference"; then ", " and the variants' */
};

/* `layer` is an attention op of either kind. The first picks its pair's backends, and later ones must suit them. The
 * flag parser has already turned SGLang's other names into NULL, which picks the fastest. */
bool attention_admit(Attention &attention, const Context &context, const BackendConfig &config, const Op &layer,
                     Error *error);

inline size_t attention_workspace_bytes(const Attention &attention)
{
    return attention.plain.bytes() + attention.variant.bytes();
}

/* `op` is a plan, or a layer of either kind. */
bool run_attention(const Attention &attention, const Context &context, const Op &op, const Launch &step,
                   void *workspace, Linear *linear, Error *error);
