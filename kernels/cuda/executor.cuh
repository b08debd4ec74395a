/* Turns a list of ops into kernel launches, and owns the working memory that those kernels need. */
#pragma once

#include "kernels/cuda/attention/hybrid.cuh"
#include "kernels/cuda/collectives.cuh"
#include "kernels/cuda/experts/experts.cuh"
#include "kernels/cuda/linear/linear.cuh"
#include "kernels/cuda/overlap.cuh"

struct Executor {
    Context context;
    Linear *linear;
    Experts *experts; /* NULL for a dense model */
    Attention attention;
    Attention draft_attention;
    bool has_trees;           /* of guesses */
    bool has_best_tokens;     /* the last product left them in the sampler's workspace, in place of logits */
    Collectives *collectives; /* NULL for a lone rank */
    Overlap overlap;

    char *workspace; /* holds the parts below */
    size_t workspace_bytes;
    char *attention_workspaces; /* a whole step's, then each half's if steps are split */
    size_t attention_bytes;     /* of one */
    char *draft_attention_workspace;
    void *tree_workspace;
    void *sample_workspace;
    void *scratch; /* any op's, for as long as that op runs */
};

/* `executor.context` is filled in already. */
bool executor_prepare(Executor &executor, const BackendConfig &config, OpList forward, OpList head, Error *error);
bool executor_run(Executor &executor, OpList ops, const Launch &step, Error *error);
void executor_release(Executor &executor);
