#include "tp_worker/speculate/round.h"

#include "common/arithmetic.h"

enum {
    SIZE_STRIDE = 64, /* graphs double in size up to this, and then grow by it */
};

typedef struct {
    const Round *round;
    int32_t depth;
    int32_t level_guessers[GUESS_NODES_MAX];
} Guessing;

typedef struct {
    const Round *round;
    int32_t guesser_count;
    Shape shape;
} Settling;

static bool run_stage(const Round *round, GuessOp stage, int32_t guesser_count, Error *error)
{
    stage.table = round->table;
    return round->backend->run(round->backend, (OpList){&(Op){OP_GUESS, "guess", .guess = stage}, 1},
                               &(Launch){.batch = round->batch, .shape.rows = guesser_count}, error);
}

static bool guess(const void *context, Error *error)
{
    const Guessing *guessing = context;
    const Round *round = guessing->round;
    if (!round->drafter)
        return run_stage(round, (GuessOp){.stage = GUESS_LOOK_UP}, guessing->level_guessers[0], error);
    for (int32_t level = 0; level < guessing->depth; level++)
        if (!drafter_guess_level(round->drafter, level, guessing->level_guessers[level], error))
            return false;
    return true;
}

static bool settle(const void *context, Error *error)
{
    const Settling *settling = context;
    const Round *round = settling->round;
    int32_t count = settling->guesser_count;
    GuessOp close_gaps = {GUESS_MOVE_KV, .pools = round->pools.items, .pool_count = (int32_t)round->pools.count,
                          .columns = round->entry_values};
    return (count == 0 || run_stage(round, (GuessOp){.stage = GUESS_ACCEPT}, count, error)) &&
           (count == 0 || round->table->branches == 1 || run_stage(round, close_gaps, count, error)) &&
           (!round->drafter || drafter_catch_up(round->drafter, settling->shape, error));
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

static bool capture(Round *round, RoundGraph kind, Script script, const void *context, Error *error)
{
    kind.graph = round->backend->capture(round->backend, script, context, error);
    if (!kind.graph)
        return error_prefix(error, "Cannot capture a graph for speculation (--disable-cuda-graph does without)");
    array_push(&round->graphs, kind);
    return true;
}

/* Each size is first run once: libraries set themselves up on first use, which they cannot do during a capture. */
static bool capture_guessing(Round *round, int32_t size, int32_t depth, Error *error)
{
    Guessing guessing = {round, .depth = depth};
    for (int32_t level = 0; level < depth; level++)
        guessing.level_guessers[level] = size;
    if (!guess(&guessing, error))
        return false;
    for (guessing.depth = round->drafter ? 1 : depth; guessing.depth <= depth; guessing.depth++)
        if (!capture(round, (RoundGraph){guessing.depth, .size = size}, guess, &guessing, error))
            return false;
    return true;
}

/* A guesser has at least two rows. */
static bool capture_settling(Round *round, int32_t most_rows, bool has_long, Error *error)
{
    for (int32_t rows = has_long; (rows = next_size(rows, most_rows)) > 0;) {
        Settling settling = {round, has_long ? MIN(rows / 2, round->batch->limits.slots) : 0,
                             .shape = {rows, .has_short = true, .has_long = has_long}};
        if (!settle(&settling, error) ||
            !capture(round, (RoundGraph){.size = rows, .has_long = has_long}, settle, &settling, error))
            return false;
    }
    return true;
}

bool round_capture(Round *round, const Layout *layout, int32_t depth, Error *error)
{
    const BatchLimits *limits = &round->batch->limits;
    int32_t most_guessers = MIN(MIN(layout->decode_rows, layout->mixed_rows / 2),
                                MIN(limits->slots, MIN(limits->rows, limits->logit_rows) / round->table->branches));
    for (int32_t size = 0; (size = next_size(size, most_guessers)) > 0;)
        if (!capture_guessing(round, size, depth, error))
            return false;
    return capture_settling(round, layout->mixed_rows, true, error) &&
           (!round->drafter || capture_settling(round, layout->decode_rows, false, error));
}

void round_release(Round *round)
{
    free(round->pools.items);
    free(round->graphs.items);
}

/* Running */

/* The graphs of a kind ascend in size, and then in depth. */
static bool queue(const Round *round, RoundGraph wanted, Script script, const void *context, Error *error)
{
    for (size_t i = 0; i < round->graphs.count; i++) {
        const RoundGraph *captured = &round->graphs.items[i];
        if ((captured->depth > 0) == (wanted.depth > 0) && captured->has_long == wanted.has_long &&
            captured->size >= wanted.size && captured->depth >= wanted.depth)
            return round->backend->replay(round->backend, captured->graph, error);
    }
    return script(context, error);
}

bool round_guess(const Round *round, const Guesser *guessers, int32_t count, Error *error)
{
    Guessing guessing = {round, .depth = guessers[0].depth};
    for (const Guesser *guesser = guessers; guesser < guessers + count; guesser++)
        for (int32_t level = 0; level < guesser->depth; level++)
            guessing.level_guessers[level]++;
    return queue(round, (RoundGraph){guessing.depth, .size = count}, guess, &guessing, error);
}

bool round_settle(const Round *round, int32_t guesser_count, Shape shape, Error *error)
{
    return queue(round, (RoundGraph){.size = shape.rows, .has_long = shape.has_long}, settle,
                 &(Settling){round, guesser_count, shape}, error);
}
