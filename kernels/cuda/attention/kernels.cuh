/* The kernels of one layer, which tensor_cores.cuh puts in order. */
#pragma once

#include "kernels/cuda/attention/plan.cuh"

struct LayerStep {
    const Context &context;
    const AttentionOp &op;
    const Batch &batch;
    int rows;
    Plan plan;
    Route route;
};

struct PrefillKernel {
    int (*tile_rows)(int head_width);
    bool (*run)(const LayerStep &step, Error *error);
};

extern const PrefillKernel PREFILL_MMA;
extern const PrefillKernel PREFILL_WGMMA;

/* Rotates in place the queries that prefill will read, and stores the keys and values of the rows that decode will
 * not see. Values past the end of those sequences become zeros, so that prefill can multiply whole pages. */
bool run_prepare(const LayerStep &step, Error *error);

bool run_merge(const LayerStep &step, Error *error);

int decode_blocks(const Context &context, int head_width);
bool run_decode(const LayerStep &step, Error *error);
