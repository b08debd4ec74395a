/* Queues forward passes. A small step is padded to a captured shape and replayed, which costs the host one call. A
 * large one takes long enough to hide its launches, and runs with its exact rows. */
#pragma once

#include "common/memory.h"
#include "dp_attention/layout.h"
#include "kernels/backend.h"
#include "proto/worker.pb-c.h"

typedef struct {
    Shape shape; /* of every shard, and of each half */
    bool is_split;
    Graph *graph;
} CapturedShape;

/* All but `captured` is borrowed. With nothing captured, every step runs eagerly. */
typedef struct {
    Backend *backend;
    Layout layout;
    int32_t shard;
    OpList whole_ops;
    OpList split_ops;
    const Batch *batches[HALF_COUNT]; /* a whole step takes the first */
    ARRAY(CapturedShape) captured;    /* ascending by rows, within each kind */
} Forward;

/* Runs a large step of each kind, and captures the small ones. Empty batches must have been uploaded. */
bool forward_warm_up(Forward *forward, bool groups_prefixes, Error *error);
void forward_release(Forward *forward);

/* For a step with no header, whose batch has exactly `shape`. */
bool forward_run(const Forward *forward, Shape shape, Error *error);

/* Whether a header, or the lack of one, suits this instance. */
bool forward_check_header(const Forward *forward, const Pb__StepHeader *header, Error *error);
bool forward_is_split(const Forward *forward, const Pb__StepHeader *header);
/* `shapes` are the exact ones of this shard's batch, or of its halves. */
bool forward_run_with_header(const Forward *forward, const Pb__StepHeader *header, const Shape *shapes, Error *error);
