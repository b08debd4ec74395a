/* The words in which a model's forward pass and head are written. Each records ops, with the collectives that the
 * split over ranks needs. */
#pragma once

#include "tp_worker/models/declare.h"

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

/* Starts the forward pass. Returns the angles that `attend` takes. */
const Tensor *begin_step(Builder *b, AttentionSpec spec, const float *frequencies, float amplitude);
/* More angles, for layers that rotate otherwise. */
const Tensor *rope_angles(Builder *b, int32_t head_width, const float *frequencies, float amplitude);
const Tensor *look_up_tokens(Builder *b, Vocabulary vocabulary);
Stream embed(Builder *b, Vocabulary vocabulary, Norm next_norm);
/* A stream of its own, whose norm is finished, so that any op can read it. With no weight, `rows` stand for the norm.
 */
Stream start_stream(Builder *b, const Tensor *rows, Norm next_norm);
/* Keeps the stream as it is before this layer, if the placement asks for that. */
void tap_stream(Builder *b, Stream stream, int32_t layer);
const Tensor *project(Builder *b, Normed in, Linear linear);
const Tensor *project_wide(Builder *b, Normed in, Linear linear); /* to f32 */
const Tensor *project_swiglu(Builder *b, Normed in, Linear gate_and_up);
const Tensor *project_geglu(Builder *b, Normed in, Linear gate_and_up);
/* Begins the MLP half. The stream's norm then has all shards' rows, but its residual does not. */
void enter_mlp(Builder *b, Stream *stream);
/* Ends a half: it sums the product over its ranks, and adds that to the stream. A `next_norm` with no weight ends the
 * forward pass. */
void project_into(Builder *b, Stream *stream, const Tensor *in, Linear partial, Norm next_norm);
/* The same, but the sum passes through `own_norm` first, if that has a weight. */
void project_normed_into(Builder *b, Stream *stream, const Tensor *in, Linear partial, Norm own_norm, Norm next_norm);
/* The same for a mixture of experts, whose outputs it fills in. */
void mix_into(Builder *b, Stream *stream, ExpertsOp experts, Norm next_norm);
/* An RMS norm of an activation that is not the stream, by the weight NAME.weight. */
Normed normalize(Builder *b, const char *name, const Tensor *in, float epsilon);
/* So many values for each token, in the pages of the KV cache. */
const Tensor *add_pool(Builder *b, DType dtype, int32_t token_values);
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
