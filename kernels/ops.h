/* The vocabulary in which a model is recorded. Ops are coarse, with fusion spelled out in their arguments, so no
 * backend has to look for patterns.
 *
 * Weights and KV have the model's dtype, though KV may have an 8-bit one, and the matrices of linear ops, experts and
 * embeddings may be quantized. Activations have the backend's (DeviceInfo.activation_dtype) unless marked f32.
 * A NULL tensor is an option left out. An op's outputs do not overlap its inputs unless it says so. Padding rows
 * may hold anything, NaN included, and must not affect other rows. */
#pragma once

#include <stdbool.h>

#include "common/expert_config.h"
#include "common/expert_tiles.h"
#include "common/mask_rules.h"
#include "kernels/encoder_ops.h"
#include "kernels/guess.h"
#include "kernels/low_rank.h"
#include "kernels/pointwise.h"
#include "kernels/tensor.h"

enum {
    NORM_PARTS = 256,
    HALF_COUNT = 2, /* of a step under two-batch overlap */
};

/* An RMS norm whose result only linear ops and experts read. A backend may leave the division to them: the producer
 * then writes x * weight to `values` and partial sums of x^2 to `squares`, and the consumer scales its outputs. That
 * saves a kernel between two matrix products. What the two tensors hold is between a backend's producers and consumers.
 */
typedef struct {
    const Tensor *values;  /* [rows][width] */
    const Tensor *squares; /* f32 [rows][NORM_PARTS] */
    float epsilon;
} Normed;

/* residual += addend; out = rms_norm(residual) * norm_weight */
typedef struct {
    const Tensor *residual;    /* f32 [rows][width], updated in place */
    const Tensor *norm_weight; /* [1][width]; with NULL there is no `out` */
    Normed out;
} ResidualUpdate;

/* Each row's cosines, then its sines, of position * frequency (a float product), times `scale`. */
typedef struct {
    const Tensor *frequencies; /* f32 [1][head_width / 2] */
    float scale;
    const Tensor *out; /* f32 [rows][head_width] */
} RopeAnglesOp;

/* A token outside this rank's part of the table gives zeros. */
typedef struct {
    const Tensor *table; /* [tokens][width] */
    int32_t first_token;
    const Tensor *out;
} EmbedOp;

typedef struct {
    const Tensor *addend;
    bool starts_residual; /* the residual is taken to be zero, whatever it holds */
    ResidualUpdate update;
} AddNormOp;

typedef enum {
    LINEAR_STORE,    /* out = y, as an activation or as f32 */
    LINEAR_SWIGLU,   /* the weight is all gate rows, then all up rows: out = silu(gate) * up */
    LINEAR_RESIDUAL, /* y is the addend of `update` */
} LinearEpilogue;

/* y = in * weight^T + bias. Both widths are multiples of 8, and so is each half of a SwiGLU weight. */
typedef struct {
    Normed in;            /* a plain activation has no `squares` */
    const Tensor *weight; /* [outputs][inputs] */
    const Tensor *bias;   /* [1][outputs] */
    LinearEpilogue epilogue;
    const Tensor *out;
    ResidualUpdate update;
    /* Only linear ops read `out`, so what it holds is between this op and them. */
    bool feeds_products;
    /* If not 0, `out` goes straight to an OP_SAMPLE with this vocabulary size. In a pass that is greedy, a backend may
     * then keep only the best of each row. */
    int32_t vocabulary_size;
} LinearOp;

/* out = function(in). A gated function's rows are all gates, then all ups; for any other, `out` may be `in`. Both have
 * one type, which may be f32. */
typedef struct {
    Pointwise function;
    const Tensor *in;
    const Tensor *out;
} PointwiseOp;

/* Finds the adapter of each row, once a step. What `plan` holds is between this op and OP_LOW_RANK. It and
 * `slot_adapters` hold int32_t values under the name of f32. */
typedef struct {
    const Tensor *slot_adapters; /* [1][slots]: an adapter slot, or NO_ADAPTER */
    int32_t adapter_slots;
    const Tensor *plan; /* [rows][LOW_RANK_PLAN_COLUMNS] */
    /* f32 [rows][1]: 1 + each row's adapter, padding included. It is written, so that other shards can be sent it; or,
     * where there is no `slot_adapters`, read. */
    const Tensor *marks;
} PlanAdaptersOp;

/* One projection among a product's outputs. */
typedef struct {
    const Tensor *slots; /* a row for each adapter slot, as low_rank.h lays it out; it has the activations' dtype */
    int32_t first_output;
    int32_t outputs;
} LowRankPart;

/* LoRA: each part of a row's `sums` grows by scale * (in * A^T) * B^T, with the row's own adapter. With LINEAR_STORE
 * that is done in place. With a gated epilogue the result goes to `out`, for the rows without an adapter too. */
typedef struct {
    const Tensor *plan;
    int32_t adapter_slots;
    const Tensor *in; /* finished, and a multiple of 8 wide */
    LowRankPart parts[LOW_RANK_PARTS_MAX];
    int32_t part_count;
    const Tensor *narrow; /* f32 [rows][part_count * low_rank_slices() * the largest rank], to work in */
    const Tensor *sums;
    LinearEpilogue epilogue;
    const Tensor *out;
} LowRankOp;

/* A mixture of experts, each of which is down(silu(gate(in)) * up(in)). y is `addend`, plus the shared experts, plus
 * the weighted sum of those chosen experts that this rank holds. Both widths are multiples of 8. */
typedef struct {
    Routing routing;
    Normed in;
    const Tensor *logits;          /* f32 [rows][at least routing.experts] */
    const Tensor *correction_bias; /* f32 [1][routing.experts] */
    int32_t first_expert;          /* of those held */
    int32_t held_experts;
    int32_t shared_experts; /* their weights follow those of the held ones */
    const Tensor *gate_up;  /* for each expert, its gate rows and then its up rows */
    const Tensor *down;     /* for each expert, [hidden width][inner width] */
    const Tensor *addend;
    const Tensor *out; /* takes y; with NULL, y is the addend of `update` */
    ResidualUpdate update;
    const ExpertTuning *tuning; /* NULL or empty for the default tiles */

    /* All three or none. Each expert then adds its biases, and gates by POINTWISE_CLAMPED_SWIGLU. */
    const Tensor *gate_up_bias; /* a row for each expert */
    const Tensor *down_bias;
    float gate_limit;
} ExpertsOp;

typedef struct {
    int32_t width;     /* of the latent */
    int32_t key_width; /* the part of a query or key head that is not rotated */
    int32_t value_width;
} LatentSpec;

/* Attention, for this rank's heads. It is grouped-query unless it has a latent; if it has, the one KV head is
 * the rotated key that all heads share. */
typedef struct {
    int32_t query_heads;
    int32_t kv_heads;
    int32_t head_width;
    float scale;
    DType kv_dtype;
    LatentSpec latent;

    /* With all of these zero it is plain causal attention. Latent attention takes only the first. */
    MaskRule mask;
    int32_t window_tokens; /* a query sees no key this far behind it, or further */
    bool has_window_pages; /* its pool's pages are in the page table's second half, and only within the window */
    float soft_cap;        /* a scaled score s becomes soft_cap * tanh(s / soft_cap) */
} AttentionSpec;

static inline int32_t latent_query_width(const AttentionSpec *spec)
{
    return spec->latent.key_width + spec->head_width;
}

/* An entry is what is cached of a token: its latent, then its rotated key. */
static inline int32_t latent_entry_width(const AttentionSpec *spec)
{
    return spec->latent.width + spec->head_width;
}

/* An 8-bit pool holds each value divided by a scale, and its op has these as f32 [1][KV_SCALE_COUNT]. A latent's
 * entries count as keys. */
typedef enum {
    KV_SCALE_KEY,
    KV_SCALE_VALUE,
    KV_SCALE_COUNT,
} KvScale;

/* Norms each query and key head if asked, rotates them (element i pairs with i + head_width / 2), writes keys and
 * values to their pages, and attends over each sequence's pages. It may overwrite `qkv`. KV past a sequence's length
 * may hold anything, NaN included. */
typedef struct {
    AttentionSpec spec;
    const Tensor *qkv;        /* [rows][(query_heads + 2 * kv_heads) * head_width] */
    const Tensor *query_norm; /* [1][head_width]; both norms or neither */
    const Tensor *key_norm;
    float norm_epsilon;
    const Tensor *rope_angles; /* with NULL, nothing is rotated */
    const Tensor *kv;  /* this layer's pool: a row for each page, laid out [key, value][kv_heads][page_tokens][width] */
    const Tensor *out; /* [rows][query_heads * head_width] */
    const Tensor *sinks;      /* f32 [1][query_heads]: one more score in each head's softmax, whose value is zero */
    const Tensor *block_mask; /* from OP_BLOCK_MASK, if spec.mask needs bits */
    const Tensor *kv_scales;
} AttentionOp;

static inline bool attention_is_plain(const AttentionOp *op)
{
    return op->spec.mask == MASK_CAUSAL && !op->spec.window_tokens && op->spec.soft_cap == 0 && !op->sinks &&
           op->rope_angles;
}

/* Norms each row's latent, rotates its shared key and the end of each query head (element 2i pairs with 2i + 1), writes
 * its entry to its page, and attends. A head's key is its key rows times the latent, followed by the shared key; its
 * value is its value rows times the latent. All widths are multiples of 8. It may overwrite the queries. Entries past a
 * sequence's length may hold anything, NaN included. */
typedef struct {
    AttentionSpec spec;
    const Tensor *queries;     /* each row begins with [query_heads][latent_query_width] */
    const Tensor *latents;     /* each row ends with an entry that is not yet normed or rotated; it may be `queries` */
    const Tensor *latent_norm; /* [1][latent.width] */
    float norm_epsilon;
    const Tensor *expansion; /* for each head, its key rows and then its value rows, all latent.width long */
    const Tensor *rope_angles;
    const Tensor *kv;  /* this layer's pool: a row for each page, laid out [page_tokens][latent_entry_width] */
    const Tensor *out; /* [rows][query_heads * latent.value_width] */
    const Tensor *chosen_tokens; /* from OP_INDEX_TOKENS: a row attends to these alone */
    const Tensor *kv_scales;
    const Tensor *block_mask; /* as in AttentionOp, and never with chosen tokens */
} LatentAttentionOp;

static inline bool latent_attention_is_plain(const LatentAttentionOp *op)
{
    return op->spec.mask == MASK_CAUSAL && !op->chosen_tokens;
}

/* Records the segment of each row (see mask_rules.h), and then which of its sequence's tokens the row sees. A sequence
 * that begins at position 0 is taken to be a whole prompt; the rows of any other are offered no later token. */
typedef struct {
    MaskRule rule;
    int32_t marker_token;
    const Tensor *segments; /* a pool with an int32_t for each token */
    const Tensor *out;      /* each row is uint64_t words, with a bit for each token up to its sequence's length */
} BlockMaskOp;

/* The indexer of sparse attention. It layer-norms each row's key, rotates the start of it and of each query head (as
 * AttentionOp pairs them), and caches the key. A token scores the sum over the heads of weight * max(query . key, 0).
 * Each row chooses the best of the tokens up to its own, or all if they are few; ties go to the earlier. It may
 * overwrite `queries`. */
typedef struct {
    const Tensor *queries;      /* [rows][heads * width] */
    const Tensor *keys;         /* [rows][width] */
    const Tensor *head_weights; /* f32 [rows][heads] */
    const Tensor *key_norm;     /* f32 [1][width], like the bias */
    const Tensor *key_bias;
    float norm_epsilon;
    const Tensor *rope_angles; /* as wide as the part that is rotated */
    const Tensor *pool;        /* a row for each page, laid out [page_tokens][width] */
    const Tensor *out;         /* each row is int32_t KV indices in order of position, and has room for just the best */
} IndexTokensOp;

/* out[i] = rms_norm(residual[LogitPass.rows[i].row]) * norm_weight */
typedef struct {
    const Tensor *residual;
    const Tensor *norm_weight;
    float epsilon;
    const Tensor *out;
} SelectRowsOp;

/* See sampling.h. It may overwrite `logits`. Columns from `vocabulary_size` on are padding, and are never drawn. */
typedef struct {
    const Tensor *logits; /* f32 */
    int32_t vocabulary_size;
} SampleOp;

/* Each row of `out` is that row of every rank's `in`, side by side in rank order. Both are f32. */
typedef struct {
    const Tensor *in;
    const Tensor *out;
} AllGatherOp;

/* Under DP attention, moves between one shard's rows and the rows of all shards, which lie in shard order without
 * gaps. */
typedef struct {
    const Tensor *own;
    const Tensor *all;
} ExchangeOp;

typedef enum {
    OP_BEGIN_STEP, /* see batch.h; it also advances slot_length and records kv_tokens */
    OP_ROPE_ANGLES,
    OP_PLAN_ATTENTION, /* once a step, for all the layers that follow */
    OP_EMBED,
    OP_ADD_NORM,
    OP_LINEAR,
    OP_POINTWISE,
    OP_EXPERTS,
    OP_BLOCK_MASK,
    OP_INDEX_TOKENS,
    OP_ATTENTION,
    OP_LATENT_ATTENTION,
    OP_SELECT_ROWS,
    OP_SAMPLE,
    OP_ALL_REDUCE, /* sums an activation over the shard's ranks, in place */
    OP_ALL_GATHER,
    OP_GATHER_ROWS,  /* all = every shard's `own`, on which the ranks of a shard agree */
    OP_SCATTER_ROWS, /* own = the shard's rows of the sum of `all` over all ranks; it may overwrite `all` */
    OP_GUESS,
    OP_COPY_ROWS,
    OP_TAKE_ROWS,
    OP_LAYER_NORM,
    OP_ACTIVATE,
    OP_AXIS_ANGLES,
    OP_STORE_KV,
    OP_RANGE_ATTENTION,
    OP_POOL,
    OP_PLAN_ADAPTERS,
    OP_LOW_RANK,
    OP_KIND_COUNT,
} OpKind;

typedef struct {
    OpKind kind;
    const char *label; /* for errors and traces */
    union {
        RopeAnglesOp rope_angles;
        AttentionSpec plan_attention;
        EmbedOp embed;
        AddNormOp add_norm;
        LinearOp linear;
        PointwiseOp pointwise;
        ExpertsOp experts;
        BlockMaskOp block_mask;
        IndexTokensOp index_tokens;
        AttentionOp attention;
        LatentAttentionOp latent_attention;
        SelectRowsOp select_rows;
        SampleOp sample;
        const Tensor *all_reduce;
        AllGatherOp all_gather;
        ExchangeOp exchange;
        PlanAdaptersOp plan_adapters;
        LowRankOp low_rank;
        TakeRowsOp take_rows;
        LayerNormOp layer_norm;
        ActivateOp activate;
        AxisAnglesOp axis_angles;
        StoreKvOp store_kv;
        RangeAttentionOp range_attention;
        PoolOp pool;
        GuessOp guess;
        CopyRowsOp copy_rows;
    };
    bool spans_shards; /* it works on the rows of all shards, and so knows nothing of the Batch */
    bool is_draft;     /* it is a draft model's, whose attention need not be like the target's */

    /* In a step that is split in two. Ops of one half run in order, and so do the ops that are not aside. */
    uint8_t half;
    bool is_aside; /* it may run beside the other half's ops, so it uses no working memory of the backend's */
} Op;

typedef struct {
    const Op *items;
    size_t count;
} OpList;

static inline bool op_is_collective(const Op *op)
{
    return op->kind == OP_ALL_REDUCE || op->kind == OP_ALL_GATHER || op->kind == OP_GATHER_ROWS ||
           op->kind == OP_SCATTER_ROWS;
}
