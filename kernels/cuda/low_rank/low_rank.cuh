/* OP_PLAN_ADAPTERS and OP_LOW_RANK. Grids depend only on the row count, so one graph serves any mix of adapters. */
#pragma once

#include "kernels/cuda/context.cuh"

bool low_rank_supports(const LowRankOp &op, Error *error);
bool run_plan_adapters(const Context &context, const PlanAdaptersOp &op, const Launch &step, Error *error);
bool run_low_rank(const Context &context, const LowRankOp &op, int rows, Error *error);
