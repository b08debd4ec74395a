/* The CUDA side of kernels/encoder_ops.h. Each function queues its kernels on the context's stream. None of those lets
 * the next one start early, and none sums in an order that depends on the batch. */
#pragma once

#include "kernels/cuda/context.cuh"

/* Indices, as a kernel takes them. */
struct IndexRows {
    const int32_t *data;
    size_t stride;

    __device__ const int32_t *operator[](int row) const
    {
        return data + row * stride;
    }
};

inline IndexRows index_rows(Indices indices)
{
    return indices.table ? IndexRows{indices.table->data + indices.column, size_t(indices.table->stride)} : IndexRows{};
}

/* rows.cu */
bool run_take_rows(const Context &context, const TakeRowsOp &op, int rows, Error *error);
bool run_layer_norm(const Context &context, const LayerNormOp &op, int rows, Error *error);
bool run_activate(const Context &context, const ActivateOp &op, int rows, Error *error);
bool run_axis_angles(const Context &context, const AxisAnglesOp &op, int rows, Error *error);
bool run_pool(const Context &context, const PoolOp &op, const Launch &step, Error *error);

/* range_attention.cu. A pool has the activations' dtype. */
bool run_store_kv(const Context &context, const StoreKvOp &op, int rows, Error *error);
bool run_range_attention(const Context &context, const RangeAttentionOp &op, const Launch &step, Error *error);
