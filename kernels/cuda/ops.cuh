/* The CUDA side of kernels/ops.h, but for the ops with state of their own: linear/, attention/ and collectives.cuh.
 * Each function queues its kernels on the context's stream. */
#pragma once

#include "kernels/cuda/context.cuh"

/* step.cu */
bool copy_words(const Context &context, void *to, const void *from, size_t bytes, Error *error);
bool run_begin_step(const Context &context, const Launch &step, Error *error);
bool run_rope_angles(const Context &context, const RopeAnglesOp &op, const Launch &step, Error *error);
bool run_embed(const Context &context, const EmbedOp &op, const Launch &step, Error *error);

/* pointwise.cu */
bool run_pointwise(const Context &context, const PointwiseOp &op, int rows, Error *error);

/* norm.cu. These finish the norm themselves, and leave Normed.squares alone. */
bool run_add_norm(const Context &context, const AddNormOp &op, int rows, Error *error);
bool run_norm(const Context &context, const ResidualUpdate &updated, int rows, Error *error);
bool run_select_rows(const Context &context, const SelectRowsOp &op, const Launch &step, Error *error);

constexpr int NORM_WIDTH_MAX = 32768;

/* sample.cu. The workspace starts zeroed. */
constexpr int VOCABULARY_SIZE_MAX = 1 << 19;

size_t sample_workspace_bytes(const Context &context, const SampleOp &op);
bool run_sample(const Context &context, const SampleOp &op, const Launch &step, void *workspace, Error *error);
