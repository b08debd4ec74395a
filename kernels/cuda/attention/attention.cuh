/* The CUDA attention backends. Each plans on the device, once a step, and sizes its grids from the Shape alone, so
 * eager and captured steps take one path and there are no hooks for graphs. */
#pragma once

#include "kernels/cuda/context.cuh"
#include "kernels/cuda/page_size.h"

struct Linear;

/* A backend leaves alone the sequences of a kind that the Shape does not have. It serves either grouped-query or latent
 * attention, and has only the one `run` function. */
struct AttentionBackend {
    const char *name;
    /* A refusal names the feature that is missing. */
    bool (*supports)(const Context &context, const AttentionSpec &spec, Error *error);
    /* The workspace is zeroed once, and then is the backend's own from step to step. */
    size_t (*workspace_bytes)(const Context &context, const AttentionSpec &spec);
    bool (*plan)(const Context &context, const AttentionSpec &spec, const Launch &step, void *workspace, Error *error);
    bool (*run)(const Context &context, const AttentionOp &op, const Launch &step, void *workspace, Error *error);
    bool (*run_latent)(const Context &context, const LatentAttentionOp &op, const Launch &step, void *workspace,
                       Linear *linear, Error *error) = nullptr;
    bool follows_paths = false; /* in trees of guesses; or else tree.cuh makes up for it */
};
