/* OP_LATENT_ATTENTION. The output is checked against the device's own entries. */
#include <string.h>

#include "tests/ops/reference.h"
#include "tests/ops/sights.h"

typedef enum {
    STACKED = 1 << 0, /* queries and latents are one tensor */
    FAR_PAGES = 1 << 1,
    NAMED = 1 << 2, /* on a GPU, the reference backend and the hybrids too */
    GPU_ONLY = 1 << 3,
    QUICK = 1 << 4,
} Feature;

typedef struct {
    DType dtype;
    int32_t heads, rotated_width;
    LatentSpec latent;
    int32_t page_tokens; /* where the backend leaves a choice */
    unsigned features;
    int32_t chosen_count;
    MaskRule mask;
    DType kv_dtype; /* if it has 8 bits */
} Model;

static const Model models[] = {
    {DTYPE_BF16, 3, 64, {512, 128, 128}, 16, .features = STACKED | FAR_PAGES | NAMED | QUICK},
    {DTYPE_F16, 2, 8, {72, 24, 40}, 1, .features = STACKED},
    {DTYPE_F32, 5, 16, {32, 16, 8}, 64, .features = QUICK},
    {DTYPE_BF16, 16, 64, {512, 128, 128}, 64, .features = STACKED | GPU_ONLY},
    {DTYPE_F16, 72, 64, {512, 128, 128}, 64, .features = GPU_ONLY | QUICK},
    {DTYPE_BF16, 128, 64, {512, 128, 128}, 64, .features = GPU_ONLY},
    {DTYPE_F32, 3, 16, {32, 16, 8}, 4, QUICK, .chosen_count = 70},
    {DTYPE_BF16, 2, 16, {32, 16, 8}, 16, STACKED, .mask = MASK_SPANS},
    {DTYPE_BF16, 72, 64, {512, 128, 128}, 64, FAR_PAGES | NAMED | GPU_ONLY | QUICK, .chosen_count = 300},
    {DTYPE_F16, 16, 64, {512, 128, 128}, 64, STACKED | GPU_ONLY, .chosen_count = 128},
    {DTYPE_BF16, 16, 64, {512, 128, 128}, 64, GPU_ONLY, .chosen_count = 100, .kv_dtype = DTYPE_E4M3},
    {DTYPE_BF16, 2, 8, {40, 16, 8}, 16, STACKED, .kv_dtype = DTYPE_E4M3},
    {DTYPE_BF16, 16, 64, {512, 128, 128}, 64, NAMED | GPU_ONLY | QUICK, .kv_dtype = DTYPE_E4M3},
    {DTYPE_F16, 16, 64, {512, 128, 128}, 64, GPU_ONLY, .kv_dtype = DTYPE_E5M2},
    {DTYPE_F16, 16, 64, {512, 96, 40}, 64, STACKED | GPU_ONLY | QUICK, .mask = MASK_SPANS},
};

enum {
    WIDTH_MAX = 576,
};

typedef struct {
    Rig *rig;
    AttentionSpec spec;
    Pool pool;
    Array *frequencies, *angles, *queries, *latents, *norm, *expansion, *out;
    Sights sights;
    Op ops[4];
} Layer;

static const float NORM_EPSILON = 0.25f;

static void open_layer(Layer *layer, const Device *device, const Model *model, BackendConfig config)
{
    config.dtype = model->dtype;
    Rig *rig = rig_open(device, config, "%d heads, a latent of %d, %s prefill and %s decode%s", model->heads,
                        model->latent.width, config.prefill_attention_backend ? "reference" : "default",
                        config.decode_attention_backend ? "reference" : "default",
                        config.deterministic ? ", deterministic" : "");
    const LatentSpec *latent = &model->latent;
    int32_t rotated = model->rotated_width, entry = latent->width + rotated;
    int32_t queries = model->heads * (latent->key_width + rotated);
    AttentionSpec spec = {
        model->heads,       1, rotated, 1 / sqrtf(latent->key_width + rotated), model->dtype, .latent = *latent,
        .mask = model->mask};
    spec.kv_dtype = dtype_is_fp8(model->kv_dtype) ? model->kv_dtype : model->dtype;
    *layer = (Layer){rig, .spec = spec};
    layer->frequencies = rig_array(rig, DTYPE_F32, 1, rotated / 2);
    layer->angles = rig_array(rig, DTYPE_F32, ROWS_MAX, rotated);
    bool is_stacked = model->features & STACKED;
    layer->queries = rig_array(rig, rig->activation_dtype, ROWS_MAX, queries + (is_stacked ? entry : 0));
    layer->latents = is_stacked ? layer->queries : rig_array(rig, rig->activation_dtype, ROWS_MAX, entry);
    layer->norm = rig_array(rig, rig->dtype, 1, latent->width);
    layer->expansion =
        rig_array(rig, rig->dtype, model->heads * (latent->key_width + latent->value_width), latent->width);
    layer->out = rig_array(rig, rig->activation_dtype, ROWS_MAX, model->heads * latent->value_width);
    pool_declare(&layer->pool, rig, model->page_tokens, 1, entry, model->features & FAR_PAGES);
    layer->pool.kv->tensor.dtype = spec.kv_dtype;
    layer->sights = sights_declare(&layer->pool, spec, model->chosen_count);

    layer->ops[0] = (Op){.kind = OP_BEGIN_STEP, .label = "begin"};
    layer->ops[1] = (Op){OP_ROPE_ANGLES, "angles",
                         .rope_angles = {tensor_of(layer->frequencies), 1.125f, tensor_of(layer->angles)}};
    layer->ops[2] = (Op){OP_PLAN_ATTENTION, "plan", .plan_attention = spec};
    layer->ops[3] =
        (Op){OP_LATENT_ATTENTION, "attention",
             .latent_attention = {spec, tensor_of(layer->queries), tensor_of(layer->latents), tensor_of(layer->norm),
                                  NORM_EPSILON, tensor_of(layer->expansion), tensor_of(layer->angles),
                                  tensor_of(layer->pool.kv), tensor_of(layer->out),
                                  .chosen_tokens = tensor_if_used(&layer->sights.chosen_tokens),
                                  .block_mask = tensor_if_used(&layer->sights.block_mask)}};
    pool_prepare(&layer->pool, (OpList){layer->ops, COUNT_OF(layer->ops)});

    for (int32_t i = 0; i < rotated / 2; i++)
        layer->frequencies->given[i] = powf(10000, -2.0f * i / rotated);
    array_send(rig, layer->frequencies, 1, 1);
    array_fill(rig, layer->norm, 1.125f, 0.25f);
    array_fill(rig, layer->expansion, 0, 1 / sqrtf(latent->width));
    array_randomize(rig, layer->queries, 0, 1.25f);
    array_randomize(rig, layer->latents, 0, 1.25f);
}

static int close_layer(Layer *layer)
{
    pool_release(&layer->pool);
    return rig_close(layer->rig);
}

static const float *given_row(const Array *array, size_t row)
{
    return array->given + row * array->tensor.columns;
}

static const float *found_entry(const Layer *layer, size_t row, int32_t position)
{
    return layer->pool.kv->found + pool_offset(&layer->pool, layer->pool.row_slot[row], position, 0);
}

static void rotate_neighbours(double *out, const float *in, const Layer *layer, size_t row)
{
    size_t pairs = layer->spec.head_width / 2;
    const float *angles = layer->angles->found + row * 2 * pairs;
    for (size_t i = 0; i < pairs; i++) {
        double x = in[2 * i], y = in[2 * i + 1];
        out[2 * i] = x * angles[i] - y * angles[pairs + i];
        out[2 * i + 1] = y * angles[i] + x * angles[pairs + i];
    }
}

/* The error of f32 arithmetic scales with a rotated pair, rather than with one value. */
static void check_entry(const Layer *layer, size_t row)
{
    int32_t width = layer->spec.latent.width, entry_width = latent_entry_width(&layer->spec);
    const float *in = given_row(layer->latents, row + 1) - entry_width;
    double expected[WIDTH_MAX];
    reference_widen(expected, in, width);
    reference_norm(expected, layer->norm->given, NORM_EPSILON, width);
    rotate_neighbours(expected + width, in + width, layer, row);
    const float *found = found_entry(layer, row, layer->pool.row_position[row]);
    for (int32_t i = 0; i < entry_width; i++) {
        double error = 0x1p-20 * hypot(expected[i], expected[i ^ 1]);
        expect_close(layer->rig, "the entry", row, i, found[i], expected[i],
                     error + storing_error(fabs(expected[i]) + error, layer->spec.kv_dtype));
    }
}

static void absorb_query(double *out, const Layer *layer, size_t row, size_t head)
{
    const LatentSpec *latent = &layer->spec.latent;
    const float *query = given_row(layer->queries, row) + head * latent_query_width(&layer->spec);
    memset(out, 0, latent->width * sizeof *out);
    for (int32_t i = 0; i < latent->key_width; i++) {
        const float *weights = given_row(layer->expansion, head * (latent->key_width + latent->value_width) + i);
        for (int32_t column = 0; column < latent->width; column++)
            out[column] += (double)query[i] * weights[column];
    }
    rotate_neighbours(out + latent->width, query + latent->key_width, layer, row);
}

/* Either the absorbed query or the expanded key is rounded, which moves each score by about 0.4 roundings times its
 * spread. Each probability is rounded, and so is the mix of latents or else each value: 4 roundings times the sum of
 * these spreads is over 6 deviations. Where one token has nearly all the weight, its probability, its value and the
 * output are rounded once each. Four f32 sums lie on the way, whose errors grow as the root of their lengths. */
static void check_output(const Layer *layer, size_t row, size_t head)
{
    const LatentSpec *latent = &layer->spec.latent;
    int32_t seen[LENGTH_MAX], tokens = sights_list(&layer->sights, (int32_t)row, seen);
    const float *entries[LENGTH_MAX];
    for (int32_t t = 0; t < tokens; t++)
        entries[t] = found_entry(layer, row, seen[t]);
    double query[WIDTH_MAX];
    Dot mix[WIDTH_MAX];
    absorb_query(query, layer, row, head);
    AttentionSpec wide_head = {.head_width = latent_entry_width(&layer->spec), .scale = layer->spec.scale};
    double score_spread = reference_attend(mix, query, entries, entries, tokens, &wide_head);

    DType dtype = layer->out->tensor.dtype;
    double rounding = rounding_of(dtype) +
                      rounding_of(DTYPE_F32) * sqrt(latent->key_width + wide_head.head_width + tokens + latent->width);
    for (int32_t i = 0; i < latent->value_width; i++) {
        const float *weights =
            given_row(layer->expansion, (head + 1) * latent->key_width + head * latent->value_width + i);
        double sum = 0, squares = 0;
        for (int32_t column = 0; column < latent->width; column++) {
            sum += weights[column] * mix[column].sum;
            squares += pow(weights[column] * mix[column].spread, 2);
        }
        double error = 4 * rounding * (1 + score_spread) * sqrt(squares);
        size_t column = head * latent->value_width + i;
        expect_close(layer->rig, "the output", row, column,
                     layer->out->found[row * layer->out->tensor.columns + column], sum,
                     error + 3 * storing_error(sum, dtype));
    }
}

static void check_layer(const Layer *layer)
{
    const Pool *pool = &layer->pool;
    size_t heads = layer->spec.query_heads, count = pool->rows * heads, tokens = 0;
    for (int32_t row = 0; row < pool->rows; row++) {
        tokens += pool->row_position[row] + 1;
        check_entry(layer, row);
    }
    pool_check_old_kv(pool);
    expect_finite(layer->rig, "the output", layer->out, pool->rows);
    if (count == 0)
        return;
    size_t cost = (tokens / pool->rows + layer->spec.latent.key_width) * layer->spec.latent.width / 2;
    size_t stride = rig_sample_stride(layer->rig, count, cost);
#pragma omp parallel for schedule(dynamic)
    for (size_t i = (count - 1) % stride; i < count; i += stride)
        check_output(layer, i / heads, i % heads);
}

static void run_step(Layer *layer, Shape shape, int32_t rows, bool captured)
{
    Rig *rig = layer->rig;
    Launch launch = {&rig->batch, .shape = captured ? captured_shape(shape) : shape};
    sights_send(&layer->sights);
    array_send(rig, layer->queries, rows, shape.rows);
    array_send(rig, layer->latents, rows, shape.rows);
    array_send(rig, layer->out, 0, shape.rows);
    OpList ops = {layer->ops, COUNT_OF(layer->ops)};
    rig_run(rig, ops, &launch, captured ? rig_capture(rig, ops, &launch) : NULL);
    array_fetch(rig, layer->out, rows);
}

/* On a GPU, what the host says of the long sequences decides whether they are expanded or absorbed. */
typedef enum {
    TRUE_LENGTHS,
    CAPTURED,
    OVERSTATED_LENGTHS,
} Telling;

static void run_scenario(Layer *layer, const Scenario *scenario, Telling telling)
{
    static const char *const NAMES[] = {"eager", "captured", "with overstated lengths"};
    Pool *pool = &layer->pool;
    rig_situation(layer->rig, "%s, %s", scenario->name, NAMES[telling]);
    Shape shape = pool_send_scenario(pool, scenario);
    if (telling == OVERSTATED_LENGTHS) {
        if (!shape.has_long)
            return;
        shape.long_pages += 30;
        shape.long_pairs = INT32_MAX;
    }
    run_step(layer, shape, pool->rows, telling == CAPTURED);
    array_fetch(layer->rig, layer->angles, pool->rows);
    array_fetch(layer->rig, pool->kv, pool->pages_in_play);
    check_layer(layer);
}

static int run_models(const Device *device, unsigned needed_features, BackendConfig config, Telling last_telling)
{
    int failures = 0;
    needed_features |= device->quick ? QUICK : 0;
    for (const Model *model = models; model < models + COUNT_OF(models); model++) {
        if ((model->features & needed_features) != needed_features || (model->features & GPU_ONLY && !device->is_cuda))
            continue;
        Layer layer;
        open_layer(&layer, device, model, config);
        for (const Scenario *scenario = scenarios; scenario < scenarios + scenario_count; scenario++)
            for (Telling telling = 0; telling <= last_telling && (scenario->quick || !device->quick); telling++)
                run_scenario(&layer, scenario, telling);
        failures += close_layer(&layer);
    }
    return failures;
}

static void test_default_backend_matches_the_reference(void **state)
{
    const Device *device = *state;
    assert_int_equal(run_models(device, 0, (BackendConfig){0}, device->is_cuda ? OVERSTATED_LENGTHS : TRUE_LENGTHS), 0);
}

static void test_hybrids_match_the_reference(void **state)
{
    const Device *device = *state;
    if (!device->is_cuda)
        skip();
    assert_int_equal(run_models(device, NAMED, (BackendConfig){.prefill_attention_backend = "reference"}, CAPTURED), 0);
    assert_int_equal(run_models(device, NAMED, (BackendConfig){.decode_attention_backend = "reference"}, CAPTURED), 0);
}

static void drop_rows(Array *array, int32_t rows)
{
    memmove(array->given, given_row(array, rows), sizeof(float) * (ROWS_MAX - rows) * array->tensor.columns);
}

/* A prompt runs whole, beside other sequences. Then its pieces run alone. */
static void test_a_row_keeps_its_bits_in_any_step(void **state)
{
    static const Scenario whole = {.runs = {{300, 1, 2, 1, 0}, {500, 200, 1, 0, 0}}};
    static const int32_t pieces[] = {1, 1, 9, 1, 130, 58};
    Layer layer;
    open_layer(&layer, *state, &models[0], (BackendConfig){.deterministic = true});
    Pool *pool = &layer.pool;
    Shape shape = pool_send_scenario(pool, &whole);
    run_step(&layer, shape, pool->rows, false);
    size_t columns = layer.out->tensor.columns;
    float *expected = memory_copy(layer.out->found, pool->rows * columns * sizeof(float));

    int32_t row = whole.runs[0].copies;
    drop_rows(layer.queries, row);
    for (size_t i = 0; i < COUNT_OF(pieces); row += pieces[i++]) {
        rig_situation(layer.rig, "%d rows from position %d", pieces[i], pool->row_position[row]);
        Step step = {0};
        step_add(&step, pool->row_slot[row], pool->row_position[row], NULL, pieces[i]);
        run_step(&layer, pool_send_step(pool, &step), pieces[i], false);
        expect_same_bits(layer.rig, "the output", layer.out->found, expected + row * columns, pieces[i] * columns);
        drop_rows(layer.queries, pieces[i]);
    }
    free(expected);
    assert_int_equal(close_layer(&layer), 0);
}

int main(int argc, char **argv)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(test_default_backend_matches_the_reference),
        cmocka_unit_test(test_hybrids_match_the_reference),
        cmocka_unit_test(test_a_row_keeps_its_bits_in_any_step),
    };
    return run_op_tests(argc, argv, tests, COUNT_OF(tests));
}
