#include "tp_worker/step/graphs.h"

#include "common/arithmetic.h"
#include "tp_worker/step/prefix_groups.h"

enum {
    MIXED_ROWS_STRIDE = 64,
    MIXED_ROWS_MAX = 512,
};

/* 1, 2, 4, 8, 16, 24, 32, 48, 64 ... 128, 160 ... 256, 320 ... */
static int32_t next_decode_rows(int32_t rows)
{
    int32_t stride = rows < 8 ? rows : rows < 32 ? 8 : rows < 128 ? 16 : rows < 256 ? 32 : 64;
    return rows + stride;
}

static int32_t next_mixed_rows(int32_t rows)
{
    return rows + MIXED_ROWS_STRIDE;
}

/* From `shape` upward. The last has exactly `most_rows`. */
static void add_shapes(Graphs *graphs, Shape shape, int32_t most_rows, int32_t (*next_rows)(int32_t))
{
    for (; shape.rows < most_rows; shape.rows = next_rows(shape.rows))
        array_push(&graphs->shapes, (CapturedShape){.shape = shape});
    shape.rows = most_rows;
    array_push(&graphs->shapes, (CapturedShape){.shape = shape});
}

bool graphs_capture(Graphs *graphs, Backend *backend, OpList forward, const Batch *batch, int32_t most_decode_rows,
                    bool groups_prefixes, Error *error)
{
    most_decode_rows = MIN(most_decode_rows, batch->limits.slots);
    add_shapes(graphs, (Shape){1, .has_short = true}, most_decode_rows, next_decode_rows);
    if (groups_prefixes && most_decode_rows >= PREFIX_GROUP_SEQUENCES_MIN)
        add_shapes(graphs, (Shape){PREFIX_GROUP_SEQUENCES_MIN, .has_short = true, .has_prefix_groups = true},
                   most_decode_rows, next_decode_rows);
    add_shapes(graphs, (Shape){MIXED_ROWS_STRIDE, .has_short = true, .has_long = true},
               MIN(MIXED_ROWS_MAX, batch->limits.rows), next_mixed_rows);

    for (size_t i = 0; i < graphs->shapes.count; i++) {
        CapturedShape *captured = &graphs->shapes.items[i];
        Launch launch = {.batch = batch, .shape = captured->shape};
        /* Libraries set themselves up on first use, which they cannot do during a capture. */
        if (!backend->run(backend, forward, &launch, error))
            return false;
        captured->graph = backend->capture(backend, forward, &launch, error);
        if (!captured->graph)
            return error_prefix(error, "Cannot capture a graph of %d rows (--disable-cuda-graph does without)",
                                captured->shape.rows);
    }
    return true;
}

static bool serves(Shape captured, Shape shape)
{
    return captured.rows >= shape.rows && captured.has_long == shape.has_long &&
           captured.has_prefix_groups == shape.has_prefix_groups;
}

bool graphs_run(const Graphs *graphs, Backend *backend, OpList forward, const Batch *batch, Shape shape, Error *error)
{
    for (size_t i = 0; i < graphs->shapes.count; i++)
        if (serves(graphs->shapes.items[i].shape, shape))
            return backend->replay(backend, graphs->shapes.items[i].graph, error);
    return backend->run(backend, forward, &(Launch){.batch = batch, .shape = shape}, error);
}
