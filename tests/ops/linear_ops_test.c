/* OP_LINEAR, with the ADD_NORM before it and the LINEAR after it that a Normed needs. Each op is checked against what
 * the device gave it, so no error is carried from one to the next. */
#include <string.h>

#include "tests/ops/coded_weight.h"
#include "tests/ops/reference.h"
#include "tests/ops/rig.h"

typedef enum {
    BIAS = 1 << 0,
    F32_OUT = 1 << 1,
    NORMED_IN = 1 << 2,  /* an ADD_NORM makes the input */
    STARTS = 1 << 3,     /* and starts the residual */
    NORMED_OUT = 1 << 4, /* a second LINEAR reads the norm of the residual */
    QUICK = 1 << 5,
    GPU_ONLY = 1 << 6,
    NARROWS = 1 << 7, /* a GPU may round the input to E4M3 */
    FEEDS = 1 << 24,  /* a second LINEAR reads the output */
} Feature;

typedef struct {
    DType dtype;
    int32_t inputs;
    int32_t outputs; /* of each half, with SwiGLU */
    LinearEpilogue epilogue;
    unsigned features;
    int32_t most_rows;
} Case;

static const Case cases[] = {
    {DTYPE_BF16, 576, 960, LINEAR_STORE, NORMED_IN | STARTS | BIAS | QUICK, 600},
    {DTYPE_BF16, 576, 1536, LINEAR_SWIGLU, NORMED_IN | QUICK, 600},
    {DTYPE_BF16, 1536, 576, LINEAR_RESIDUAL, NORMED_OUT | QUICK, 600},
    {DTYPE_BF16, 576, 1008, LINEAR_STORE, F32_OUT | QUICK, 600},
    {DTYPE_BF16, 1008, 72, LINEAR_STORE, 0, 600},
    {DTYPE_BF16, 72, 1008, LINEAR_SWIGLU, BIAS | QUICK, 600},
    {DTYPE_BF16, 1008, 72, LINEAR_RESIDUAL, BIAS | NORMED_OUT | QUICK, 600},
    {DTYPE_BF16, 8, 8, LINEAR_STORE, NORMED_IN | F32_OUT | BIAS, 600},
    {DTYPE_BF16, 4104, 136, LINEAR_RESIDUAL, 0, 257},
    {DTYPE_BF16, 1024, 3072, LINEAR_SWIGLU, NORMED_IN, 17},
    {DTYPE_F16, 576, 200, LINEAR_STORE, NORMED_IN | BIAS | QUICK, 600},
    {DTYPE_F16, 256, 520, LINEAR_SWIGLU, NORMED_IN | STARTS | BIAS, 600},
    {DTYPE_F16, 2056, 128, LINEAR_RESIDUAL, NORMED_OUT, 257},
    {DTYPE_F16, 72, 1008, LINEAR_STORE, F32_OUT, 257},
    {DTYPE_F32, 576, 200, LINEAR_STORE, NORMED_IN | STARTS | BIAS, 257},
    {DTYPE_F32, 72, 264, LINEAR_SWIGLU, NORMED_IN | BIAS | QUICK, 600},
    {DTYPE_F32, 2056, 72, LINEAR_RESIDUAL, NORMED_OUT | BIAS, 129},
    {DTYPE_BF16, 2304, 136, LINEAR_RESIDUAL, INT8_BY_ROW | NORMED_OUT | BIAS | QUICK, 129},
    {DTYPE_F16, 3112, 72, LINEAR_SWIGLU, FP8_BY_ROW | NORMED_IN | BIAS, 17},
    {DTYPE_F16, 72, 104, LINEAR_STORE, INT8_BY_ROW | F32_OUT, 200},
    {DTYPE_BF16, 576, 200, LINEAR_SWIGLU, FP8_BY_128 | NORMED_IN | BIAS | QUICK, 129},
    {DTYPE_F16, 2056, 64, LINEAR_RESIDUAL, FP8_BY_128 | NORMED_OUT, 129},
    {DTYPE_BF16, 2336, 72, LINEAR_STORE, INT4_BY_96 | NORMED_IN | QUICK, 129},
    {DTYPE_F16, 200, 72, LINEAR_SWIGLU, INT4_BY_96 | REORDERED | QUICK, 600},
    {DTYPE_BF16, 384, 128, LINEAR_RESIDUAL, INT4_BY_96 | REORDERED | NORMED_OUT, 129},
    {DTYPE_BF16, 288, 56, LINEAR_STORE, MXFP4 | BIAS | QUICK, 129},
    {DTYPE_BF16, 2200, 72, LINEAR_SWIGLU, INT4_BY_128 | NORMED_IN | QUICK, 129},
    {DTYPE_F16, 1152, 136, LINEAR_RESIDUAL, INT4_BY_256 | NORMED_OUT | BIAS, 200},
    {DTYPE_BF16, 784, 776, LINEAR_STORE, FP8_BY_ROW | NARROWS | NORMED_IN | BIAS | QUICK, 257},
    {DTYPE_BF16, 4112, 776, LINEAR_RESIDUAL, FP8_BY_ROW | NARROWS | BIAS | GPU_ONLY, 257},
    {DTYPE_F16, 768, 392, LINEAR_SWIGLU, FP8_BY_ROW | NARROWS | BIAS | GPU_ONLY, 600},
    {DTYPE_BF16, 4096, 14336, LINEAR_SWIGLU, FP8_BY_ROW | NARROWS | NORMED_IN | GPU_ONLY, 600},
    {DTYPE_BF16, 14336, 4096, LINEAR_RESIDUAL, FP8_BY_ROW | NARROWS | NORMED_OUT | GPU_ONLY, 257},
    {DTYPE_BF16, 1024, 14336, LINEAR_SWIGLU, FP8_BY_ROW | NARROWS | FEEDS | GPU_ONLY, 600},
    {DTYPE_F16, 768, 8192, LINEAR_SWIGLU, FP8_BY_ROW | NARROWS | FEEDS | BIAS | GPU_ONLY, 257},
    {DTYPE_BF16, 14336, 4096, LINEAR_RESIDUAL, INT4_BY_128 | NORMED_OUT | GPU_ONLY, 65},
    {DTYPE_BF16, 4096, 4096, LINEAR_RESIDUAL, FP8_BY_128 | NORMED_OUT | GPU_ONLY, 257},
    {DTYPE_BF16, 4096, 14336, LINEAR_SWIGLU, INT4_BY_96 | NORMED_IN | GPU_ONLY, 257},
    {DTYPE_BF16, 1024, 3072, LINEAR_SWIGLU, NORMED_IN | GPU_ONLY, 600},
    {DTYPE_BF16, 3072, 1024, LINEAR_RESIDUAL, NORMED_OUT | GPU_ONLY, 600},
    {DTYPE_BF16, 4096, 6144, LINEAR_STORE, NORMED_IN | GPU_ONLY, 257},
    {DTYPE_BF16, 4096, 14336, LINEAR_SWIGLU, NORMED_IN | GPU_ONLY, 257},
    {DTYPE_BF16, 14336, 4096, LINEAR_RESIDUAL, NORMED_OUT | GPU_ONLY, 257},
    {DTYPE_BF16, 576, 49152, LINEAR_STORE, F32_OUT | GPU_ONLY, 129},
};

/* Backends switch kernels by the row count. They ascend, so the rows past each are still NaN. */
static const int32_t row_counts[] = {1, 2, 7, 8, 9, 16, 17, 32, 33, 64, 65, 100, 128, 129, 200, 256, 257, 600};

enum {
    CONSUMER_OUTPUTS = 136,
    NARROWING_CONSUMER_OUTPUTS = 776,
    FED_OUTPUTS = 4096, /* so that 600 rows take large tiles, and fewer take small ones */
};

typedef struct {
    Array *weight, *bias;
    Array *out; /* or the residual */
    LinearOp op;
    bool may_narrow;
} Linear;

typedef struct {
    Rig *rig;
    Array *in; /* or the addend */
    Array *in_residual, *in_norm, *out_norm;
    Linear subject, consumer;
    Op ops[3];
    size_t op_count;
} Chain;

static Linear declare_linear(Rig *rig, Normed in, int32_t outputs, LinearEpilogue epilogue, unsigned features)
{
    int32_t weight_rows = epilogue == LINEAR_SWIGLU ? 2 * outputs : outputs;
    bool is_f32 = epilogue == LINEAR_RESIDUAL || features & F32_OUT;
    Linear linear = {.weight = rig_weight(rig, features, 1, weight_rows, in.values->columns)};
    linear.bias = features & BIAS ? rig_array(rig, rig->dtype, 1, weight_rows) : NULL;
    linear.out = rig_array(rig, is_f32 ? DTYPE_F32 : rig->activation_dtype, in.values->rows, outputs);
    linear.op = (LinearOp){in, tensor_of(linear.weight), tensor_of(linear.bias), .epilogue = epilogue};
    *(epilogue == LINEAR_RESIDUAL ? &linear.op.update.residual : &linear.op.out) = &linear.out->tensor;
    return linear;
}

static void declare_chain(Chain *chain, const Case *c)
{
    Rig *rig = chain->rig;
    chain->in = rig_array(rig, rig->activation_dtype, c->most_rows, c->inputs);
    Normed in = {.values = &chain->in->tensor};
    if (c->features & NORMED_IN) {
        chain->in_residual = rig_array(rig, DTYPE_F32, c->most_rows, c->inputs);
        chain->in_norm = rig_array(rig, rig->dtype, 1, c->inputs);
        in = rig_normed(rig, c->most_rows, c->inputs);
        ResidualUpdate update = {tensor_of(chain->in_residual), tensor_of(chain->in_norm), in};
        chain->ops[chain->op_count++] =
            (Op){OP_ADD_NORM, "producer", .add_norm = {tensor_of(chain->in), c->features & STARTS, update}};
    }
    chain->subject = declare_linear(rig, in, c->outputs, c->epilogue, c->features);
    ResidualUpdate *update = &chain->subject.op.update;
    if (c->features & NORMED_OUT) {
        chain->out_norm = rig_array(rig, rig->dtype, 1, c->outputs);
        update->norm_weight = tensor_of(chain->out_norm);
        Normed normed = rig_normed(rig, c->most_rows, c->outputs);
        update->out = normed;
        chain->consumer =
            declare_linear(rig, normed, c->features & NARROWS ? NARROWING_CONSUMER_OUTPUTS : CONSUMER_OUTPUTS,
                           LINEAR_STORE, c->features & ~(BIAS | F32_OUT));
    }
    if (c->features & FEEDS)
        chain->consumer = declare_linear(rig, (Normed){.values = &chain->subject.out->tensor}, FED_OUTPUTS,
                                         LINEAR_STORE, c->features & ~BIAS);
    chain->ops[chain->op_count++] = (Op){OP_LINEAR, "subject", .linear = chain->subject.op};
    if (chain->consumer.out)
        chain->ops[chain->op_count++] = (Op){OP_LINEAR, "consumer", .linear = chain->consumer.op};
}

/* Rows of unlike size show a norm that was taken from the wrong row. Powers of two keep the values exact. */
static void randomize_rows(Rig *rig, Array *array)
{
    array_randomize(rig, array, 0, 1);
    size_t columns = array->tensor.columns;
    for (size_t i = 0; i < array->tensor.rows * columns; i++)
        array->given[i] *= 1 << i / columns % 3;
}

static Chain open_chain(const Device *device, const Case *c, BackendConfig config)
{
    static const char *const epilogues[] = {"store", "SwiGLU", "residual"};
    config.dtype = c->dtype;
    config.quantizes_activations = c->features & NARROWS;
    Rig *rig = rig_open(device, config, "%d -> %d, %s, features %#x", c->inputs, c->outputs, epilogues[c->epilogue],
                        c->features);
    Chain chain = {.rig = rig};
    declare_chain(&chain, c);
    chain.subject.may_narrow = chain.consumer.may_narrow = config.quantizes_activations && device->is_cuda;
    BatchLimits limits = {.rows = c->most_rows, 1, c->most_rows, rig_page_tokens(rig, 16), 1};
    rig_prepare(rig, (OpList){chain.ops, chain.op_count}, (OpList){0}, limits, 1);

    randomize_rows(rig, chain.in);
    if (chain.in_residual && !(c->features & STARTS))
        randomize_rows(rig, chain.in_residual);
    if (c->epilogue == LINEAR_RESIDUAL)
        randomize_rows(rig, chain.subject.out);
    array_fill(rig, chain.in_norm, 1, 0.25f);
    array_fill(rig, chain.out_norm, 1, 0.25f);
    weight_fill(rig, chain.subject.weight, 1 / sqrtf(c->inputs));
    array_fill(rig, chain.subject.bias, 0, 1);
    weight_fill(rig, chain.consumer.weight, 1 / sqrtf(c->outputs));
    return chain;
}

static void run_chain(Chain *chain, int32_t real_rows, int32_t rows, bool captured)
{
    Rig *rig = chain->rig;
    rig_situation(rig, "%d of %d rows, %s", real_rows, rows, captured ? "captured" : "eager");
    rig_write(rig, rig->batch.counts, &(BatchCounts){.sequences = 1, .rows = real_rows}, sizeof(BatchCounts));
    array_send(rig, chain->in, real_rows, rows);
    if (chain->in_residual)
        array_send(rig, chain->in_residual, chain->ops[0].add_norm.starts_residual ? 0 : real_rows, rows);
    array_send(rig, chain->subject.out, chain->subject.op.epilogue == LINEAR_RESIDUAL ? real_rows : 0, rows);
    if (chain->consumer.out)
        array_send(rig, chain->consumer.out, 0, rows);

    OpList ops = {chain->ops, chain->op_count};
    Launch launch = {&rig->batch, .shape = {.rows = rows, .has_long = true}};
    rig_run(rig, ops, &launch, captured ? rig_capture(rig, ops, &launch) : NULL);

    Array *results[] = {chain->in_residual, chain->subject.out, chain->consumer.out};
    for (size_t i = 0; i < COUNT_OF(results); i++)
        if (results[i])
            array_fetch(rig, results[i], real_rows);
}

/* Once more, with the subject's output left to the backend. What was fetched of it before still stands for it. */
static void run_feeding(Chain *chain, int32_t rows)
{
    Rig *rig = chain->rig;
    rig_situation(rig, "%d rows, feeding the consumer", rows);
    Op ops[] = {chain->ops[0], chain->ops[1]};
    ops[0].linear.feeds_products = true;
    array_send(rig, chain->subject.out, 0, rows);
    array_send(rig, chain->consumer.out, 0, rows);
    rig_run(rig, (OpList){ops, COUNT_OF(ops)}, &(Launch){&rig->batch, .shape.rows = rows}, NULL);
    array_fetch(rig, chain->consumer.out, rows);
}

typedef struct {
    double value;
    double error;
} Estimate;

/* An f32 sum may lose a unit in the last place for each 16 terms, as tensor cores truncate, and a few more to the
 * norm. A Normed rounds each term, by 0.43 of the largest rounding in the root mean square, so 3 is 7 deviations.
 * So does narrowing to E4M3, whose sums then keep 14 bits after each 32 terms.
 * Except on the way to f32, the product may be stored as an activation before its bias and its epilogue. */
static Estimate estimate_product(const Rig *rig, const Linear *linear, const double *in, size_t output)
{
    int32_t inputs = linear->weight->tensor.columns;
    Dot dot = reference_dot(in, linear->weight->given + output * inputs, inputs);
    double bias = linear->bias ? linear->bias->given[output] : 0;
    double error = 0x1p-23 * (inputs / 16.0 + 8) * (dot.spread + fabs(dot.sum) + fabs(bias));
    if (linear->op.in.squares)
        error += 3 * rounding_of(rig->activation_dtype) * dot.spread;
    if (linear->may_narrow)
        error += 3 * rounding_of(DTYPE_E4M3) * dot.spread + 0x1p-13 * inputs / 32 * (dot.spread + fabs(dot.sum));
    if (linear->op.epilogue != LINEAR_STORE || (linear->bias && linear->out->tensor.dtype != DTYPE_F32))
        error += storing_error(fabs(dot.sum) + fabs(bias), rig->activation_dtype);
    return (Estimate){dot.sum + bias, error};
}

static Estimate estimate_output(const Rig *rig, const Linear *linear, const double *in, size_t row, size_t output)
{
    size_t outputs = linear->out->tensor.columns;
    Estimate y = estimate_product(rig, linear, in, output);
    if (linear->op.epilogue == LINEAR_RESIDUAL)
        y.value += linear->out->given[row * outputs + output];
    if (linear->op.epilogue == LINEAR_SWIGLU) {
        /* The slope of silu is at most 1.1, and a fast exponential is good to about 2^-20. */
        Estimate up = estimate_product(rig, linear, in, outputs + output);
        double gate = reference_silu(y.value), gate_error = 1.1 * y.error + 0x1p-19 * fabs(gate);
        y = (Estimate){gate * up.value, gate_error * (fabs(up.value) + up.error) + fabs(gate) * up.error};
    }
    y.error += storing_error(fabs(y.value) + y.error, linear->out->tensor.dtype);
    return y;
}

static void check_linear(Rig *rig, const char *what, const Linear *linear, const float *inputs, const Array *norm,
                         int32_t rows)
{
    size_t width = linear->weight->tensor.columns, outputs = linear->out->tensor.columns;
    size_t stride = rig_sample_stride(rig, rows * outputs, width);
    expect_finite(rig, what, linear->out, rows);
#pragma omp parallel
    {
        double *in = NEW_ARRAY(double, width);
        size_t loaded_row = SIZE_MAX;
#pragma omp for
        for (size_t i = (rows * outputs - 1) % stride; i < rows * outputs; i += stride) {
            size_t row = i / outputs;
            if (row != loaded_row) {
                reference_widen(in, inputs + row * width, (int32_t)width);
                if (norm)
                    reference_norm(in, norm->given, linear->op.in.epsilon, (int32_t)width);
                loaded_row = row;
            }
            Estimate y = estimate_output(rig, linear, in, row, i % outputs);
            expect_close(rig, what, row, i % outputs, linear->out->found[i], y.value, y.error);
        }
        free(in);
    }
}

static void check_chain(const Chain *chain, int32_t rows)
{
    const Array *residual = chain->in_residual;
    size_t width = chain->in->tensor.columns;
#pragma omp parallel for
    for (size_t i = 0; i < (residual ? rows * width : 0); i++)
        expect_close(chain->rig, "the sum", i / width, i % width, residual->found[i],
                     residual->given[i] + chain->in->given[i], 0);
    check_linear(chain->rig, "the output", &chain->subject, residual ? residual->found : chain->in->given,
                 chain->in_norm, rows);
    if (chain->consumer.out)
        check_linear(chain->rig, "the consumer's output", &chain->consumer, chain->subject.out->found, chain->out_norm,
                     rows);
}

static bool is_wanted(const Device *device, int32_t rows, const Case *c)
{
    return rows <= c->most_rows && (!device->quick || rows == 1 || rows == 9 || rows == 33 || rows == 129);
}

static void test_every_shape_matches_the_reference(void **state)
{
    const Device *device = *state;
    int failures = 0;
    for (const Case *c = cases; c < cases + COUNT_OF(cases); c++) {
        if ((c->features & GPU_ONLY && !device->is_cuda) || (device->quick && !(c->features & QUICK)))
            continue;
        Chain chain = open_chain(device, c, (BackendConfig){0});
        for (size_t i = 0; i < COUNT_OF(row_counts); i++) {
            int32_t rows = row_counts[i];
            if (!is_wanted(device, rows, c))
                continue;
            run_chain(&chain, rows, rows, false);
            check_chain(&chain, rows);
            if (c->features & FEEDS) {
                run_feeding(&chain, rows);
                check_chain(&chain, rows);
            }
            /* A second run finds what the first left behind. The CPU has no graphs, so a few rows will do there. */
            if (device->is_cuda || rows < 64) {
                run_chain(&chain, rows - (rows + 2) / 4, rows, true);
                check_chain(&chain, rows - (rows + 2) / 4);
            }
        }
        failures += rig_close(chain.rig);
    }
    assert_int_equal(failures, 0);
}

static const Array *last_output(const Chain *chain)
{
    return chain->consumer.out ? chain->consumer.out : chain->subject.out;
}

static int compare_row_counts(const Device *device, const Case *c)
{
    Chain whole = open_chain(device, c, (BackendConfig){.deterministic = true, .thread_count = 1});
    run_chain(&whole, c->most_rows, c->most_rows, false);
    check_chain(&whole, c->most_rows);

    Chain part = open_chain(device, c, (BackendConfig){.deterministic = true});
    for (size_t i = 0; i < COUNT_OF(row_counts); i++) {
        int32_t rows = row_counts[i];
        if (!is_wanted(device, rows, c))
            continue;
        run_chain(&part, rows, rows, false);
        expect_same_bits(part.rig, "the deterministic output", last_output(&part)->found, last_output(&whole)->found,
                         (size_t)rows * last_output(&part)->tensor.columns);
    }
    return rig_close(whole.rig) + rig_close(part.rig);
}

static void test_deterministic_rows_keep_their_bits(void **state)
{
    static const Case deterministic_cases[] = {
        {DTYPE_BF16, 4104, 128, LINEAR_RESIDUAL, NORMED_OUT | BIAS, 257},
        {DTYPE_BF16, 576, 256, LINEAR_SWIGLU, NORMED_IN, 600},
        {DTYPE_F16, 1024, 200, LINEAR_STORE, F32_OUT, 257},
        {DTYPE_BF16, 136, 1000, LINEAR_STORE, BIAS, 600},
        {DTYPE_BF16, 2304, 64, LINEAR_RESIDUAL, INT4_BY_96 | NORMED_OUT, 129},
        {DTYPE_BF16, 2304, 40, LINEAR_STORE, INT8_BY_ROW, 33},
        {DTYPE_BF16, 2304, 40, LINEAR_STORE, INT4_BY_128, 129},
        {DTYPE_F16, 576, 40, LINEAR_SWIGLU, FP8_BY_128, 33},
        {DTYPE_BF16, 576, 40, LINEAR_STORE, MXFP4, 33},
    };
    const Device *device = *state;
    int failures = 0;
    for (size_t i = 0; i < (device->quick ? 1 : COUNT_OF(deterministic_cases)); i++)
        failures += compare_row_counts(device, &deterministic_cases[i]);
    assert_int_equal(failures, 0);
}

int main(int argc, char **argv)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(test_every_shape_matches_the_reference),
        cmocka_unit_test(test_deterministic_rows_keep_their_bits),
    };
    return run_op_tests(argc, argv, tests, COUNT_OF(tests));
}
