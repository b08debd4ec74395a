/* The kernels of one layer, which tensor_cores.cu puts in order. */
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

/* Norms, rotates and stores the keys and values of the rows that decode will not see. Values past the end of those
 * sequences become zeros, so that prefill can multiply whole pages. */
bool run_store_kv(const LayerStep &step, Error *error);

int prefill_ampere_tile_rows(int head_width);
bool run_prefill_ampere(const LayerStep &step, Error *error);

int prefill_hopper_tile_rows(int head_width);
bool run_prefill_hopper(const LayerStep &step, Error *error);

/* Writes the outputs of the long sequences whose keys were split between tiles. */
bool run_merge(const LayerStep &step, Error *error);

struct DecodeSize {
    int blocks; /* most with many items and shared prefixes */
    int stages;
};

/* For a step of at most `items` items. */
DecodeSize decode_size(const Context &context, const AttentionSpec &spec, int items, bool shares_prefixes);
bool run_decode_ampere(const LayerStep &step, Error *error);
bool run_decode_hopper(const LayerStep &step, Error *error);
