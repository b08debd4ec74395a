#include "tp_worker/speculate/round.h"

#include "common/arithmetic.h"

enum {
    SIZE_STRIDE = 64, /* graphs double in size up to this, and then grow by it */
    LEVEL_SETTLING = -1,
    GUESSER_ROWS_MIN = 2,
};

typedef struct {
    const Round *round;
    RoundPart part;
    int32_t guessers; /* these two are for settling */
    Shape shape;
} Task;

static bool run_stage(const Round *round, GuessOp stage, int32_t guesser_count, Error *error)
{
    stage.table = round->table;
    return round->backend->run(round->backend, (OpList){&(Op){OP_GUESS, "guess", .guess = stage}, 1},
                               &(Launch){.batch = round->batch, .shape.rows = guesser_count}, error);
}

static bool settle(const Task *task, Error *error)
{
    const Round *round = task->round;
    int32_t guessers = task->guessers;
    GuessOp close_gaps = {GUESS_MOVE_KV, .pools = round->pools.items, .pool_count = (int32_t)round->pools.count,
                          .columns = round->entry_values};
    return (guessers == 0 || run_stage(round, (GuessOp){.stage = GUESS_ACCEPT}, guessers, error)) &&
           (guessers == 0 || round->table->branches == 1 || run_stage(round, close_gaps, guessers, error)) &&
           (!round->drafter || drafter_catch_up(round->drafter, task->shape, error));
}

static bool run_task(const void *context, Error *error)
{
    const Task *task = context;
    const Round *round = task->round;
    if (task->part.level == LEVEL_SETTLING)
        return settle(task, error);
    return round->drafter ? drafter_guess_level(round->drafter, task->part.level, task->part.size, error)
                          : run_stage(round, (GuessOp){.stage = GUESS_LOOK_UP}, task->part.size, error);
}

/* Looking up makes a whole chain at once. */
static int32_t count_levels(const Round *round, int32_t depth)
{
    return round->drafter ? depth : 1;
}

/* Setting up */

void round_find_pools(Round *round, OpList forward)
{
    for (const Op *op = forward.items; op < forward.items + forward.count; op++) {
        if (op->kind != OP_ATTENTION && op->kind != OP_LATENT_ATTENTION)
            continue;
        bool is_latent = op->kind == OP_LATENT_ATTENTION;
        const Tensor *pool = is_latent ? op->latent_attention.kv : op->attention.kv;
        array_push(&round->pools, pool);
        CHECK(pool->dtype == round->pools.items[0]->dtype && pool->columns == round->pools.items[0]->columns);
        round->entry_values =
            is_latent ? latent_entry_width(&op->latent_attention.spec) : op->attention.spec.head_width;
    }
}

/* Returns 0 after `most`. */
static int32_t next_size(int32_t size, int32_t most)
{
    return size >= most ? 0 : MIN(size + MIN(MAX(size, 1), SIZE_STRIDE), most);
}

/* Each is first run once: libraries set themselves up on first use, which they cannot do during a capture. */
static bool capture_sizes(Round *round, RoundPart part, int32_t most, Error *error)
{
    while ((part.size = next_size(part.size, most)) > 0) {
        int32_t guessers = part.has_long ? MIN(part.size / GUESSER_ROWS_MIN, round->batch->limits.slots) : 0;
        Task task = {round, part, guessers, {part.size, .has_short = true, .has_long = part.has_long}};
        if (!run_task(&task, error))
            return false;
        Graph *graph = round->backend->capture(round->backend, run_task, &task, error);
        if (!graph)
            return error_prefix(error, "Cannot capture a graph for speculation (--disable-cuda-graph does without)");
        array_push(&round->graphs, (RoundGraph){part, graph});
    }
    return true;
}

bool round_capture(Round *round, const Layout *layout, int32_t depth, Error *error)
{
    const BatchLimits *limits = &round->batch->limits;
    int32_t most_guessers = MIN(MIN(layout->decode_rows, layout->mixed_rows / GUESSER_ROWS_MIN),
                                MIN(limits->slots, MIN(limits->rows, limits->logit_rows) / round->table->branches));
    for (int32_t level = 0; level < count_levels(round, depth); level++)
        if (!capture_sizes(round, (RoundPart){.level = level}, most_guessers, error))
            return false;
    return capture_sizes(round, (RoundPart){LEVEL_SETTLING, .size = 1, .has_long = true}, layout->mixed_rows, error) &&
           (!round->drafter || capture_sizes(round, (RoundPart){.level = LEVEL_SETTLING}, layout->decode_rows, error));
}

void round_release(Round *round)
{
    free(round->pools.items);
    free(round->graphs.items);
}

/* Running */

/* The graphs of a part ascend in size. */
static bool queue(const Task *task, Error *error)
{
    const Round *round = task->round;
    for (size_t i = 0; i < round->graphs.count; i++) {
        RoundPart part = round->graphs.items[i].part;
        if (part.level == task->part.level && part.has_long == task->part.has_long && part.size >= task->part.size)
            return round->backend->replay(round->backend, round->graphs.items[i].graph, error);
    }
    return run_task(task, error);
}

bool round_guess(const Round *round, const Guesser *guessers, int32_t count, Error *error)
{
    for (int32_t level = 0; level < count_levels(round, guessers[0].depth); level++) {
        while (guessers[count - 1].depth <= level)
            count--;
        if (!queue(&(Task){round, .part = {level, .size = count}}, error))
            return false;
    }
    return true;
}

bool round_settle(const Round *round, int32_t guesser_count, Shape shape, Error *error)
{
    int32_t rows = round->drafter ? shape.rows : guesser_count * GUESSER_ROWS_MIN;
    return queue(&(Task){round, {LEVEL_SETTLING, rows, shape.has_long}, guesser_count, shape}, error);
}
