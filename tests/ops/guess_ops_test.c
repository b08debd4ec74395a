/* A round of speculation without a model: looking up, placing, attending in a tree, accepting and closing gaps. The
 * stages that drive a draft model are checked in tests/models/test_drafts.py. */
#include <string.h>

#include "tests/ops/step.h"

enum {
    ROWS = 192,
    SLOTS = 2,
    PAGES_PER_SLOT = 3,
    NODES = 7,
    ITEMS = 2,
    PROMPT_TOKENS = 125, /* so that the tree crosses into another page, and another block of every kernel */
    HEADS = 4,
    KV_HEADS = 2,
    WIDTH = 64,
    LATENT = 512,
    KEY_WIDTH = 128,
};

/* The path 0, 2, 4, 6 is the one accepted. */
static const GuessNode TREE[NODES] = {{9, -1}, {11, 0}, {12, 0}, {13, 1}, {14, 2}, {15, 2}, {16, 4}};

typedef struct {
    Rig *rig;
    GuessTable table;
    Op ops[4];
    Array *in, *angles, *out, *kv;
} Round;

static void add_attention(Round *round, bool is_latent)
{
    Rig *rig = round->rig;
    int32_t page_tokens = rig_page_tokens(rig, 64), pages = 1 + SLOTS * PAGES_PER_SLOT;
    AttentionSpec spec = {HEADS, is_latent ? 1 : KV_HEADS, WIDTH, .scale = 0.125F, .kv_dtype = rig->dtype};
    if (is_latent)
        spec.latent = (LatentSpec){LATENT, KEY_WIDTH, KEY_WIDTH};
    int32_t in_width = is_latent ? HEADS * (KEY_WIDTH + WIDTH) + LATENT + WIDTH : (HEADS + 2 * KV_HEADS) * WIDTH;
    round->in = rig_array(rig, rig->activation_dtype, ROWS, in_width);
    round->angles = rig_array(rig, DTYPE_F32, ROWS, WIDTH);
    round->out = rig_array(rig, rig->activation_dtype, ROWS, HEADS * (is_latent ? KEY_WIDTH : WIDTH));
    round->kv = rig_array(rig, rig->dtype, pages, page_tokens * (is_latent ? LATENT + WIDTH : 2 * KV_HEADS * WIDTH));
    Array *norm = rig_array(rig, rig->dtype, 1, is_latent ? LATENT : WIDTH);
    Array *expansion = rig_array(rig, rig->dtype, HEADS * 2 * KEY_WIDTH, LATENT);

    const Tensor *in = tensor_of(round->in), *angles = tensor_of(round->angles), *kv = tensor_of(round->kv);
    round->ops[2] = (Op){OP_PLAN_ATTENTION, "plan", .plan_attention = spec};
    round->ops[3] = is_latent ? (Op){OP_LATENT_ATTENTION, "attend",
                                     .latent_attention = {spec, in, in, tensor_of(norm), 1e-6F, tensor_of(expansion),
                                                          angles, kv, .out = tensor_of(round->out)}}
                              : (Op){OP_ATTENTION, "attend",
                                     .attention = {spec, in, tensor_of(norm), tensor_of(norm), 1e-6F, angles, kv,
                                                   .out = tensor_of(round->out)}};
    rig_prepare(rig, (OpList){round->ops, COUNT_OF(round->ops)}, (OpList){0},
                (BatchLimits){ROWS, SLOTS, NODES, page_tokens, .pages_per_slot = PAGES_PER_SLOT}, pages);
    array_fill(rig, norm, 1, 0.25F);
    array_fill(rig, expansion, 0, 0.04F);
}

static void *sent(Rig *rig, const void *values, size_t bytes)
{
    void *device = rig_allocate(rig, bytes);
    rig_write(rig, device, values, bytes);
    return device;
}

/* Slot 1 is the one that guesses. */
static void open_round(Round *round, const Device *device, bool is_latent)
{
    Rig *rig = rig_open(device, (BackendConfig){.dtype = DTYPE_F16}, is_latent ? "latent" : "grouped");
    *round = (Round){rig, .table = {NODES, .branches = 2, .match_tokens_max = 3}};
    round->ops[0] = (Op){.kind = OP_BEGIN_STEP, .label = "begin"};
    round->ops[1] = (Op){OP_GUESS, "place", .guess = {GUESS_PLACE, .table = &round->table}};
    add_attention(round, is_latent);
    rig->batch.row_path = rig_allocate(rig, ROWS * sizeof(uint64_t));
    /* What follows the one guesser is no guesser, though the stages are launched on it. */
    const struct {
        GuessInput counts;
        Guesser guessers[ITEMS];
    } input = {{.guessers = 1}, {{.slot = 1, .depth = 3, .node_count = NODES}, {.slot = INT32_MAX, .depth = 3}}};
    round->table.input = sent(rig, &input, sizeof input);
    round->table.slot_guesser = sent(rig, (int32_t[SLOTS]){0}, sizeof(int32_t[SLOTS]));
    round->table.trees = sent(rig, &(GuessTree){.root_position = PROMPT_TOKENS}, sizeof(GuessTree));
    round->table.nodes = sent(rig, TREE, sizeof TREE);
    array_randomize(rig, round->in, 0, 1);
    array_randomize(rig, round->angles, 0, 0.7F);
}

static void send_rows(Rig *rig, const Array *array, const int32_t *sources, int32_t count)
{
    size_t width = (size_t)array->tensor.columns;
    Array chosen = *array;
    chosen.given = NEW_ARRAY(float, ROWS *width);
    for (size_t row = 0; row < (size_t)count; row++)
        memcpy(chosen.given + row * width, array->given + (sources ? (size_t)sources[row] : row) * width,
               width * sizeof(float));
    array_send(rig, &chosen, count, count);
    free(chosen.given);
}

/* Row i has the inputs numbered sources[i], or else i. Returns the last row's output. */
static const float *run_rows(Round *round, int32_t slot, int32_t position, const int32_t *tokens,
                             const int32_t *sources, int32_t count)
{
    Rig *rig = round->rig;
    Step step = {0};
    step_assign_pages(&step, slot, 1 + slot * PAGES_PER_SLOT, PAGES_PER_SLOT);
    step_add(&step, slot, position, tokens, count);
    Launch launch = {&rig->batch, .shape = step_send(rig, &step)};
    send_rows(rig, round->in, sources, count);
    send_rows(rig, round->angles, sources, count);
    rig_run(rig, (OpList){round->ops, COUNT_OF(round->ops)}, &launch, NULL);
    array_fetch(rig, round->out, count);
    return round->out->found + (size_t)(count - 1) * round->out->tensor.columns;
}

static void run_stage(Round *round, GuessOp stage)
{
    stage.table = &round->table;
    rig_run(round->rig, (OpList){&(Op){OP_GUESS, "stage", .guess = stage}, 1},
            &(Launch){&round->rig->batch, .shape.rows = ITEMS}, NULL);
}

static void test_looking_up_copies_the_longest_and_latest_match(void **state)
{
    static const struct {
        int32_t history[12], last, chain[NODES - 1];
    } CASES[] = {
        {{1, 2, 3, 4, 5, 6, 7, 8, 3, 9, 1, 2}, 3, {4, 5, 6, 7, 8, 3}},
        {{5, 1, 2, 3, 4, 1, 2, 3, 6, 5, 1, 2}, 3, {6, 5, 1, 2, 3, 6}}, /* the earlier is longer, but past the limit */
        {{1, 2, 3, 4, 5, 6, 7, 8, 9, 1, 2, 3}, 10, {10, 10, 10, 10, 10, 10}},
    };
    Round round;
    open_round(&round, *state, false);
    for (size_t i = 0; i < COUNT_OF(CASES); i++) {
        rig_situation(round.rig, "history %zu", i);
        rig_write(round.rig, round.table.slot_guesser, (int32_t[SLOTS]){0}, sizeof(int32_t[SLOTS]));
        run_rows(&round, 1, 0, CASES[i].history, NULL, COUNT_OF(CASES[i].history));
        rig_write(round.rig, round.rig->batch.slot_token + 1, &CASES[i].last, sizeof(int32_t));
        run_stage(&round, (GuessOp){.stage = GUESS_LOOK_UP});
        GuessNode nodes[NODES];
        rig_read(round.rig, nodes, round.table.nodes, sizeof nodes);
        for (int32_t node = 0; node < NODES; node++) {
            assert_int_equal(nodes[node].token, node ? CASES[i].chain[node - 1] : CASES[i].last);
            assert_int_equal(nodes[node].parent, node - 1);
        }
    }
    assert_int_equal(rig_close(round.rig), 0);
}

static void expect_row(Round *round, size_t row, const float *found, const float *expected)
{
    for (int32_t column = 0; column < round->out->tensor.columns; column++)
        expect_close(round->rig, "attention", row, column, found[column], expected[column],
                     round->rig->device->is_cuda ? 0.02 : 0);
}

/* Slot 0 runs each node's path as a plain sequence. */
static void check_paths(Round *round, const float *tree_out)
{
    for (int32_t node = 0; node < NODES; node++) {
        int32_t sources[NODES], first = NODES;
        for (int32_t above = node; above >= 0; above = TREE[above].parent)
            sources[--first] = PROMPT_TOKENS + above;
        expect_row(round, node, tree_out + (size_t)node * round->out->tensor.columns,
                   run_rows(round, 0, PROMPT_TOKENS, NULL, sources + first, NODES - first));
    }
}

static void accept_last_path(Round *round, bool is_latent)
{
    Rig *rig = round->rig;
    static const LogitResult DRAWN[NODES] = {{.token = 12}, {.token = 13}, {.token = 14}, {.token = 1},
                                             {.token = 16}, {.token = 2},  {.token = 3}};
    round->table.drawn = sent(rig, DRAWN, sizeof DRAWN);
    run_stage(round, (GuessOp){.stage = GUESS_ACCEPT});
    run_stage(round, (GuessOp){GUESS_MOVE_KV, .pools = (const Tensor *[]){tensor_of(round->kv)}, .pool_count = 1,
                               .columns = is_latent ? LATENT + WIDTH : WIDTH});
    int32_t token, tokens[4];
    rig_read(rig, &token, rig->batch.slot_token + 1, sizeof token);
    int32_t first_index = (1 + PAGES_PER_SLOT) * rig->batch.limits.page_tokens;
    rig_read(rig, tokens, rig->batch.kv_tokens + first_index + PROMPT_TOKENS, sizeof tokens);
    assert_int_equal(token, 3);
    assert_memory_equal(tokens, ((int32_t[]){9, 12, 14, 16}), sizeof tokens);
}

static void test_a_tree_is_its_paths(void **state)
{
    for (int is_latent = 0; is_latent < 2; is_latent++) {
        Round round;
        open_round(&round, *state, is_latent);
        size_t row_bytes = round.out->tensor.columns * sizeof(float);
        for (int32_t slot = 0; slot < SLOTS; slot++)
            run_rows(&round, slot, 0, NULL, NULL, PROMPT_TOKENS);

        rig_situation(round.rig, "the tree");
        int32_t sources[NODES + 1];
        for (int32_t i = 0; i <= NODES; i++)
            sources[i] = PROMPT_TOKENS + i;
        rig_write(round.rig, round.table.slot_guesser, (int32_t[SLOTS]){0, 1}, sizeof(int32_t[SLOTS]));
        run_rows(&round, 1, FROM_SLOT, NULL, sources, NODES);
        float *kept = memory_copy(round.out->found, NODES * row_bytes);
        check_paths(&round, kept);

        rig_situation(round.rig, "the row after the accepted path");
        accept_last_path(&round, is_latent);
        memcpy(kept, run_rows(&round, 1, FROM_SLOT, NULL, sources + NODES, 1), row_bytes);
        expect_row(&round, 0, kept, run_rows(&round, 0, FROM_SLOT, NULL, sources + NODES, 1));
        free(kept);
        assert_int_equal(rig_close(round.rig), 0);
    }
}

int main(int argc, char **argv)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(test_looking_up_copies_the_longest_and_latest_match),
        cmocka_unit_test(test_a_tree_is_its_paths),
    };
    return run_op_tests(argc, argv, tests, COUNT_OF(tests));
}
