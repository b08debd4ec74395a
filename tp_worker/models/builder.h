/* The words in which a model is written. They declare weights by their names in the checkpoint, take this rank's share
 * of them, and add the collectives that tensor parallelism needs, so a model's own file deals with none of that.
 *
 * A layer has two halves. Attention is split over the ranks of one shard, and has that shard's rows. The MLP, from
 * enter_mlp until it is added to the stream, is split over all ranks and has the rows of all shards. Without DP
 * attention there is one shard, and the halves are alike. */
#pragma once

#include "tp_worker/models/model.h"

typedef struct {
    Model *model;
    ModelPlacement placement;
    DType dtype;
    char scope[96]; /* goes before the names of weights and ops */

    /* Among the ranks that split the half being recorded. */
    int32_t rank;
    int32_t rank_count;
    bool is_in_mlp;
} Builder;

/* This rank's share of one dimension of a weight. */
typedef struct {
    int32_t whole;
    Span span;
    int32_t padded; /* at least span.count, and the same on every rank */
} Share;

/* The stored weight NAME.weight, of which a rank computes a share of the outputs. */
typedef struct {
    const char *name;
    Share outputs;
} Projection;

typedef struct {
    const char *label;
    const Tensor *weight;
    const Tensor *bias;
} Linear;

typedef struct {
    const Tensor *weight;
    float epsilon;
} Norm;

typedef struct {
    const Tensor *table;
    Share tokens;
    float scale;     /* of embeddings; 0 for none */
    float logit_cap; /* soft; 0 for none */
} Vocabulary;

/* The residual stream, and its latest norm. */
typedef struct {
    const Tensor *residual;
    Normed normed;
} Stream;

/* The two ends of a decoder's forward pass. */
struct ModelEnds {
    Vocabulary embedding;
    const Tensor *residual; /* after the last layer */
    Norm final_norm;
    Vocabulary head;
};

/* Fill in the first three fields, then call this. */
void builder_start(Builder *b);
void builder_enter(Builder *b, const char *format, ...) PRINTF_LIKE(2);
void builder_leave(Builder *b);

Share share_all(int32_t width);
/* Even shares, padded to the multiple that linear ops need: one of `parts`, or this rank's. */
Share share_part(int32_t width, int32_t part, int32_t parts);
Share share_width(const Builder *b, int32_t width);
/* Whole heads. With fewer heads than ranks, neighbouring ranks hold the same one. */
Share share_heads(const Builder *b, int32_t heads, int32_t head_width);

/* A weight of zeros, and a rectangle of NAME.weight that goes into it. */
const Tensor *declare_tensor(Builder *b, DType dtype, int32_t rows, int32_t columns);
void declare_slice(Builder *b, const char *name, Share rows, Share columns, const Tensor *target, int32_t target_row);
/* A slice of the tensor NAME, which stacks the experts. The caller says which expert, and may stride the rows. */
WeightSlice *declare_stacked_slice(Builder *b, const char *name, Share rows, Share columns, const Tensor *target,
                                   int32_t target_row);
/* Some of NAME.bias, which go into `target`. */
void declare_bias(Builder *b, const char *name, Share values, const Tensor *target, int32_t offset);
/* A share of the stored vector NAME, as f32. */
const Tensor *declare_wide_vector(Builder *b, const char *name, Share values);
/* The checkpoint may hold tensors in this scope, which are left unread. */
void declare_unused(Builder *b);

Norm declare_norm(Builder *b, const char *name, int32_t width, float epsilon);
/* One that multiplies by 1 + its stored weight. */
Norm declare_offset_norm(Builder *b, const char *name, int32_t width, float epsilon);
/* Column-parallel: several projections of one input, stacked. */
Linear declare_stacked(Builder *b, const char *label, const Projection *projections, size_t count, int32_t inputs,
                       bool has_bias);
/* Row-parallel: each rank multiplies a share of the inputs, and yields a partial sum. */
Linear declare_partial(Builder *b, const char *name, int32_t outputs, Share inputs, bool has_bias);
Vocabulary declare_vocabulary(Builder *b, const char *name, const char *tied_name, int32_t size, int32_t width);

const Tensor *add_constant(Builder *b, const float *values, int32_t count);
const Tensor *add_pool(Builder *b, DType dtype, int32_t token_values);

/* Starts the forward pass. Returns the angles that `attend` takes. */
const Tensor *begin_step(Builder *b, AttentionSpec spec, const float *frequencies, float amplitude);
/* More angles, for layers that rotate otherwise. */
const Tensor *rope_angles(Builder *b, int32_t head_width, const float *frequencies, float amplitude);
const Tensor *look_up_tokens(Builder *b, Vocabulary vocabulary);
Stream embed(Builder *b, Vocabulary vocabulary, Norm next_norm);
/* Keeps the stream as it is before this layer, if the placement asks for that. */
void tap_stream(Builder *b, Stream stream, int32_t layer);
const Tensor *project(Builder *b, Normed in, Linear linear);
const Tensor *project_wide(Builder *b, Normed in, Linear linear); /* to f32 */
const Tensor *project_swiglu(Builder *b, Normed in, Linear gate_and_up);
const Tensor *project_geglu(Builder *b, Normed in, Linear gate_and_up);
/* Begins the MLP half. The stream's norm then has all shards' rows, but its residual does not. */
void enter_mlp(Builder *b, Stream *stream);
/* Both end a half: they sum over its ranks, and add that to the stream. A `next_norm` with no weight ends the forward
 * pass. */
void sum_into(Builder *b, Stream *stream, const char *label, const Tensor *partial_sum, Norm next_norm);
void project_into(Builder *b, Stream *stream, const Tensor *in, Linear partial, Norm next_norm);
/* The same, but the sum passes through `own_norm` first, if that has a weight. */
void project_normed_into(Builder *b, Stream *stream, const Tensor *in, Linear partial, Norm own_norm, Norm next_norm);
/* The same for a mixture of experts, whose outputs it fills in. */
void mix_into(Builder *b, Stream *stream, ExpertsOp experts, Norm next_norm);
/* An RMS norm of an activation that is not the stream, by the weight NAME.weight. */
Normed normalize(Builder *b, const char *name, const Tensor *in, float epsilon);
/* For a rule that needs bits. */
const Tensor *block_mask(Builder *b, MaskConfig mask);
/* These take an op but for its pool and its output, and return the output. */
const Tensor *attend(Builder *b, AttentionOp attention);
const Tensor *attend_latent(Builder *b, LatentAttentionOp attention);
const Tensor *index_tokens(Builder *b, IndexTokensOp indexer, int32_t chosen_tokens);
/* Every rank gets all of the logits. */
const Tensor *project_logits(Builder *b, const Tensor *hidden, Vocabulary vocabulary);
/* The head: all of it, or for a model that embeds only its start, which leaves Model.hidden_states. */
const Tensor *select_rows(Builder *b, Stream stream, Norm final_norm);
void predict(Builder *b, Stream stream, Norm final_norm, Vocabulary vocabulary);
