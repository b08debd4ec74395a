/* Captured forward passes. A small step is padded to the nearest captured shape and replayed, which costs the host one
 * call. A large one takes long enough to hide its launches, and runs with its exact rows. */
#pragma once

#include "common/memory.h"
#include "kernels/backend.h"

typedef struct {
    Shape shape;
    Graph *graph;
} CapturedShape;

/* With none captured (as when zeroed), every step runs eagerly. Release it with free(shapes.items). */
typedef struct {
    ARRAY(CapturedShape) shapes; /* ascending by rows, within each kind */
} Graphs;

/* An empty batch must have been uploaded. Decode steps are captured up to `most_decode_rows`. */
bool graphs_capture(Graphs *graphs, Backend *backend, OpList forward, const Batch *batch, int32_t most_decode_rows,
                    bool groups_prefixes, Error *error);

/* Queues the forward pass for a batch of exactly `shape`. */
bool graphs_run(const Graphs *graphs, Backend *backend, OpList forward, const Batch *batch, Shape shape, Error *error);
