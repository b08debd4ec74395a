/* The CPU's ops. Each shares its work among the threads, and leaves the arithmetic to a level's routines.
 * A Normed holds the finished norm in `values`, and nothing in `squares`. */
#pragma once

#include "kernels/backend.h"
#include "kernels/cpu/routines.h"

typedef struct {
    const Routines *routines;
    int32_t thread_count;
    void *workspace; /* of the largest size that any op asked for; holds nothing between ops */
} CpuContext;

static inline float *float_row(const Tensor *tensor, int32_t row)
{
    return (float *)tensor->data + (size_t)row * tensor->columns;
}

static inline const int32_t *index_row(Indices indices, int32_t row)
{
    return indices.table->data + (size_t)row * indices.table->stride + indices.column;
}

static inline Range range_of_row(Indices ranges, int32_t row)
{
    return (Range){index_row(ranges, row)[0], index_row(ranges, row)[1]};
}

/* Waking threads takes microseconds, which a light pass over few values does not earn back. */
static inline int32_t threads_for(const CpuContext *context, int32_t rows, int32_t columns)
{
    return rows > 1 && (int64_t)rows * columns >= 32768 ? context->thread_count : 1;
}

void cpu_begin_step(const Batch *batch, int32_t padded_rows);
void cpu_rope_angles(const CpuContext *context, const RopeAnglesOp *op, const Launch *launch);
void cpu_embed(const CpuContext *context, const EmbedOp *op, const Launch *launch);

void cpu_add_norm(const CpuContext *context, const AddNormOp *op, int32_t rows);
void cpu_norm_residual(const CpuContext *context, const ResidualUpdate *update, int32_t rows);
void cpu_select_rows(const CpuContext *context, const SelectRowsOp *op, const LogitPass *pass);

size_t cpu_linear_workspace_bytes(const LinearOp *op);
void cpu_linear(const CpuContext *context, const LinearOp *op, int32_t rows);

void cpu_pointwise(const CpuContext *context, const PointwiseOp *op, int32_t rows);

void cpu_plan_adapters(const PlanAdaptersOp *op, const Launch *launch);
size_t cpu_low_rank_workspace_bytes(const CpuContext *context, const LowRankOp *op);
void cpu_low_rank(const CpuContext *context, const LowRankOp *op, int32_t rows);

size_t cpu_experts_workspace_bytes(const ExpertsOp *op);
void cpu_experts(const CpuContext *context, const ExpertsOp *op, int32_t rows);

void cpu_block_mask(const CpuContext *context, const BlockMaskOp *op, const Batch *batch);
/* Fills in which tokens a query of this row sees. */
void cpu_set_sight(Query *query, const AttentionSpec *spec, const Tensor *block_mask, const Batch *batch,
                   const Sequence *sequence, int32_t row);

size_t cpu_index_workspace_bytes(const CpuContext *context, const BatchLimits *limits);
void cpu_index_tokens(const CpuContext *context, const IndexTokensOp *op, const Batch *batch);

size_t cpu_attention_workspace_bytes(const CpuContext *context);
void cpu_attention(const CpuContext *context, const AttentionOp *op, const Batch *batch);

size_t cpu_latent_attention_workspace_bytes(const CpuContext *context);
void cpu_latent_attention(const CpuContext *context, const LatentAttentionOp *op, const Batch *batch);

void cpu_take_rows(const CpuContext *context, const TakeRowsOp *op, int32_t rows);
void cpu_layer_norm(const CpuContext *context, const LayerNormOp *op, int32_t rows);
void cpu_activate(const CpuContext *context, const ActivateOp *op, int32_t rows);
void cpu_axis_angles(const CpuContext *context, const AxisAnglesOp *op, int32_t rows);
void cpu_pool(const CpuContext *context, const PoolOp *op, const LogitPass *pass);

void cpu_store_kv(const CpuContext *context, const StoreKvOp *op, const Batch *batch, int32_t rows);
size_t cpu_range_attention_workspace_bytes(const CpuContext *context, const RangeAttentionOp *op);
void cpu_range_attention(const CpuContext *context, const RangeAttentionOp *op, const Batch *batch, int32_t rows);

size_t cpu_sample_workspace_bytes(const CpuContext *context, const SampleOp *op);
void cpu_sample(const CpuContext *context, const SampleOp *op, const Launch *launch);
/* Moves `entry` up from the last of `count` places to its rank. Among equals the earlier stays ahead. */
void cpu_rank_entry(TokenValue *top, int32_t count, TokenValue entry);

void cpu_guess(const CpuContext *context, const GuessOp *op, const Launch *launch);
void cpu_copy_rows(const CopyRowsOp *op, int32_t rows);
/* `attend`, for queries of which some may lie in a tree. Each gets the bits that it would in a plain sequence. */
void cpu_attend_paths(const Routines *routines, KvHead head, const Query *queries, int32_t count,
                      AttendScratch *scratch);
