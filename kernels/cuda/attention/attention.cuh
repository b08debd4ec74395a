/* The CUDA attention backends. Each plans on the device, once a step, and sizes its grids from the Shape alone, so
 * eager and captured steps take one path and there are no hooks for graphs. */
#pragma once

#include "kernels/cuda/context.cuh"
#include "kernels/cuda/page_size.h"

struct AttentionBackend {
    const char *name;
    /* A refusal names the feature that is missing. */
    bool (*supports)(const Context &context, const AttentionSpec &spec, Error *error);
    /* The workspace is zeroed once, and then is the backend's own from step to step. */
    size_t (*workspace_bytes)(const Context &context, const AttentionSpec &spec);
    bool (*plan)(const Context &context, const AttentionSpec &spec, const Launch &step, void *workspace, Error *error);
    bool (*run)(const Context &context, const AttentionOp &op, const Launch &step, void *workspace, Error *error);
};

/* `name` is one of ours, or NULL for the fastest backend that supports `spec`. The flag parser has already turned
 * SGLang's names into NULL. */
const AttentionBackend *attention_backend_choose(const Context &context, const char *name, const AttentionSpec &spec,
                                                 Error *error);
