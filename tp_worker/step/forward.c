#include "tp_worker/step/forward.h"

#include "common/arithmetic.h"
#include "common/limits.h"
#include "tp_worker/step/prefix_groups.h"

enum {
    WARM_UP_ROWS = 1024,
};

/* It points into itself, so it must not move. */
typedef struct {
    OpList ops;
    Launch halves[HALF_COUNT];
} Pass;

/* `sizes` is laid out as in a StepHeader. */
static void describe_pass(Pass *pass, const Forward *forward, bool is_split, const Shape *shapes, const int32_t *sizes)
{
    int32_t shard_count = forward->layout.shard_count;
    pass->ops = is_split ? forward->split_ops : forward->whole_ops;
    for (int32_t half = 0; half < (is_split ? HALF_COUNT : 1); half++, sizes += shard_count) {
        Launch *launch = &pass->halves[half];
        *launch = (Launch){.batch = forward->batches[half], .shape = shapes[half]};
        launch->shape.rows = sizes[forward->shard];
        if (shard_count > 1)
            launch->shards = (ShardRows){shard_count, sizes};
    }
    pass->halves[0].second_half = is_split ? &pass->halves[1] : NULL;
}

static int32_t row_limit(const Forward *forward, bool is_split)
{
    int32_t rows = forward->batches[0]->limits.rows;
    return is_split ? layout_half_rows(rows, 0) : rows;
}

/* Starting */

/* Runs a step in which every shard and half has `shape`. With `graph`, it captures one too. */
static bool rehearse(const Forward *forward, Shape shape, bool is_split, Graph **graph, Error *error)
{
    int32_t sizes[HALF_COUNT * RANKS_MAX];
    for (size_t i = 0; i < COUNT_OF(sizes); i++)
        sizes[i] = shape.rows;
    Pass pass;
    describe_pass(&pass, forward, is_split, (Shape[HALF_COUNT]){shape, shape}, sizes);
    Backend *backend = forward->backend;
    /* Libraries set themselves up on first use, which they cannot do during a capture. */
    if (!backend->run(backend, pass.ops, pass.halves, error))
        return false;
    if (graph && !(*graph = backend_capture_ops(backend, pass.ops, pass.halves, error)))
        return error_prefix(error, "Cannot capture a graph of %d rows (--disable-cuda-graph does without)", shape.rows);
    return true;
}

/* Every size that holds `shape`. */
static bool capture_sizes(Forward *forward, Shape shape, bool is_split, Error *error)
{
    StepKind kind = {shape.has_long, is_split};
    for (; (shape.rows = layout_graph_rows(&forward->layout, kind, shape.rows)) > 0; shape.rows++) {
        CapturedShape captured = {.shape = shape, .is_split = is_split};
        if (!rehearse(forward, shape, is_split, &captured.graph, error))
            return false;
        array_push(&forward->captured, captured);
    }
    return true;
}

static bool warm_up_kind(Forward *forward, bool is_split, bool groups_prefixes, Error *error)
{
    int32_t least_rows = is_split ? layout_half_rows(forward->layout.split_rows, 0) : 1;
    Shape decode = {.rows = least_rows, .has_short = true}, mixed = decode, grouped = decode;
    mixed.has_long = grouped.has_prefix_groups = true;
    grouped.rows = PREFIX_GROUP_SEQUENCES_MIN;
    Shape large = mixed;
    large.rows = MIN(WARM_UP_ROWS, row_limit(forward, is_split));
    large.has_prefix_groups = groups_prefixes;
    return rehearse(forward, large, is_split, NULL, error) && capture_sizes(forward, decode, is_split, error) &&
           (!groups_prefixes || capture_sizes(forward, grouped, is_split, error)) &&
           capture_sizes(forward, mixed, is_split, error);
}

/* A step with a header has no prefix groups: the scheduler, which names its graph, does not know of them. */
bool forward_warm_up(Forward *forward, bool groups_prefixes, Error *error)
{
    return warm_up_kind(forward, false, groups_prefixes && forward->layout.shard_count == 1, error) &&
           (forward->split_ops.count == 0 || warm_up_kind(forward, true, false, error));
}

void forward_release(Forward *forward)
{
    free(forward->captured.items);
}

/* Running */

static const CapturedShape *find_graph(const Forward *forward, Shape shape, bool is_split)
{
    for (size_t i = 0; i < forward->captured.count; i++) {
        const CapturedShape *captured = &forward->captured.items[i];
        if (captured->shape.rows >= shape.rows && captured->shape.has_long == shape.has_long &&
            captured->shape.has_prefix_groups == shape.has_prefix_groups && captured->is_split == is_split)
            return captured;
    }
    return NULL;
}

bool forward_run(const Forward *forward, Shape shape, Error *error)
{
    Backend *backend = forward->backend;
    const CapturedShape *captured = find_graph(forward, shape, false);
    if (captured)
        return backend->replay(backend, captured->graph, error);
    return backend->run(backend, forward->whole_ops, &(Launch){.batch = forward->batches[0], .shape = shape}, error);
}

bool forward_is_split(const Forward *forward, const Pb__StepHeader *header)
{
    return header && header->n_shard_rows == HALF_COUNT * (size_t)forward->layout.shard_count;
}

bool forward_check_header(const Forward *forward, const Pb__StepHeader *header, Error *error)
{
    int32_t shard_count = forward->layout.shard_count;
    if (!header)
        return shard_count == 1 || error_set(error, ERROR_SYSTEM, "It has no header.");
    bool is_split = forward_is_split(forward, header);
    if (is_split ? forward->split_ops.count == 0 : header->n_shard_rows != (size_t)shard_count)
        return error_set(error, ERROR_SYSTEM, "Its header has %zu sizes for %d shards.", header->n_shard_rows,
                         shard_count);
    for (size_t i = 0; i < header->n_shard_rows; i++)
        if (header->shard_rows[i] < 0 || header->shard_rows[i] > row_limit(forward, is_split))
            return error_set(error, ERROR_SYSTEM, "Its header gives a shard %d rows.", header->shard_rows[i]);
    return true;
}

static bool replay(const Forward *forward, const Pb__StepHeader *header, Error *error)
{
    Shape shape = {.rows = header->shard_rows[forward->shard], .has_long = header->has_long};
    const CapturedShape *captured = find_graph(forward, shape, forward_is_split(forward, header));
    if (!captured || captured->shape.rows != shape.rows)
        return error_set(error, ERROR_SYSTEM, "The scheduler names a graph of %d rows, which was not captured.",
                         shape.rows);
    return forward->backend->replay(forward->backend, captured->graph, error);
}

bool forward_run_with_header(const Forward *forward, const Pb__StepHeader *header, const Shape *shapes, Error *error)
{
    bool is_split = forward_is_split(forward, header);
    Pass pass;
    describe_pass(&pass, forward, is_split, shapes, header->shard_rows);
    for (int32_t half = 0; half < (is_split ? HALF_COUNT : 1); half++)
        if (shapes[half].rows > pass.halves[half].shape.rows || (shapes[half].has_long && !header->has_long))
            return error_set(error, ERROR_SYSTEM, "The scheduler's header leaves no room for this shard's %d rows.",
                             shapes[half].rows);
    if (header->is_captured)
        return replay(forward, header, error);
    return forward->backend->run(forward->backend, pass.ops, pass.halves, error);
}
