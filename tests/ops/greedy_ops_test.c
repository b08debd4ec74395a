/* An output layer and OP_SAMPLE in a greedy pass, where a backend need not store the logits. */
#include <string.h>

#include "tests/ops/rig.h"

enum {
    WIDTH = 512,
    ROWS = 300,
    VOCABULARY = 2003,
    PADDED_VOCABULARY = 2008,
    FAILING_ROW = 5,
    GIVEN_ROW = 6,
    GIVEN_TOKEN = 77,
};

static const int32_t row_counts[] = {ROWS, 1, 8, 9, 128, 129};

typedef struct {
    Rig *rig;
    Array *in, *weight;
    Op ops[2];
    LogitRow rows[ROWS];
    LogitPass pass;
} Head;

/* Tokens are spread over the vocabulary, and row 0 has its last. */
static int32_t planted_token(int32_t row, int32_t copy)
{
    return VOCABULARY - 1 - (2 * row + copy) * 661 % VOCABULARY;
}

static void plant(const Head *head, int32_t token, int32_t row, float scale)
{
    for (size_t i = 0; i < WIDTH; i++)
        head->weight->given[(size_t)token * WIDTH + i] = scale * head->in->given[(size_t)row * WIDTH + i];
}

/* A row's own input is by far its best weight. Odd rows find it twice, and the padding is better still for the first.
 */
static void open_head(Head *head, const Device *device, DType dtype)
{
    Rig *rig = head->rig = rig_open(device, (BackendConfig){.dtype = dtype}, "greedy in %s", dtype_name(dtype));
    head->in = rig_array(rig, rig->activation_dtype, ROWS, WIDTH);
    head->weight = rig_array(rig, dtype, PADDED_VOCABULARY, WIDTH);
    const Tensor *logits = tensor_of(rig_array(rig, DTYPE_F32, ROWS, PADDED_VOCABULARY));
    LinearOp product = {
        {.values = tensor_of(head->in)}, tensor_of(head->weight), .out = logits, .vocabulary_size = VOCABULARY};
    head->ops[0] = (Op){OP_LINEAR, "lm_head", .linear = product};
    head->ops[1] = (Op){OP_SAMPLE, "sample", .sample = {logits, VOCABULARY}};
    rig_prepare(rig, (OpList){0}, (OpList){head->ops, COUNT_OF(head->ops)},
                (BatchLimits){ROWS, ROWS, ROWS, rig_page_tokens(rig, 16), .pages_per_slot = 1}, 1);

    array_randomize(rig, head->weight, 0, 1);
    memcpy(head->in->given, head->weight->given, sizeof(float[ROWS][WIDTH]));
    array_randomize(rig, head->weight, 0, 0.5F);
    for (int32_t row = 0; row < ROWS; row++) {
        for (int32_t copy = 0; copy <= row % 2; copy++)
            plant(head, planted_token(row, copy), row, 1);
        if (VOCABULARY + row < PADDED_VOCABULARY)
            plant(head, VOCABULARY + row, row, 2);
        head->rows[row] = (LogitRow){row,        ROWS - 1 - row,          row == GIVEN_ROW ? GIVEN_TOKEN : TOKEN_DRAW,
                                     .top_p = 1, .repetition_penalty = 1, .mask = -1};
    }
    array_send(rig, head->weight, PADDED_VOCABULARY, PADDED_VOCABULARY);
    head->in->given[(size_t)FAILING_ROW * WIDTH] = NAN;
    head->pass = (LogitPass){.is_greedy = true,
                             .rows = rig_allocate(rig, sizeof head->rows),
                             .results = rig_allocate(rig, ROWS * sizeof(LogitResult))};
    rig_write(rig, head->pass.rows, head->rows, sizeof head->rows);
}

static int32_t expected_token(int32_t row, int32_t source)
{
    if (row == GIVEN_ROW)
        return GIVEN_TOKEN;
    return source == FAILING_ROW ? TOKEN_FAILED : MIN(planted_token(source, 0), planted_token(source, source % 2));
}

/* Row i has the input numbered i + shift, so a best token that was left over from another pass would show. */
static void check_pass(Head *head, int32_t rows, int32_t shift)
{
    Rig *rig = head->rig;
    rig_situation(rig, "%d rows", rows);
    Array shifted = *head->in;
    shifted.given += (size_t)shift * WIDTH;
    array_send(rig, &shifted, rows, rows);
    head->pass.row_count = rows;
    rig_run(rig, (OpList){head->ops, COUNT_OF(head->ops)},
            &(Launch){&rig->batch, {.rows = rows}, .logits = &head->pass}, NULL);

    LogitResult results[ROWS];
    int32_t slot_tokens[ROWS];
    rig_read(rig, results, head->pass.results, rows * sizeof *results);
    rig_read(rig, slot_tokens, rig->batch.slot_token, sizeof slot_tokens);
    for (int32_t row = 0; row < rows; row++) {
        int32_t expected = expected_token(row, row + shift);
        expect_close(rig, "the token", row, 0, results[row].token, expected, 0);
        if (row != GIVEN_ROW)
            expect_close(rig, "the slot's token", row, 0, slot_tokens[head->rows[row].slot], MAX(expected, 0), 0);
    }
}

static void test_the_best_token_is_drawn(void **state)
{
    static const DType dtypes[] = {DTYPE_BF16, DTYPE_F16, DTYPE_F32};
    for (size_t i = 0; i < COUNT_OF(dtypes); i++) {
        Head head;
        open_head(&head, *state, dtypes[i]);
        for (size_t pass = 0; pass < COUNT_OF(row_counts); pass++)
            check_pass(&head, row_counts[pass], (int32_t)pass);
        assert_int_equal(rig_close(head.rig), 0);
    }
}

int main(int argc, char **argv)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(test_the_best_token_is_drawn),
    };
    return run_op_tests(argc, argv, tests, COUNT_OF(tests));
}
