/* What a model is being recorded into, and where the recording has got to. A model's file is written in the words of
 * declare.h and layers.h, which take this rank's share of each weight and add the collectives, so it deals with
 * neither.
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

/* Fill in the first three fields, then call this. */
void builder_start(Builder *b);
void builder_enter(Builder *b, const char *format, ...) PRINTF_LIKE(2);
void builder_leave(Builder *b);
/* The scope, the name and the suffix, kept for as long as the model. */
const char *builder_name(Builder *b, const char *name, const char *suffix);
void builder_begin_half(Builder *b, bool is_mlp);

static inline bool builder_has_shards(const Builder *b)
{
    return b->placement.shard_count > 1;
}

/* Shards run their heads when and as often as they need to, so there the head must be free of collectives. */
static inline bool builder_splits_vocabulary(const Builder *b)
{
    return b->rank_count > 1 && !builder_has_shards(b);
}

void add_op(Builder *b, Op op);
/* An activation with the rows of the part being recorded. */
const Tensor *new_rows(Builder *b, int32_t width);
const Tensor *new_wide_rows(Builder *b, int32_t width); /* of f32 */
