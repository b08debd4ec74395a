/* OP_PLAN_ADAPTERS and OP_LOW_RANK, and the memory that can be vacated. */
#include <math.h>
#include <string.h>

#include "tests/ops/reference.h"
#include "tests/ops/step.h"

enum {
    ROWS = 96,
    SLOTS = 24,
    ADAPTERS = 3,
    RANK_MAX = 24,
    PAGES_PER_SLOT = 2,
    OP_COUNT = 4,
};

typedef struct {
    const char *name;
    int32_t inputs;
    int32_t width;
    LinearEpilogue epilogue;
    int32_t part_count;
    struct {
        int32_t first;
        int32_t count;
    } parts[LOW_RANK_PARTS_MAX];
    bool is_planned_by_marks; /* as under DP attention */
} Case;

static const Case cases[] = {
    {"q, k and v", 264, 320, LINEAR_STORE, 3, {{0, 192}, {192, 64}, {256, 64}}, false},
    {"v alone, with padding after it", 72, 200, LINEAR_STORE, 1, {{136, 61}}, false},
    {"gate and up", 2056, 2 * 136, LINEAR_SWIGLU, 2, {{0, 131}, {136, 131}}, false},
    {"up alone", 8, 2 * 24, LINEAR_SWIGLU, 1, {{24, 24}}, false},
    {"gate and up of all shards", 72, 2 * 24, LINEAR_SWIGLU, 2, {{0, 24}, {24, 24}}, true},
};

/* By adapter and part. */
static const int32_t ranks[ADAPTERS][LOW_RANK_PARTS_MAX] = {{8, 24, 16}, {24, 0, 8}, {0, 8, 0}};

typedef struct {
    Rig *rig;
    const Case *shape;
    Array *slot_adapters, *in, *sums, *out, *slots[LOW_RANK_PARTS_MAX];
    Array *source, *weight; /* from which ops can make `in` and `sums` */
    Op ops[OP_COUNT];
    Op product;
    int32_t row_adapters[ROWS];
} Fixture;

static int32_t header_values(const Rig *rig)
{
    return (int32_t)(sizeof(LowRankHeader) / dtype_bytes(rig->activation_dtype));
}

static float scale_of(int32_t adapter, int32_t part)
{
    return 0.5f + (float)adapter + 0.25f * (float)part;
}

/* What lies past an adapter's own values is NaN. */
static void fill_slots(const Fixture *f, int32_t part)
{
    Array *slots = f->slots[part];
    size_t columns = (size_t)slots->tensor.columns;
    array_randomize(f->rig, slots, 0, 0.125f);
    for (int32_t adapter = 0; adapter < ADAPTERS; adapter++) {
        size_t used = low_rank_value_count(ranks[adapter][part], f->shape->inputs, f->shape->parts[part].count);
        for (size_t i = header_values(f->rig) + used; i < columns; i++)
            slots->given[adapter * columns + i] = NAN;
    }
    array_send(f->rig, slots, ADAPTERS, ADAPTERS);
    for (int32_t adapter = 0; adapter < ADAPTERS; adapter++) {
        LowRankHeader header = {ranks[adapter][part], .scale = scale_of(adapter, part)};
        rig_write(f->rig, (char *)slots->tensor.data + adapter * tensor_row_bytes(&slots->tensor), &header,
                  sizeof header);
    }
}

static void set_up(Fixture *f, const Device *device, DType dtype, const Case *shape)
{
    Rig *rig = rig_open(device, (BackendConfig){.dtype = dtype}, "%s in %s", shape->name, dtype_name(dtype));
    DType type = rig->activation_dtype;
    *f = (Fixture){rig,
                   shape,
                   .slot_adapters = rig_array(rig, DTYPE_F32, 1, SLOTS),
                   .in = rig_array(rig, type, ROWS, shape->inputs),
                   .sums = rig_array(rig, type, ROWS, shape->width),
                   .out = shape->epilogue == LINEAR_SWIGLU ? rig_array(rig, type, ROWS, shape->width / 2) : NULL};
    f->source = rig_array(rig, type, ROWS, shape->inputs);
    f->weight = rig_array(rig, dtype, shape->width, shape->inputs);
    int32_t narrow_columns = shape->part_count * low_rank_slices(shape->inputs) * RANK_MAX;
    LowRankOp op = {.plan = tensor_of(rig_array(rig, DTYPE_F32, ROWS, LOW_RANK_PLAN_COLUMNS)),
                    .adapter_slots = ADAPTERS,
                    .in = tensor_of(f->in),
                    .part_count = shape->part_count,
                    .narrow = tensor_of(rig_array(rig, DTYPE_F32, ROWS, narrow_columns)),
                    .sums = tensor_of(f->sums),
                    .epilogue = shape->epilogue,
                    .out = tensor_of(f->out)};
    for (int32_t i = 0; i < shape->part_count; i++) {
        size_t values = header_values(rig) + low_rank_value_count(RANK_MAX, shape->inputs, shape->parts[i].count);
        f->slots[i] = rig_array(rig, type, ADAPTERS, (int32_t)values);
        op.parts[i] = (LowRankPart){tensor_of(f->slots[i]), shape->parts[i].first, shape->parts[i].count};
    }
    f->ops[0] = (Op){.kind = OP_BEGIN_STEP, .label = "begin"};
    const Tensor *marks = tensor_of(rig_array(rig, DTYPE_F32, ROWS, 1));
    const Tensor *other_plan = tensor_of(rig_array(rig, DTYPE_F32, ROWS, LOW_RANK_PLAN_COLUMNS));
    PlanAdaptersOp by_slots = {tensor_of(f->slot_adapters), ADAPTERS, op.plan, marks}, by_marks = by_slots;
    by_marks.slot_adapters = NULL;
    (shape->is_planned_by_marks ? &by_slots : &by_marks)->plan = other_plan;
    f->ops[1] = (Op){OP_PLAN_ADAPTERS, "plan", .plan_adapters = by_slots};
    f->ops[2] = (Op){OP_PLAN_ADAPTERS, "plan_by_marks", .plan_adapters = by_marks};
    f->ops[3] = (Op){OP_LOW_RANK, "low_rank", .low_rank = op};
    f->product = (Op){OP_LINEAR, "product", .linear = {{.values = op.in}, tensor_of(f->weight), .out = op.sums}};
    BatchLimits limits = {.rows = ROWS, SLOTS, 1, rig_page_tokens(rig, 64), PAGES_PER_SLOT};
    rig_prepare(rig, (OpList){f->ops, OP_COUNT}, (OpList){&f->product, 1}, limits, 1 + SLOTS * PAGES_PER_SLOT);
    for (int32_t i = 0; i < shape->part_count; i++)
        fill_slots(f, i);
}

/* Returns the step's rows. The sequences take the slots backwards, so that no index can stand in for another. */
static int32_t send_step(Fixture *f, int32_t short_count, int32_t long_count)
{
    int32_t slot_adapters[SLOTS], rows = 0;
    for (int32_t slot = 0; slot < SLOTS; slot++)
        slot_adapters[slot] = (int32_t)rig_random(f->rig, ADAPTERS + 1) - 1;
    rig_write(f->rig, f->slot_adapters->tensor.data, slot_adapters, sizeof slot_adapters);
    Step step = {0};
    for (int32_t i = 0; i < short_count + long_count; i++) {
        int32_t slot = SLOTS - 1 - i, row_count = i < short_count ? 1 : 2 + (int32_t)rig_random(f->rig, 17);
        step_assign_pages(&step, slot, 1 + slot * PAGES_PER_SLOT, PAGES_PER_SLOT);
        step_add(&step, slot, 0, NULL, row_count);
        while (row_count-- > 0)
            f->row_adapters[rows++] = slot_adapters[slot];
    }
    step_send(f->rig, &step);
    return rows;
}

typedef struct {
    double value;
    double error;
} Estimate;

static void add_change(const Fixture *f, int32_t row, int32_t part, Estimate *sums)
{
    int32_t adapter = f->row_adapters[row], inputs = f->shape->inputs, outputs = f->shape->parts[part].count;
    const float *in = f->in->given + (size_t)row * inputs;
    const float *down =
        f->slots[part]->given + (size_t)adapter * f->slots[part]->tensor.columns + header_values(f->rig);
    const float *up = down + (size_t)ranks[adapter][part] * inputs;
    for (int32_t rank = 0; rank < ranks[adapter][part]; rank++) {
        double narrow = 0, magnitude = 0;
        for (int32_t i = 0; i < inputs; i++) {
            double term = (double)in[i] * down[(size_t)rank * inputs + i] * scale_of(adapter, part);
            narrow += term;
            magnitude += fabs(term);
        }
        for (int32_t i = 0; i < outputs; i++) {
            Estimate *sum = &sums[f->shape->parts[part].first + i];
            double weight = up[rank * LOW_RANK_PADDED((size_t)outputs) + i];
            sum->value += narrow * weight;
            sum->error += 0x1p-21 * (magnitude * fabs(weight) + fabs(sum->value));
        }
    }
}

static void check_row(const Fixture *f, int32_t row)
{
    int32_t width = f->shape->width;
    Estimate *sums = NEW_ARRAY(Estimate, width);
    for (int32_t i = 0; i < width; i++)
        sums[i].value = f->sums->given[(size_t)row * width + i];
    for (int32_t part = 0; part < f->shape->part_count && f->row_adapters[row] != NO_ADAPTER; part++)
        add_change(f, row, part, sums);

    const Array *result = f->out ? f->out : f->sums;
    for (int32_t i = 0; i < result->tensor.columns; i++) {
        Estimate y = sums[i];
        if (f->out) {
            Estimate up = sums[width / 2 + i];
            double gate = reference_silu(y.value), gate_error = 1.1 * y.error + 0x1p-19 * fabs(gate) + 0x1p-30;
            y = (Estimate){gate * up.value, gate_error * (fabs(up.value) + up.error) + fabs(gate) * up.error};
        }
        if (y.error > 0)
            y.error += storing_error(fabs(y.value) + y.error, result->tensor.dtype);
        expect_close(f->rig, "the result", row, i, result->found[(size_t)row * result->tensor.columns + i], y.value,
                     y.error);
    }
    free(sums);
}

/* As in a model, where a GPU starts the adapter while the product still runs. The sums come from a run without it. */
static void check_after_product(Fixture *f, int32_t short_count)
{
    Rig *rig = f->rig;
    rig_situation(rig, "%d rows after their product", short_count);
    int32_t rows = send_step(f, short_count, 0);
    const Op ops[] = {
        f->ops[0],  f->ops[1],
        f->ops[2],  {OP_COPY_ROWS, "producer", .copy_rows = {tensor_of(f->source), .out = tensor_of(f->in)}},
        f->product, f->ops[3]};
    Launch launch = {&rig->batch, .shape = {.rows = rows, .has_short = true}};
    array_fill(rig, f->source, 0, 1);
    array_fill(rig, f->weight, 0, 0.125F);
    memcpy(f->in->given, f->source->given, sizeof(float) * rows * f->shape->inputs);
    rig_run(rig, (OpList){ops + 3, 2}, &launch, NULL);
    array_fetch(rig, f->sums, rows);
    memcpy(f->sums->given, f->sums->found, sizeof(float) * rows * f->shape->width);

    array_send(rig, f->in, 0, ROWS);
    array_send(rig, f->sums, 0, ROWS);
    OpList all = {ops, COUNT_OF(ops)};
    rig_run(rig, all, &launch, rig_capture(rig, all, &launch));
    array_fetch(rig, f->out ? f->out : f->sums, rows);
    for (int32_t row = 0; row < rows; row++)
        check_row(f, row);
}

/* One graph serves every mix of adapters. Its padding rows hold NaN. */
static int run_case(const Device *device, DType dtype, const Case *shape)
{
    static const int32_t mixes[][2] = {{1, 0}, {SLOTS, 0}, {0, 5}, {7, 4}, {0, 0}};
    Fixture f;
    set_up(&f, device, dtype, shape);
    OpList ops = {f.ops, OP_COUNT};
    Launch launch = {&f.rig->batch, .shape = {.rows = ROWS, .has_short = true, .has_long = true}};
    Graph *graph = rig_capture(f.rig, ops, &launch);
    for (size_t i = 0; i < 2 * COUNT_OF(mixes); i++) {
        bool is_padded = i < COUNT_OF(mixes);
        const int32_t *mix = mixes[i % COUNT_OF(mixes)];
        rig_situation(f.rig, "%d short and %d long sequences%s", mix[0], mix[1], is_padded ? ", padded" : "");
        int32_t rows = send_step(&f, mix[0], mix[1]);
        launch.shape.rows = is_padded ? ROWS : rows;
        array_randomize(f.rig, f.in, 0, 1);
        array_randomize(f.rig, f.sums, 0, 1);
        array_send(f.rig, f.in, rows, ROWS);
        array_send(f.rig, f.sums, rows, ROWS);
        rig_run(f.rig, ops, &launch, is_padded ? graph : NULL);
        array_fetch(f.rig, f.out ? f.out : f.sums, rows);
        for (int32_t row = 0; row < rows; row++)
            check_row(&f, row);
    }
    check_after_product(&f, 3);
    check_after_product(&f, SLOTS);
    return rig_close(f.rig);
}

static void test_each_row_gets_its_own_adapter(void **state)
{
    const Device *device = *state;
    int failures = 0;
    for (size_t i = 0; i < COUNT_OF(cases); i++)
        for (DType dtype = device->is_cuda ? DTYPE_F32 : DTYPE_BF16; dtype <= DTYPE_BF16; dtype++)
            failures += run_case(device, dtype, &cases[i]);
    assert_int_equal(failures, 0);
}

static void test_a_vacated_block_comes_back_zeroed_in_its_place(void **state)
{
    enum {
        BLOCK_BYTES = 64 << 20,
    };
    Rig *rig = rig_open(*state, (BackendConfig){.dtype = DTYPE_BF16}, "vacating");
    Backend *backend = rig->backend;
    rig_prepare(rig, (OpList){0}, (OpList){0}, (BatchLimits){.rows = 1, 1, 1, rig_page_tokens(rig, 64), 1}, 2);
    Error error;
    char *block = backend->allocate_vacatable(backend, BLOCK_BYTES, &error);
    assert_non_null(block);
    for (int32_t round = 1, found; round <= 2; round++) {
        char *last_word = block + BLOCK_BYTES - sizeof found;
        rig_write(rig, last_word, &round, sizeof round);
        rig_read(rig, &found, last_word, sizeof found);
        assert_int_equal(found, round);
        assert_true(backend->vacate(backend, block, &error) && backend->occupy(backend, block, &error));
        rig_read(rig, &found, last_word, sizeof found);
        assert_int_equal(found, 0);
    }
    assert_int_equal(rig_close(rig), 0);
}

int main(int argc, char **argv)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(test_each_row_gets_its_own_adapter),
        cmocka_unit_test(test_a_vacated_block_comes_back_zeroed_in_its_place),
    };
    return run_op_tests(argc, argv, tests, COUNT_OF(tests));
}
