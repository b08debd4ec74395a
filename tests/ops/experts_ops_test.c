/* OP_EXPERTS. The logits are given, and a row whose choice is near a tie is drawn again, so no rounding can change the
 * routing. Rows do not depend on each other, so one reference serves every row count and every kind of tile. */
#include "tests/ops/coded_weight.h"
#include "tests/ops/experts_reference.h"
#include "tests/ops/reference.h"
#include "tests/ops/rig.h"

typedef enum {
    BIAS = 1 << 0,
    ADDEND = 1 << 1,
    PARTIAL = 1 << 2,    /* to `out`, not into the residual */
    NORMED_OUT = 1 << 3, /* which both backends leave finished */
    TIED = 1 << 4,       /* every third row has equal logits, which crowds the first experts */
    QUICK = 1 << 5,
    GPU_ONLY = 1 << 6,
} Feature;

typedef struct {
    const char *name;
    DType dtype;
    Routing routing;
    int32_t hidden_width, width;
    int32_t first_expert, held_experts, shared_experts;
    unsigned features;
    int32_t most_rows;
} Case;

#define SOFTMAX(experts, chosen, renormalized)                            \
    {                                                                     \
        experts, chosen, 1, 1, .renormalizes = (renormalized), .scale = 1 \
    }
#define BY_BEST(experts, chosen, groups, kept)     \
    {                                              \
        experts, chosen, groups, kept, .scale = 16 \
    }
#define BY_TWO(experts, chosen, groups, kept)                 \
    {                                                         \
        experts, chosen, groups, kept, true, true, true, 2.5f \
    }

// clang-format off
static const Case cases[] = {
    {"Mixtral", DTYPE_BF16, SOFTMAX(8, 2, true), 136, 200, 0, 8, 0, NORMED_OUT | TIED | QUICK, 600},
    {"Qwen3", DTYPE_BF16, SOFTMAX(128, 8, true), 64, 24, 0, 128, 0, NORMED_OUT, 257},
    {"V2-Lite", DTYPE_F16, SOFTMAX(6, 3, false), 264, 72, 0, 6, 2, NORMED_OUT, 257},
    {"V2", DTYPE_BF16, BY_BEST(160, 6, 8, 3), 32, 16, 0, 160, 2, TIED, 129},
    {"V3", DTYPE_BF16, BY_TWO(256, 8, 8, 4), 72, 8, 0, 256, 1, BIAS | PARTIAL | QUICK, 129},
    {"V3, a part", DTYPE_BF16, BY_TWO(16, 4, 4, 2), 128, 64, 6, 2, 0, BIAS | ADDEND | PARTIAL | QUICK, 257},
    {"the most terms", DTYPE_F32, BY_TWO(512, 30, 32, 9), 8, 8, 0, 512, 2, BIAS | NORMED_OUT, 33},
    {"every expert", DTYPE_F32, SOFTMAX(3, 3, false), 136, 72, 0, 3, 0, ADDEND | QUICK, 129},
    {"a long step", DTYPE_BF16, SOFTMAX(4, 1, false), 16, 16, 0, 4, 1, NORMED_OUT, 2100},
    {"FP8", DTYPE_BF16, SOFTMAX(4, 2, true), 136, 40, 0, 4, 1, FP8_BY_128 | NORMED_OUT | TIED, 129},
    {"int8, a part", DTYPE_F16, SOFTMAX(8, 2, true), 64, 32, 4, 4, 0, INT8_BY_ROW | PARTIAL, 33},
    {"int4", DTYPE_BF16, SOFTMAX(4, 2, true), 192, 104, 0, 4, 0, INT4_BY_96 | REORDERED | QUICK, 33},
    {"int4 in tiles", DTYPE_BF16, SOFTMAX(4, 2, true), 328, 136, 0, 4, 1, INT4_BY_128 | NORMED_OUT, 129},
    {"MXFP4", DTYPE_BF16, SOFTMAX(4, 2, true), 96, 64, 0, 4, 0, MXFP4 | NORMED_OUT, 33},
    {"wide", DTYPE_BF16, SOFTMAX(16, 2, true), 2048, 256, 0, 16, 1, NORMED_OUT | GPU_ONLY, 257},
    {"many items", DTYPE_BF16, SOFTMAX(128, 4, true), 520, 136, 0, 128, 0, PARTIAL | GPU_ONLY, 600},
};
// clang-format on

static const int32_t row_counts[] = {1, 2, 8, 9, 32, 33, 129, 257, 600, 2100};
static const ExpertTiles every_tile[] = {{0}, {8, 2, 12}, {16, 3, 2}, {32, 12, 3}, {64, 4, 4}, {128, 4, 2}, {64, 0, 0}};

/* Far above what float32 can move a rank by. */
static const double GAP_MIN = 1e-5;
static const float EPSILON = 1e-5f;

typedef struct {
    const Case *c;
    Rig *rig;
    Array *zeros, *any_weight, *in, *in_norm, *logits, *bias, *gate_up, *down, *addend, *out, *out_norm, *normed;
    Op ops[2];
    double *expected, *variances;
} Layer;

/* A product with zeros makes the input. It changes no value, but may leave the norm for the experts to finish. */
static void declare_layer(Layer *layer)
{
    const Case *c = layer->c;
    Rig *rig = layer->rig;
    int32_t rows = c->most_rows, hidden = c->hidden_width, places = c->held_experts + c->shared_experts;
    layer->zeros = rig_array(rig, rig->activation_dtype, rows, 8);
    layer->any_weight = rig_array(rig, rig->dtype, hidden, 8);
    layer->in = rig_array(rig, DTYPE_F32, rows, hidden);
    layer->in_norm = rig_array(rig, rig->dtype, 1, hidden);
    layer->logits = rig_array(rig, DTYPE_F32, rows, ROUND_UP(c->routing.experts, 8));
    layer->bias = c->features & BIAS ? rig_array(rig, DTYPE_F32, 1, c->routing.experts) : NULL;
    layer->gate_up = rig_weight(rig, c->features, places, 2 * c->width, hidden);
    layer->down = rig_weight(rig, c->features, places, hidden, c->width);
    layer->addend = c->features & ADDEND ? rig_array(rig, rig->activation_dtype, rows, hidden) : NULL;
    layer->out = rig_array(rig, c->features & PARTIAL ? rig->activation_dtype : DTYPE_F32, rows, hidden);
    layer->out_norm = c->features & NORMED_OUT ? rig_array(rig, rig->dtype, 1, hidden) : NULL;
    layer->normed = c->features & NORMED_OUT ? rig_array(rig, rig->activation_dtype, rows, hidden) : NULL;

    ExpertsOp op = {c->routing,
                    rig_normed(rig, rows, hidden),
                    tensor_of(layer->logits),
                    tensor_of(layer->bias),
                    c->first_expert,
                    c->held_experts,
                    c->shared_experts,
                    tensor_of(layer->gate_up),
                    tensor_of(layer->down),
                    .addend = tensor_of(layer->addend)};
    if (c->features & PARTIAL)
        op.out = tensor_of(layer->out);
    else
        op.update = (ResidualUpdate){
            tensor_of(layer->out), tensor_of(layer->out_norm), {tensor_of(layer->normed), NULL, EPSILON}};
    LinearOp producer = {.in.values = tensor_of(layer->zeros),
                         .weight = tensor_of(layer->any_weight),
                         .epilogue = LINEAR_RESIDUAL,
                         .update = {tensor_of(layer->in), tensor_of(layer->in_norm), op.in}};
    layer->ops[0] = (Op){OP_LINEAR, "producer", .linear = producer};
    layer->ops[1] = (Op){OP_EXPERTS, "subject", .experts = op};
}

static double route_row(const Layer *layer, size_t row, double *weights)
{
    return reference_route(weights, &layer->c->routing, layer->logits->given + row * layer->logits->tensor.columns,
                           layer->bias ? layer->bias->given : NULL);
}

static void draw_logits(Layer *layer, size_t row)
{
    size_t columns = layer->logits->tensor.columns;
    bool is_tied = layer->c->features & TIED && row % 3 == 1;
    double weights[EXPERTS_MAX];
    do
        for (size_t i = 0; i < columns; i++)
            layer->logits->given[row * columns + i] =
                is_tied ? 1 : (float)rig_random(layer->rig, 1 << 16) * 0x1p-14f - 2;
    while (!is_tied && route_row(layer, row, weights) < GAP_MIN);
}

static void expect_row(const Layer *layer, size_t row)
{
    const Case *c = layer->c;
    size_t hidden = c->hidden_width, first = row * hidden, matrix = hidden * c->width;
    double weights[EXPERTS_MAX], *in = NEW_ARRAY(double, hidden);
    route_row(layer, row, weights);
    reference_widen(in, layer->in->given + first, c->hidden_width);
    reference_norm(in, layer->in_norm->given, layer->ops[1].experts.in.epsilon, c->hidden_width);
    for (size_t i = first; i < first + hidden; i++)
        layer->expected[i] = (double)layer->out->given[i] + (layer->addend ? layer->addend->given[i] : 0);
    for (int32_t place = 0; place < c->held_experts + c->shared_experts; place++) {
        ReferenceExpert expert = {layer->gate_up->given + matrix * 2 * place, layer->down->given + matrix * place,
                                  c->hidden_width, c->width};
        double weight = place < c->held_experts ? weights[c->first_expert + place] : 1;
        if (weight != 0)
            reference_expert(layer->expected + first, layer->variances + first, &expert, in, weight);
    }
    free(in);
}

static Layer open_layer(const Device *device, const Case *c, BackendConfig config)
{
    config.dtype = c->dtype;
    Rig *rig = rig_open(device, config, "%s", c->name);
    Layer layer = {.c = c, .rig = rig};
    declare_layer(&layer);
    BatchLimits limits = {.rows = c->most_rows,
                          .slots = 1,
                          .logit_rows = 1,
                          .page_tokens = rig_page_tokens(rig, 16),
                          .pages_per_slot = 1};
    rig_prepare(rig, (OpList){layer.ops, COUNT_OF(layer.ops)}, (OpList){0}, limits, 1);

    array_fill(rig, layer.zeros, 0, 0);
    array_fill(rig, layer.any_weight, 0, 1);
    array_fill(rig, layer.in_norm, 1, 0.25f);
    array_fill(rig, layer.out_norm, 1, 0.25f);
    array_fill(rig, layer.bias, -0.5f, 0.1f);
    weight_fill(rig, layer.gate_up, 1 / sqrtf(c->hidden_width));
    weight_fill(rig, layer.down, 1 / sqrtf(c->width));
    array_fill(rig, layer.addend, 0, 1);
    array_randomize(rig, layer.out, 0, c->features & PARTIAL ? 0 : 1);
    array_randomize(rig, layer.in, 0, 1);
    /* Rows of unlike size show a norm that was taken from the wrong row. */
    size_t values = (size_t)c->most_rows * c->hidden_width;
    for (size_t i = 0; i < values; i++)
        layer.in->given[i] *= 1 << i / c->hidden_width % 3;
    for (int32_t row = 0; row < c->most_rows; row++)
        draw_logits(&layer, row);

    layer.expected = NEW_ARRAY(double, values);
    layer.variances = NEW_ARRAY(double, values);
#pragma omp parallel for
    for (int32_t row = 0; row < c->most_rows; row++)
        expect_row(&layer, row);
    return layer;
}

static int close_layer(Layer *layer)
{
    free(layer->expected);
    free(layer->variances);
    return rig_close(layer->rig);
}

/* A rounding's deviation is at most 0.43 of its bound, and an input may be rounded twice, so 4.5 is over 7 deviations.
 * Sums and fast exponentials in f32 are good to about 2^-20. */
static void check_row(const Layer *layer, size_t row)
{
    Rig *rig = layer->rig;
    size_t hidden = layer->c->hidden_width, first = row * hidden;
    double rounding = fmax(rounding_of(rig->activation_dtype), 0x1p-20), *normed = NEW_ARRAY(double, hidden);
    for (size_t i = first; i < first + hidden; i++) {
        double error = 4.5 * rounding * sqrt(layer->variances[i]) + 0x1p-19 * fabsf(layer->out->given[i]);
        error += storing_error(fabs(layer->expected[i]) + error, layer->out->tensor.dtype) +
                 0x1p-21 * fabs(layer->expected[i]);
        expect_close(rig, "the sum", row, i - first, layer->out->found[i], layer->expected[i], error);
    }
    if (layer->normed) {
        reference_widen(normed, layer->out->found + first, (int32_t)hidden);
        reference_norm(normed, layer->out_norm->given, EPSILON, (int32_t)hidden);
        for (size_t i = 0; i < hidden; i++)
            expect_close(rig, "the norm", row, i, layer->normed->found[first + i], normed[i],
                         storing_error(normed[i], rig->activation_dtype) + 0x1p-19 * fabs(normed[i]));
    }
    free(normed);
}

static void run_layer(Layer *layer, ExpertTiles tiles, int32_t real_rows, int32_t rows, bool captured)
{
    Rig *rig = layer->rig;
    rig_situation(rig, "%d of %d rows, tiles of %d in %d stages, %s", real_rows, rows, tiles.tokens,
                  tiles.gate_up_stages, captured ? "captured" : "eager");
    array_send(rig, layer->in, real_rows, rows);
    array_send(rig, layer->logits, real_rows, rows);
    array_send(rig, layer->out, layer->c->features & PARTIAL ? 0 : real_rows, rows);
    if (layer->normed)
        array_send(rig, layer->normed, 0, rows);

    ExpertTuning tuning = {{{rows, tiles}}, .count = tiles.tokens > 0};
    Op tuned[] = {layer->ops[0], layer->ops[1]};
    tuned[1].experts.tuning = &tuning;
    OpList ops = {tuned, COUNT_OF(tuned)};
    Launch launch = {.batch = &rig->batch, .shape = {.rows = rows}};
    rig_run(rig, ops, &launch, captured ? rig_capture(rig, ops, &launch) : NULL);
    array_fetch(rig, layer->out, real_rows);
    if (layer->normed)
        array_fetch(rig, layer->normed, real_rows);
#pragma omp parallel for
    for (int32_t row = 0; row < real_rows; row++)
        check_row(layer, row);
}

static bool is_wanted(const Device *device, const Case *c, int32_t rows)
{
    return rows <= c->most_rows && (!device->quick || rows == 1 || rows == 9 || rows == 129);
}

static void test_every_routing_and_tile_matches_the_reference(void **state)
{
    const Device *device = *state;
    int failures = 0;
    for (const Case *c = cases; c < cases + COUNT_OF(cases); c++) {
        if ((c->features & GPU_ONLY && !device->is_cuda) || (device->quick && !(c->features & QUICK)))
            continue;
        Layer layer = open_layer(device, c, (BackendConfig){0});
        for (const int32_t *rows = row_counts; rows < row_counts + COUNT_OF(row_counts); rows++) {
            if (!is_wanted(device, c, *rows))
                continue;
            for (size_t i = 0; i < (device->is_cuda ? COUNT_OF(every_tile) : 1); i++)
                run_layer(&layer, every_tile[i], *rows, *rows, false);
            run_layer(&layer, every_tile[0], *rows - (*rows + 2) / 4, *rows, true);
        }
        failures += close_layer(&layer);
    }
    assert_int_equal(failures, 0);
}

static void test_deterministic_rows_keep_their_bits(void **state)
{
    const Device *device = *state;
    const Case *c = &cases[0];
    Layer whole = open_layer(device, c, (BackendConfig){.deterministic = true, .thread_count = 1});
    Layer part = open_layer(device, c, (BackendConfig){.deterministic = true});
    run_layer(&whole, every_tile[0], c->most_rows, c->most_rows, false);
    for (const int32_t *rows = row_counts; rows < row_counts + COUNT_OF(row_counts); rows++) {
        if (!is_wanted(device, c, *rows))
            continue;
        run_layer(&part, every_tile[0], *rows, *rows, false);
        expect_same_bits(part.rig, "the deterministic sum", part.out->found, whole.out->found,
                         (size_t)*rows * c->hidden_width);
    }
    assert_int_equal(close_layer(&whole) + close_layer(&part), 0);
}

int main(int argc, char **argv)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(test_every_routing_and_tile_matches_the_reference),
        cmocka_unit_test(test_deterministic_rows_keep_their_bits),
    };
    return run_op_tests(argc, argv, tests, COUNT_OF(tests));
}
