#include "tests/unit/tp_worker/queued_backend.h"

#include "common/arena.h"
#include "common/arithmetic.h"
#include "common/memory.h"

typedef struct {
    OpList ops;
    Launch launch;
} Run;

typedef struct {
    enum {
        WORK_COPY,
        WORK_RUN,
        WORK_FENCE
    } kind;
    void *to;
    const void *from;
    size_t bytes;
    Run run;
    int32_t fence;
} Work;

struct Graph {
    const Work *work;
    size_t count;
};

/* Backend's functions are handed nothing but the CPU backend itself, so this has nowhere else to live. */
static struct {
    Backend direct;
    QueueCounts *counts;
    Arena arena;
    ARRAY(Work) work;
    size_t done;
    uint32_t pending_fences;
} queue;

static bool push(Work work)
{
    array_push(&queue.work, work);
    return true;
}

static bool copy(Backend *backend, void *to, const void *from, size_t bytes, Error *error)
{
    (void)backend, (void)error;
    CHECK(((uintptr_t)to | (uintptr_t)from | bytes) % 4 == 0);
    return push((Work){WORK_COPY, .to = to, .from = from, .bytes = bytes});
}

static Run keep(OpList ops, const Launch *launch)
{
    Run run = {{arena_copy(&queue.arena, ops.items, ops.count * sizeof *ops.items), ops.count}, *launch};
    if (launch->logits)
        run.launch.logits = arena_copy(&queue.arena, launch->logits, sizeof *launch->logits);
    if (launch->second_half)
        run.launch.second_half = arena_copy(&queue.arena, launch->second_half, sizeof *launch);
    return run;
}

static bool run(Backend *backend, OpList ops, const Launch *launch, Error *error)
{
    (void)backend, (void)error;
    return push((Work){WORK_RUN, .run = keep(ops, launch)});
}

static Graph *capture(Backend *backend, Script script, const void *context, Error *error)
{
    (void)backend;
    size_t start = queue.work.count;
    if (!script(context, error))
        return NULL;
    Graph graph = {.count = queue.work.count - start};
    graph.work = arena_copy(&queue.arena, queue.work.items + start, graph.count * sizeof(Work));
    queue.work.count = start;
    for (size_t i = 0; i < graph.count; i++)
        CHECK(graph.work[i].kind == WORK_RUN && !graph.work[i].run.launch.logits);
    return arena_copy(&queue.arena, &graph, sizeof graph);
}

static bool replay(Backend *backend, Graph *graph, Error *error)
{
    (void)backend, (void)error;
    const Run *first = &graph->work->run;
    bool speculates = first->ops.items->kind == OP_GUESS;
    queue.counts->replays += !speculates;
    queue.counts->guessing_replays += speculates && first->ops.items->guess.stage == GUESS_LEVEL_ROWS;
    queue.counts->accepting_replays += speculates && first->ops.items->guess.stage == GUESS_ACCEPT;
    queue.counts->split_replays += first->launch.second_half != NULL;
    queue.counts->replays_with_prefix_groups += first->launch.shape.has_prefix_groups;
    for (size_t i = 0; i < graph->count; i++)
        push(graph->work[i]);
    return true;
}

static bool place_fence(Backend *backend, int32_t fence, Error *error)
{
    (void)backend, (void)error;
    CHECK(!(queue.pending_fences & 1u << fence));
    queue.pending_fences |= 1u << fence;
    queue.counts->most_fences_pending =
        MAX(queue.counts->most_fences_pending, __builtin_popcount(queue.pending_fences));
    return push((Work){WORK_FENCE, .fence = fence});
}

/* The CPU needs no Shape, but a GPU's grids are made from it. */
static void check_shape_covers_batch(const Launch *launch)
{
    BatchCounts counts = launch->batch->input ? launch->batch->input->counts : *launch->batch->counts;
    Shape shape = launch->shape;
    CHECK(shape.rows >= counts.rows && shape.rows <= launch->batch->limits.rows);
    CHECK(shape.has_short || counts.short_sequences == 0);
    CHECK(shape.has_long || counts.short_sequences == counts.sequences);
    CHECK(shape.has_prefix_groups || counts.prefix_groups == 0);
}

static FenceStatus poll_fence(Backend *backend, int32_t fence, Error *error)
{
    if (!(queue.pending_fences & 1u << fence))
        return FENCE_PASSED;
    const Work *work = &queue.work.items[queue.done++];
    if (work->kind == WORK_COPY)
        memcpy(work->to, work->from, work->bytes);
    if (work->kind == WORK_FENCE)
        queue.pending_fences &= ~(1u << work->fence);
    if (work->kind != WORK_RUN)
        return FENCE_PENDING;
    if (!work->run.launch.logits && work->run.ops.items->kind != OP_GUESS)
        check_shape_covers_batch(&work->run.launch);
    if (work->run.launch.second_half)
        check_shape_covers_batch(work->run.launch.second_half);
    return queue.direct.run(backend, work->run.ops, &work->run.launch, error) ? FENCE_PENDING : FENCE_FAILED;
}

static void *allocate_exchanged(Backend *backend, size_t bytes, Error *error)
{
    void *block = queue.direct.allocate_exchanged(backend, bytes, error);
    return block ? memset(block, NAN_BYTE, bytes) : NULL;
}

static void destroy(Backend *backend)
{
    arena_release(&queue.arena);
    free(queue.work.items);
    queue.direct.destroy(backend);
}

void queued_backend_convert(Backend *backend, QueueCounts *counts)
{
    memset(&queue, 0, sizeof queue);
    queue.direct = *backend;
    queue.counts = counts;
    backend->allocate_exchanged = allocate_exchanged;
    backend->upload = backend->download = copy;
    backend->run = run;
    backend->capture = capture;
    backend->replay = replay;
    backend->place_fence = place_fence;
    backend->poll_fence = poll_fence;
    backend->destroy = destroy;
}
