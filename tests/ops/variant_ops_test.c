/* OP_POINTWISE, OP_BLOCK_MASK and OP_INDEX_TOKENS. */
#include <math.h>

#include "tests/ops/reference.h"
#include "tests/ops/scenarios.h"

static double expected_value(Pointwise function, double x, double up)
{
    double constant = function.constant, gate = fmin(x, constant);
    switch (function.kind) {
    case POINTWISE_SCALE:
        return x * constant;
    case POINTWISE_SOFT_CAP:
        return constant * tanh(x / constant);
    case POINTWISE_GEGLU:
        return x / 2 * (1 + tanh(sqrt(2 / M_PI) * (x + 0.044715 * x * x * x))) * up;
    default:
        return gate / (1 + exp(-1.702 * gate)) * (fmax(fmin(up, constant), -constant) + 1);
    }
}

static int run_pointwise(const Device *device, DType dtype, Pointwise function, int32_t width)
{
    enum {
        ROWS = 3
    };
    Rig *rig = rig_open(device, (BackendConfig){.dtype = dtype}, "function %d, %d wide", function.kind, width);
    bool is_gated = function.kind == POINTWISE_GEGLU || function.kind == POINTWISE_CLAMPED_SWIGLU;
    Array *in = rig_array(rig, rig->activation_dtype, ROWS, is_gated ? 2 * width : width);
    Array *out = is_gated ? rig_array(rig, rig->activation_dtype, ROWS, width) : in;
    OpList ops = {&(Op){OP_POINTWISE, "pointwise", .pointwise = {function, tensor_of(in), tensor_of(out)}}, 1};
    rig_prepare(rig, ops, (OpList){0}, (BatchLimits){ROWS, 1, 1, rig_page_tokens(rig, 16), .pages_per_slot = 1}, 2);
    array_fill(rig, in, 0, 6);
    rig_run(rig, ops, &(Launch){&rig->batch, .shape.rows = ROWS}, NULL);
    array_fetch(rig, out, ROWS);
    for (size_t i = 0; i < (size_t)ROWS * width; i++) {
        const float *x = in->given + i / width * in->tensor.columns + i % width;
        double expected = expected_value(function, *x, x[in->tensor.columns - width]);
        double error = 0x1p-20 * (fabs(expected) + fmax(function.constant, 8));
        expect_close(rig, "the value", i / width, i % width, out->found[i], expected,
                     error + storing_error(expected, out->tensor.dtype));
    }
    return rig_close(rig);
}

static void test_pointwise_functions(void **state)
{
    static const Pointwise functions[] = {
        {POINTWISE_SCALE, 48}, {POINTWISE_SOFT_CAP, 5}, {POINTWISE_GEGLU, 0}, {POINTWISE_CLAMPED_SWIGLU, 7}};
    for (size_t i = 0; i < COUNT_OF(functions); i++)
        assert_int_equal(run_pointwise(*state, DTYPE_BF16, functions[i], 4104) +
                             run_pointwise(*state, DTYPE_F32, functions[i], 24),
                         0);
}

/* Block masks */

enum {
    MARKER = 7,
    MASK_TOKENS = 256,
    MASK_SLOTS = 3,
};

static int32_t token_at(int32_t slot, int32_t position)
{
    return sampling_mix((uint64_t)slot * MASK_TOKENS + position) % (5 + 20 * slot) == 0 ? MARKER : 1;
}

static bool should_see(MaskRule rule, const SequenceInput *sequence, int32_t query, int32_t key)
{
    int32_t before_query = 0, before_key = 0;
    for (int32_t position = 0; position < MASK_TOKENS; position++) {
        before_query += position < query && token_at(sequence->slot, position) == MARKER;
        before_key += position < key && token_at(sequence->slot, position) == MARKER;
    }
    if (key <= query)
        return rule != MASK_DOCUMENT || before_key == before_query;
    if (sequence->first_position > 0 || key >= sequence->row_count || rule == MASK_DOCUMENT)
        return false;
    return rule == MASK_PREFIX_LM ? before_key == 0 : before_key == before_query && before_key % 2 == 1;
}

static void check_mask(Rig *rig, const BlockMaskOp *op, const SequenceInput *sequence)
{
    for (int32_t row = 0; row < sequence->row_count; row++) {
        uint64_t words[MASK_TOKENS / MASK_WORD_TOKENS];
        rig_read(rig, words, (char *)op->out->data + (sequence->first_row + row) * sizeof words, sizeof words);
        for (int32_t key = 0; key < ROUND_UP(sequence->first_position + sequence->row_count, MASK_WORD_TOKENS); key++)
            expect_close(rig, "the bit", sequence->first_row + row, key,
                         (double)(words[key / MASK_WORD_TOKENS] >> key % MASK_WORD_TOKENS & 1),
                         should_see(op->rule, sequence, sequence->first_position + row, key), 0);
    }
}

static int run_block_mask(const Device *device, MaskRule rule)
{
    /* The rows of each slot in each step, short sequences first. */
    static const int32_t steps[][MASK_SLOTS] = {{1, 64, 131}, {1, 1, 40}, {1, 33, 2}};
    Rig *rig = rig_open(device, (BackendConfig){.dtype = DTYPE_BF16}, "rule %d", rule);
    int32_t page_tokens = rig_page_tokens(rig, 8), slot_pages = MASK_TOKENS / page_tokens;
    int32_t page_count = 1 + MASK_SLOTS * slot_pages, lengths[MASK_SLOTS] = {0};
    Array *segments = rig_array(rig, DTYPE_F32, page_count, page_tokens);
    Array *out = rig_array(rig, DTYPE_F32, MASK_TOKENS, 2 * MASK_TOKENS / MASK_WORD_TOKENS);
    Op items[] = {{.kind = OP_BEGIN_STEP, .label = "begin"},
                  {OP_BLOCK_MASK, "mask", .block_mask = {rule, MARKER, tensor_of(segments), tensor_of(out)}}};
    OpList ops = {items, COUNT_OF(items)};
    rig_prepare(rig, ops, (OpList){0},
                (BatchLimits){MASK_TOKENS, MASK_SLOTS, 1, page_tokens, .pages_per_slot = slot_pages}, page_count);
    for (size_t number = 0; number < COUNT_OF(steps); number++) {
        rig_situation(rig, "step %zu", number);
        Step step = {0};
        SequenceInput sequences[MASK_SLOTS];
        for (int32_t slot = 0; slot < MASK_SLOTS; slot++) {
            int32_t tokens[MASK_TOKENS];
            for (int32_t i = 0; i < steps[number][slot]; i++)
                tokens[i] = token_at(slot, lengths[slot] + i);
            step_assign_pages(&step, slot, page_count - (slot + 1) * slot_pages, slot_pages);
            step_add(&step, slot, lengths[slot], tokens, steps[number][slot]);
            sequences[slot] = step.sequences.items[slot];
            lengths[slot] += steps[number][slot];
        }
        Launch launch = {&rig->batch, .shape = step_send(rig, &step)};
        launch.shape.rows += 2;
        rig_run(rig, ops, &launch, number == 1 ? rig_capture(rig, ops, &launch) : NULL);
        for (int32_t slot = 0; slot < MASK_SLOTS; slot++)
            check_mask(rig, &items[1].block_mask, &sequences[slot]);
    }
    return rig_close(rig);
}

static void test_block_masks_follow_their_rules(void **state)
{
    assert_int_equal(run_block_mask(*state, MASK_DOCUMENT), 0);
    assert_int_equal(run_block_mask(*state, MASK_PREFIX_LM), 0);
    assert_int_equal(run_block_mask(*state, MASK_SPANS), 0);
}

/* The indexer */

enum {
    INDEX_WIDTH_MAX = 128,
};

typedef struct {
    DType dtype;
    int32_t heads, width, rotated_width, chosen_count;
    bool ties; /* all heads weigh nothing */
} IndexerModel;

typedef struct {
    const IndexerModel *model;
    Pool pool;
    Array *queries, *keys, *weights, *norm, *bias, *angles, *out;
} Indexer;

static const float INDEX_EPSILON = 0.25f;

static void check_key(const Indexer *indexer, size_t row)
{
    const Pool *pool = &indexer->pool;
    int32_t width = indexer->model->width, rotated_width = indexer->model->rotated_width;
    double key[INDEX_WIDTH_MAX], mean = 0;
    reference_widen(key, indexer->keys->given + row * width, width);
    for (int32_t i = 0; i < width; i++)
        mean += key[i] / width;
    for (int32_t i = 0; i < width; i++)
        key[i] -= mean;
    reference_norm(key, indexer->norm->given, INDEX_EPSILON, width);
    for (int32_t i = 0; i < width; i++)
        key[i] += indexer->bias->given[i];
    reference_rotate(key, indexer->angles->given + row * rotated_width, rotated_width);
    const float *found = pool->kv->found + pool_offset(pool, pool->row_slot[row], pool->row_position[row], 0);
    for (int32_t i = 0; i < width; i++)
        expect_close(pool->rig, "the key", row, i, found[i], key[i], 0x1p-17 + storing_error(key[i], pool->rig->dtype));
}

/* Against the device's own keys. The spread is that of the errors from rounding the rotated queries. */
static void score_tokens(const Indexer *indexer, size_t row, Dot *scores)
{
    const IndexerModel *model = indexer->model;
    const Pool *pool = &indexer->pool;
    for (int32_t head = 0; head < model->heads; head++) {
        double query[INDEX_WIDTH_MAX], weight = indexer->weights->given[row * model->heads + head];
        reference_widen(query, indexer->queries->given + (row * model->heads + head) * model->width, model->width);
        reference_rotate(query, indexer->angles->given + row * model->rotated_width, model->rotated_width);
        for (int32_t token = 0; token <= pool->row_position[row]; token++) {
            Dot product =
                reference_dot(query, pool->kv->found + pool_offset(pool, pool->row_slot[row], token, 0), model->width);
            scores[token].sum += weight * fmax(product.sum, 0);
            scores[token].spread = hypot(scores[token].spread, weight * product.spread);
        }
    }
}

/* The choice must be in order, and leave out no token that is clearly better than one that it has. */
static void check_choice(const Indexer *indexer, size_t row)
{
    const Pool *pool = &indexer->pool;
    Rig *rig = pool->rig;
    int32_t length = pool->row_position[row] + 1, count = MIN(length, indexer->model->chosen_count), next = 0;
    int32_t chosen[LENGTH_MAX];
    rig_read(rig, chosen, (char *)indexer->out->tensor.data + row * tensor_row_bytes(&indexer->out->tensor),
             count * sizeof *chosen);
    Dot *scores = NEW_ARRAY(Dot, length);
    score_tokens(indexer, row, scores);
    double rounding = 3 * rounding_of(rig->activation_dtype) + 0x1p-19, worst_kept = INFINITY, best_left = -INFINITY;
    for (int32_t token = 0; token < length; token++) {
        if (next < count && chosen[next] == pool_kv_index(pool, pool->row_slot[row], token)) {
            if (indexer->model->ties && token != next)
                rig_fail(rig, "row %zu breaks a tie for token %d, which is not among the earliest", row, token);
            next++;
            worst_kept = fmin(worst_kept, scores[token].sum + rounding * scores[token].spread);
        } else {
            best_left = fmax(best_left, scores[token].sum - rounding * scores[token].spread);
        }
    }
    if (next < count || best_left > worst_kept)
        rig_fail(rig, "row %zu has %d of %d tokens in order, and keeps a score of %g over %g", row, next, count,
                 worst_kept, best_left);
    free(scores);
}

static void run_index_scenario(Indexer *indexer, OpList ops, const Scenario *scenario)
{
    Pool *pool = &indexer->pool;
    Rig *rig = pool->rig;
    rig_situation(rig, "%s", scenario->name);
    Launch launch = {&rig->batch, .shape = captured_shape(pool_send_scenario(pool, scenario))};
    array_send(rig, indexer->queries, pool->rows, launch.shape.rows);
    array_send(rig, indexer->keys, pool->rows, launch.shape.rows);
    rig_run(rig, ops, &launch, rig_capture(rig, ops, &launch));
    array_fetch(rig, pool->kv, pool->pages_in_play);
    pool_check_old_kv(pool);
    for (int32_t row = 0; row < pool->rows; row++)
        check_key(indexer, row);
    for (int32_t row = pool->rows - 1; row >= 0; row -= 1 + pool->rows / 12)
        check_choice(indexer, row);
}

static int run_indexer(const Device *device, const IndexerModel *model)
{
    Rig *rig = rig_open(device, (BackendConfig){.dtype = model->dtype}, "%d heads of %d, choosing %d", model->heads,
                        model->width, model->chosen_count);
    Indexer indexer = {model,
                       .queries = rig_array(rig, rig->activation_dtype, ROWS_MAX, model->heads * model->width),
                       .keys = rig_array(rig, rig->activation_dtype, ROWS_MAX, model->width),
                       .weights = rig_array(rig, DTYPE_F32, ROWS_MAX, model->heads),
                       .norm = rig_array(rig, DTYPE_F32, 1, model->width),
                       .bias = rig_array(rig, DTYPE_F32, 1, model->width),
                       .angles = rig_array(rig, DTYPE_F32, ROWS_MAX, model->rotated_width),
                       .out = rig_array(rig, DTYPE_F32, ROWS_MAX, model->chosen_count)};
    pool_declare(&indexer.pool, rig, 16, 1, model->width, false);
    Op items[] = {{.kind = OP_BEGIN_STEP, .label = "begin"},
                  {OP_INDEX_TOKENS, "indexer",
                   .index_tokens = {tensor_of(indexer.queries), tensor_of(indexer.keys), tensor_of(indexer.weights),
                                    tensor_of(indexer.norm), tensor_of(indexer.bias), INDEX_EPSILON,
                                    tensor_of(indexer.angles), tensor_of(indexer.pool.kv), tensor_of(indexer.out)}}};
    OpList ops = {items, COUNT_OF(items)};
    pool_prepare(&indexer.pool, ops);
    array_randomize(rig, indexer.queries, 0, 1);
    array_randomize(rig, indexer.keys, 0.5f, 1);
    array_fill(rig, indexer.weights, 0, model->ties ? 0 : 1);
    array_fill(rig, indexer.norm, 1, 0.25f);
    array_fill(rig, indexer.bias, 0, 0.25f);
    array_fill(rig, indexer.angles, 0, 0.7f);
    for (const Scenario *scenario = scenarios; scenario < scenarios + scenario_count; scenario++)
        if (scenario->quick || (device->is_cuda && !device->quick))
            run_index_scenario(&indexer, ops, scenario);
    pool_release(&indexer.pool);
    return rig_close(rig);
}

static void test_the_indexer_chooses_the_best_tokens(void **state)
{
    /* A host takes too long over the later ones. */
    static const IndexerModel models[] = {
        {DTYPE_BF16, 8, 24, 16, 65, false},     {DTYPE_F32, 8, 8, 8, 33, true},
        {DTYPE_BF16, 64, 128, 64, 128, false},  {DTYPE_F16, 24, 128, 64, 1, false},
        {DTYPE_BF16, 64, 128, 64, 2048, false},
    };
    const Device *device = *state;
    for (size_t i = 0; i < (device->is_cuda ? COUNT_OF(models) : 2); i++)
        assert_int_equal(run_indexer(device, &models[i]), 0);
}

int main(int argc, char **argv)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(test_pointwise_functions),
        cmocka_unit_test(test_block_masks_follow_their_rules),
        cmocka_unit_test(test_the_indexer_chooses_the_best_tokens),
    };
    return run_op_tests(argc, argv, tests, COUNT_OF(tests));
}
