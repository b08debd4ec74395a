/* OP_EXPERTS on CUDA. No count ever reaches the host, so the same launches serve in a graph.
 *
 *   route.cu                     chooses experts, sorts the choices by expert, and lists the tiles
 *   grouped_{hopper,ampere}.cu   gate and up with SwiGLU, reading tokens through the index; then down
 *   combine.cu                   the weighted sum, the residual and the next norm */
#pragma once

#include "kernels/cuda/linear/linear.cuh"

struct Experts;

Experts *experts_create(const Context &context, Error *error);
void experts_destroy(Experts *experts);

bool experts_can_be_tuned(const Context &context, DType dtype);
bool experts_supports(const ExpertsOp &op, Error *error);
size_t experts_scratch_bytes(const ExpertsOp &op);

/* `linear` knows how far the norm of the input has got, and learns that the output's is finished. */
bool run_experts(const Experts *experts, Linear *linear, const Context &context, const ExpertsOp &op, int rows,
                 void *scratch, Error *error);
