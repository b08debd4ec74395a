/* The CUDA side of kernels/ops.h, but for the ops with state of their own: linear/, attention/, sample.cuh and others.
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

/* norm.cu. These finish the norm themselves. One that `narrows` writes E4M3 codes to Normed.values, a byte for each,
 * and the rows' scales to the start of Normed.squares. */
bool run_add_norm(const Context &context, const AddNormOp &op, int rows, bool narrows, Error *error);
bool run_select_rows(const Context &context, const SelectRowsOp &op, const Launch &step, Error *error);

constexpr int NORM_WIDTH_MAX = 32768;
