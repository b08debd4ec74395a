/* The ops of speculative decoding. */
#pragma once

#include "kernels/cuda/context.cuh"

bool run_guess(const Context &context, const GuessOp &op, const Launch &step, Error *error);
bool run_copy_rows(const Context &context, const CopyRowsOp &op, int rows, Error *error);
