/* The ops of encoder_ops.h, against plain loops in double precision. */
#include <math.h>
#include <string.h>

#include "tests/ops/rig.h"

enum {
    ROWS = 300,
    REAL_ROWS = 290, /* the others are padding, and hold NaN */
    WIDTH = 328,
    HEADS = 3,
    SLOTS = 3,
    PAGES_PER_SLOT = 4,
    PAGE_TOKENS = 64,
    PAGES = 1 + SLOTS * PAGES_PER_SLOT,
    STRIDE = 4,
};

typedef struct {
    Rig *rig;
    IndexTable table;
    int32_t indices[ROWS][STRIDE];
} Case;

static Array *activation(const Case *c, int32_t columns)
{
    return rig_array(c->rig, c->rig->activation_dtype, ROWS, columns);
}

static void prepare(Case *c, const Op *op)
{
    BatchLimits limits = {.rows = ROWS, SLOTS, ROWS, PAGE_TOKENS, PAGES_PER_SLOT};
    rig_prepare(c->rig, (OpList){op, 1}, (OpList){0}, limits, PAGES);
    c->table = (IndexTable){rig_allocate(c->rig, sizeof c->indices), STRIDE};
}

static void send(const Case *c, Array *array, float mean, float deviation)
{
    array_randomize(c->rig, array, mean, deviation);
    array_send(c->rig, array, REAL_ROWS, ROWS);
}

static void run(Case *c, const Op *op, const LogitPass *pass)
{
    rig_write(c->rig, c->table.data, c->indices, sizeof c->indices);
    Launch launch = {&c->rig->batch, .shape = {.rows = pass ? pass->row_count : ROWS}, .logits = pass};
    rig_run(c->rig, (OpList){op, 1}, &launch, rig_capture(c->rig, (OpList){op, 1}, &launch));
}

static double given(const Array *array, size_t row, size_t column)
{
    return array->given[row * array->tensor.columns + column];
}

/* Allows for one rounding to the array's dtype and for f32 arithmetic, among terms of about `size`. */
static void expect(const Case *c, const Array *array, size_t row, size_t column, double expected, double size)
{
    DType dtype = array->tensor.dtype;
    double unit = dtype == DTYPE_BF16 ? 0x1p-8 : dtype == DTYPE_F16 ? 0x1p-11 : 0;
    expect_close(c->rig, "the result", row, column, array->found[row * array->tensor.columns + column], expected,
                 (unit + 4e-6) * (fabs(expected) + size));
}

static void for_each_dtype(void **state, int variants, void (*check)(Case *c, int variant))
{
    int failures = 0;
    for (DType dtype = DTYPE_F32; dtype <= DTYPE_BF16; dtype++) {
        for (int variant = 0; variant < variants; variant++) {
            Case c = {.rig = rig_open(*state, (BackendConfig){.dtype = dtype}, "variant %d", variant)};
            check(&c, variant);
            failures += rig_close(c.rig);
        }
    }
    assert_int_equal(failures, 0);
}

static void check_take_rows(Case *c, int variant)
{
    const int32_t count = 3;
    TakeMode mode = (TakeMode)(variant % 3);
    bool interleaves = variant >= 3;
    Array *from = rig_array(c->rig, interleaves ? c->rig->activation_dtype : c->rig->dtype, 50, WIDTH);
    Array *out = mode == TAKE_ADD ? rig_array(c->rig, DTYPE_F32, ROWS, count * WIDTH) : activation(c, count * WIDTH);
    Op op = {OP_TAKE_ROWS, "take", .take_rows = {tensor_of(from), {&c->table, 1}, interleaves, mode, tensor_of(out)}};
    prepare(c, &op);
    array_fill(c->rig, from, 0, 1);
    send(c, out, 0, 1);
    for (int32_t row = 0; row < ROWS; row++)
        for (int32_t i = 1; i <= count; i++)
            c->indices[row][i] = (int32_t)rig_random(c->rig, 52) - 1;
    run(c, &op, NULL);
    array_fetch(c->rig, out, REAL_ROWS);
    for (int32_t row = 0; row < REAL_ROWS; row++) {
        for (int32_t i = 0; i < count * WIDTH; i++) {
            int32_t part = i / WIDTH, column = interleaves ? i % WIDTH * count + part : i,
                    index = c->indices[row][1 + part];
            bool is_there = index >= 0 && index < 50, keeps = mode == TAKE_ADD || (mode == TAKE_OVERLAY && !is_there);
            expect(c, out, row, column,
                   (is_there ? given(from, index, i % WIDTH) : 0) + (keeps ? given(out, row, column) : 0), 0);
        }
    }
}

static void check_layer_norm(Case *c, int replaces)
{
    Array *residual = rig_array(c->rig, DTYPE_F32, ROWS, WIDTH), *out = activation(c, WIDTH);
    Array *weight = rig_array(c->rig, DTYPE_F32, 1, WIDTH), *bias = rig_array(c->rig, DTYPE_F32, 1, WIDTH);
    Op op = {OP_LAYER_NORM, "norm",
             .layer_norm = {tensor_of(residual), tensor_of(weight), tensor_of(bias), 0.25f, replaces, tensor_of(out)}};
    prepare(c, &op);
    array_fill(c->rig, weight, 1, 0.3f);
    array_fill(c->rig, bias, 0, 1);
    send(c, residual, 3, 2);
    run(c, &op, NULL);
    array_fetch(c->rig, out, REAL_ROWS);
    array_fetch(c->rig, residual, REAL_ROWS);
    for (int32_t row = 0; row < REAL_ROWS; row++) {
        double mean = 0, variance = 0;
        for (int32_t i = 0; i < WIDTH; i++)
            mean += given(residual, row, i) / WIDTH;
        for (int32_t i = 0; i < WIDTH; i++)
            variance += pow(given(residual, row, i) - mean, 2) / WIDTH;
        for (int32_t i = 0; i < WIDTH; i++) {
            double x = given(residual, row, i);
            double normed = (x - mean) / sqrt(variance + 0.25) * given(weight, 0, i) + given(bias, 0, i);
            expect(c, out, row, i, normed, 1);
            expect(c, residual, row, i, replaces ? normed : x, 1);
        }
    }
}

static void check_activate(Case *c, int function)
{
    Array *values = activation(c, WIDTH);
    Op op = {OP_ACTIVATE, "activate", .activate = {tensor_of(values), (Nonlinearity)function}};
    prepare(c, &op);
    send(c, values, 0, 4);
    run(c, &op, NULL);
    array_fetch(c->rig, values, REAL_ROWS);
    for (int32_t i = 0; i < REAL_ROWS * WIDTH; i++) {
        double x = values->given[i];
        double expected[] = {[NONLINEARITY_GELU] = x / 2 * (1 + erf(x / M_SQRT2)),
                             [NONLINEARITY_GELU_TANH] = x / 2 * (1 + tanh(sqrt(2 / M_PI) * (x + 0.044715 * x * x * x))),
                             [NONLINEARITY_TANH] = tanh(x)};
        expect(c, values, i / WIDTH, i % WIDTH, expected[function], 0.2);
    }
}

static void check_axis_angles(Case *c, int time_pairs)
{
    const int32_t pairs = 72;
    Array *frequencies = rig_array(c->rig, DTYPE_F32, 1, pairs), *out = rig_array(c->rig, DTYPE_F32, ROWS, 2 * pairs);
    Op op = {OP_AXIS_ANGLES, "angles",
             .axis_angles = {
                 tensor_of(frequencies), {time_pairs, 30, 42 - time_pairs}, {&c->table, 1}, 1.5f, tensor_of(out)}};
    prepare(c, &op);
    array_fill(c->rig, frequencies, 0.5f, 0.1f);
    for (int32_t i = 0; i < ROWS * STRIDE; i++)
        c->indices[i / STRIDE][i % STRIDE] = (int32_t)rig_random(c->rig, 30000);
    run(c, &op, NULL);
    array_fetch(c->rig, out, ROWS);
    for (int32_t row = 0; row < ROWS; row++) {
        for (int32_t i = 0; i < pairs; i++) {
            double angle =
                (float)c->indices[row][1 + (i >= time_pairs) + (i >= time_pairs + 30)] * frequencies->given[i];
            expect(c, out, row, i, 1.5 * cos(angle), 1);
            expect(c, out, row, pairs + i, 1.5 * sin(angle), 1);
        }
    }
}

/* Sequences of one row, of a few, and of more than one task takes. Padding rows see nothing. */
static void deal_sequences(Case *c)
{
    static const int32_t starts[] = {0, 1, 6, 71, 72, REAL_ROWS};
    for (size_t i = 0; i + 1 < COUNT_OF(starts); i++)
        for (int32_t row = starts[i]; row < starts[i + 1]; row++)
            memcpy(c->indices[row], &starts[i], sizeof(Range));
}

static void check_pool(Case *c, int variant)
{
    static const int32_t rows[] = {289, 0, 5, 70, 71};
    Pooling pooling = (Pooling)(POOLING_LAST + variant);
    Array *residual = rig_array(c->rig, DTYPE_F32, ROWS, WIDTH), *out = activation(c, WIDTH);
    Op op = {OP_POOL, "pool", .pool = {tensor_of(residual), pooling, {&c->table, 0}, tensor_of(out)}};
    prepare(c, &op);
    send(c, residual, -1, 1);
    deal_sequences(c);
    LogitRow selected[COUNT_OF(rows)];
    for (size_t i = 0; i < COUNT_OF(rows); i++)
        selected[i] = (LogitRow){.row = rows[i]};
    LogitPass pass = {.row_count = COUNT_OF(rows), .rows = rig_allocate(c->rig, sizeof selected)};
    rig_write(c->rig, pass.rows, selected, sizeof selected);
    run(c, &op, &pass);
    array_fetch(c->rig, out, COUNT_OF(rows));
    for (size_t i = 0; i < COUNT_OF(rows) * WIDTH; i++) {
        int32_t last = rows[i / WIDTH], first = c->indices[last][0], count = last + 1 - first;
        double sum = 0, largest = -INFINITY;
        for (int32_t row = first; row <= last; row++) {
            sum += given(residual, row, i % WIDTH);
            largest = fmax(largest, given(residual, row, i % WIDTH));
        }
        double expected[] = {given(residual, last, i % WIDTH), given(residual, first, i % WIDTH), sum / count,
                             sum / sqrt(count), largest};
        expect(c, out, i / WIDTH, i % WIDTH, expected[variant], 1);
    }
}

/* Where the reference finds things: all queries, keys and values are rows of `in`. */
typedef struct {
    const Array *in;
    const Array *angles;
    Array *out;
    int32_t width;
} Attention;

static double element(const Attention *a, int32_t row, int32_t head, int32_t column)
{
    int32_t half = a->width / 2, pair = column % half, start = head * a->width;
    if (!a->angles)
        return given(a->in, row, start + column);
    double x = given(a->in, row, start + pair), y = given(a->in, row, start + half + pair);
    double cosine = given(a->angles, row, pair), sine = given(a->angles, row, half + pair);
    return column < half ? x * cosine - y * sine : y * cosine + x * sine;
}

static void expect_attended(const Case *c, const Attention *a, int32_t row, Range keys)
{
    int32_t head = row % HEADS;
    double total = 0, sums[RANGE_HEAD_WIDTH_MAX] = {0};
    for (int32_t key = keys.first; key < keys.end; key++) {
        double score = 0;
        for (int32_t i = 0; i < a->width; i++)
            score += element(a, row, head, i) * element(a, key, HEADS + head, i);
        double weight = exp(score / sqrt(a->width));
        total += weight;
        for (int32_t i = 0; i < a->width; i++)
            sums[i] += weight * given(a->in, key, (2 * HEADS + head) * a->width + i);
    }
    /* Rotated queries and keys are rounded again, which moves the scores. */
    for (int32_t i = 0; i < a->width; i++)
        expect(c, a->out, row, head * a->width + i, total > 0 ? sums[i] / total : 0, a->angles ? 4 : 1);
}

static Op attention_op(const Case *c, const Attention *a)
{
    return (Op){OP_RANGE_ATTENTION, "attend",
                .range_attention = {HEADS,
                                    a->width,
                                    1 / sqrtf((float)a->width),
                                    tensor_of(a->in),
                                    tensor_of(a->angles),
                                    {&c->table, 0},
                                    .out = tensor_of(a->out)}};
}

static void check_attention_over_rows(Case *c, int variant)
{
    int32_t width = (int32_t[]){32, 80, RANGE_HEAD_WIDTH_MAX}[variant];
    Array *in = activation(c, 3 * HEADS * width),
          *angles = variant == 1 ? rig_array(c->rig, DTYPE_F32, ROWS, width) : NULL;
    Attention a = {in, angles, activation(c, HEADS * width), width};
    Op op = attention_op(c, &a);
    prepare(c, &op);
    send(c, in, 0, 1);
    if (angles)
        send(c, angles, 0, 0.7f);
    deal_sequences(c);
    run(c, &op, NULL);
    array_fetch(c->rig, a.out, ROWS);
    for (int32_t row = 0; row < ROWS; row += row < 80 || row >= REAL_ROWS ? 1 : 7)
        expect_attended(c, &a, row, (Range){c->indices[row][0], c->indices[row][1]});
}

/* Each slot holds the keys of another number of rows. A row sees all of its slot's, or with `is_partial` a few. */
static void check_attention_over_pages(Case *c, int is_partial)
{
    static const int32_t starts[SLOTS + 1] = {0, 0, 70, REAL_ROWS};
    const int32_t width = 64;
    Array *in = activation(c, 3 * HEADS * width);
    Array *kv = rig_array(c->rig, c->rig->dtype, PAGES, 2 * HEADS * width * PAGE_TOKENS);
    Attention a = {in, NULL, activation(c, HEADS * width), width};
    Op store = {OP_STORE_KV, "store", .store_kv = {tensor_of(in), HEADS, width, {&c->table, 3}, tensor_of(kv)}};
    Op op = attention_op(c, &a);
    op.range_attention.kv = tensor_of(kv);
    op.range_attention.slots = (Indices){&c->table, 2};
    prepare(c, &op);
    array_randomize(c->rig, in, 0, 1);
    for (int32_t i = 0; i < ROWS * in->tensor.columns; i++)
        in->given[i] = roundf(in->given[i] * 16) / 16; /* exact in the pool's dtype too */
    array_send(c->rig, in, REAL_ROWS, ROWS);

    int32_t pages[SLOTS * PAGES_PER_SLOT];
    for (int32_t i = 0; i < SLOTS * PAGES_PER_SLOT; i++)
        pages[i] = 1 + i * 5 % (PAGES - 1);
    rig_write(c->rig, c->rig->batch.page_table, pages, sizeof pages);
    for (int32_t row = 0; row < ROWS; row++) {
        int32_t home = row < starts[2] ? 1 : 2, position = row - starts[home], slot = row / 10 % SLOTS;
        int32_t length = row < REAL_ROWS ? starts[slot + 1] - starts[slot] : 0;
        c->indices[row][0] = is_partial ? length / 3 : 0;
        c->indices[row][1] = is_partial ? MIN(length / 3 + row, length) : length;
        c->indices[row][2] = slot;
        c->indices[row][3] = row < REAL_ROWS ? pages[home * PAGES_PER_SLOT + position / PAGE_TOKENS] * PAGE_TOKENS +
                                                   position % PAGE_TOKENS
                                             : INDEX_NONE;
    }
    run(c, &store, NULL);
    run(c, &op, NULL);
    array_fetch(c->rig, a.out, ROWS);
    for (int32_t row = 0; row < ROWS; row += 2) {
        int32_t start = starts[c->indices[row][2]];
        expect_attended(c, &a, row, (Range){start + c->indices[row][0], start + c->indices[row][1]});
    }
}

#define TEST_OF(name, variants)                        \
    static void test_##name(void **state)              \
    {                                                  \
        for_each_dtype(state, variants, check_##name); \
    }

TEST_OF(take_rows, 6)
TEST_OF(layer_norm, 2)
TEST_OF(activate, 3)
TEST_OF(axis_angles, 2)
TEST_OF(pool, 5)
TEST_OF(attention_over_rows, 3)
TEST_OF(attention_over_pages, 2)

int main(int argc, char **argv)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(test_take_rows),
        cmocka_unit_test(test_layer_norm),
        cmocka_unit_test(test_activate),
        cmocka_unit_test(test_axis_angles),
        cmocka_unit_test(test_pool),
        cmocka_unit_test(test_attention_over_rows),
        cmocka_unit_test(test_attention_over_pages),
    };
    return run_op_tests(argc, argv, tests, COUNT_OF(tests));
}
