/* OP_SAMPLE on CUDA. The workspace starts zeroed. */
#pragma once

#include "kernels/cuda/ranked.cuh"

constexpr int VOCABULARY_SIZE_MAX = 1 << 19;

size_t sample_workspace_bytes(const Context &context, const SampleOp &op);
bool run_sample(const Context &context, const SampleOp &op, const Launch &step, void *workspace, Error *error);

/* In place of run_sample, for a greedy pass whose output layer has raised these to each row's best. */
Ranked *sample_best_tokens(void *workspace);
bool commit_best_tokens(const Context &context, const SampleOp &op, const Launch &step, void *workspace, Error *error);
