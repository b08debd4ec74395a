/* OP_ROPE_ANGLES and OP_ATTENTION. The angles, the KV and the output are each checked against the device's own result
 * for the stage before. */
#include "tests/ops/reference.h"
#include "tests/ops/sights.h"

typedef enum {
    QK_NORM = 1 << 0,
    FAR_PAGES = 1 << 1, /* the pages in use lie past 2^32 bytes, and so past 2^31 elements */
    REFERENCE = 1 << 2, /* on a GPU, the reference attention backend too */
    AMPERE = 1 << 3,    /* and the one for sm_80, which a newer GPU would not pick */
    GPU_ONLY = 1 << 4,
    QUICK = 1 << 5,
    FLEX = 1 << 6, /* on a GPU, the flex backend by name too */
    SINKS = 1 << 7,
    WINDOW_PAGES = 1 << 8,
    KV_SCALES = 1 << 9,
} Feature;

typedef struct {
    DType dtype;
    int32_t query_heads, kv_heads, width;
    int32_t page_tokens; /* where the backend leaves a choice */
    unsigned features;
    int32_t window_tokens;
    float soft_cap;
    MaskRule mask;  /* one that needs bits gets random ones */
    DType kv_dtype; /* if it has 8 bits */
} Model;

static const Model models[] = {
    {DTYPE_BF16, 2, 2, 64, 1, .features = AMPERE},
    {DTYPE_BF16, 4, 2, 128, 16, .features = QK_NORM | AMPERE | REFERENCE | FLEX | QUICK},
    {DTYPE_BF16, 9, 3, 64, 64, .features = AMPERE | FLEX | QUICK},
    {DTYPE_BF16, 8, 2, 128, 128, .features = FAR_PAGES | FLEX | AMPERE | REFERENCE},
    {DTYPE_BF16, 7, 1, 64, 4, .features = QK_NORM},
    {DTYPE_BF16, 16, 1, 128, 16, .features = AMPERE},
    {DTYPE_BF16, 4, 2, 24, 16, .features = QK_NORM},
    {DTYPE_F16, 7, 1, 128, 16, .features = QK_NORM | AMPERE | FLEX | QUICK},
    {DTYPE_F16, 8, 1, 64, 8, .features = REFERENCE},
    {DTYPE_F32, 3, 1, 64, 16, .features = QK_NORM | QUICK},
    {DTYPE_F32, 2, 1, 256, 2, .features = 0},
    {DTYPE_BF16, 16, 8, 128, 64, .features = QK_NORM | GPU_ONLY},
    {DTYPE_F16, 32, 8, 64, 64, .features = GPU_ONLY},
    {DTYPE_BF16, 40, 8, 128, 64, .features = AMPERE | GPU_ONLY},
    {DTYPE_BF16, 24, 2, 64, 64, .features = QK_NORM | AMPERE | GPU_ONLY},
    {DTYPE_BF16, 3, 1, 64, 16, SINKS | WINDOW_PAGES | REFERENCE | QUICK, .window_tokens = 128},
    {DTYPE_F16, 2, 1, 64, 8, SINKS | REFERENCE | QUICK, .mask = MASK_SPANS},
    {DTYPE_F32, 2, 2, 24, 4, WINDOW_PAGES, .window_tokens = 37, .soft_cap = 1.5f, .mask = MASK_DOCUMENT},
    {DTYPE_BF16, 4, 2, 256, 64, QK_NORM | WINDOW_PAGES | FAR_PAGES | GPU_ONLY, .window_tokens = 1000, .soft_cap = 2},
    {DTYPE_BF16, 2, 1, 128, 16, QK_NORM | KV_SCALES | REFERENCE | FLEX | QUICK, .kv_dtype = DTYPE_E4M3},
    {DTYPE_BF16, 9, 3, 64, 64, KV_SCALES | GPU_ONLY | QUICK, .kv_dtype = DTYPE_E5M2},
    {DTYPE_BF16, 32, 8, 128, 64, KV_SCALES | FAR_PAGES | GPU_ONLY, .kv_dtype = DTYPE_E4M3},
    {DTYPE_F16, 24, 2, 64, 64, QK_NORM | KV_SCALES | GPU_ONLY, .kv_dtype = DTYPE_E4M3},
    {DTYPE_F16, 7, 1, 128, 64, GPU_ONLY, .kv_dtype = DTYPE_E5M2},
    {DTYPE_F16, 1, 1, 24, 4, .kv_dtype = DTYPE_E5M2},
    {DTYPE_F16, 8, 2, 64, 64, SINKS | GPU_ONLY, .window_tokens = 128, .kv_dtype = DTYPE_E5M2},
    {DTYPE_BF16, 4, 2, 256, 64, GPU_ONLY, .kv_dtype = DTYPE_E4M3},
    {DTYPE_F16, 2, 1, 256, 64, .features = GPU_ONLY | QUICK},
    {DTYPE_BF16, 64, 8, 64, 64, .features = SINKS | GPU_ONLY},
    {DTYPE_BF16, 80, 1, 128, 64, GPU_ONLY, .window_tokens = 300, .mask = MASK_DOCUMENT},
    {DTYPE_BF16, 4, 4, 128, 64, REFERENCE | GPU_ONLY, .mask = MASK_BIDIRECTIONAL},
};

enum {
    WIDTH_MAX = 256,
};

typedef struct {
    Rig *rig;
    AttentionSpec spec;
    Pool pool;
    Array *frequencies, *angles, *qkv, *query_norm, *key_norm, *out;
    Array *sinks, *kv_scales;
    Sights sights;
    Op ops[4];
} Layer;

static void open_layer(Layer *layer, const Device *device, const Model *model, BackendConfig config)
{
    config.dtype = model->dtype;
    Rig *rig =
        rig_open(device, config, "%d/%d heads of %d, features %#x, %s backend%s", model->query_heads, model->kv_heads,
                 model->width, model->features, config.attention_backend ? config.attention_backend : "default",
                 config.decode_attention_backend ? " in a hybrid" : "");
    int32_t width = model->width;
    AttentionSpec spec = {model->query_heads, model->kv_heads, width, 1 / sqrtf(width), .kv_dtype = model->dtype};
    spec.kv_dtype = dtype_is_fp8(model->kv_dtype) ? model->kv_dtype : model->dtype;
    spec.mask = model->mask;
    spec.window_tokens = model->window_tokens;
    spec.has_window_pages = model->features & WINDOW_PAGES;
    spec.soft_cap = model->soft_cap;
    *layer = (Layer){rig, .spec = spec};
    layer->frequencies = rig_array(rig, DTYPE_F32, 1, width / 2);
    layer->angles = rig_array(rig, DTYPE_F32, ROWS_MAX, width);
    layer->qkv = rig_array(rig, rig->activation_dtype, ROWS_MAX, (spec.query_heads + 2 * spec.kv_heads) * width);
    layer->out = rig_array(rig, rig->activation_dtype, ROWS_MAX, spec.query_heads * width);
    if (model->features & QK_NORM) {
        layer->query_norm = rig_array(rig, rig->dtype, 1, width);
        layer->key_norm = rig_array(rig, rig->dtype, 1, width);
    }
    pool_declare(&layer->pool, rig, model->page_tokens, 2 * spec.kv_heads, width, model->features & FAR_PAGES);
    layer->pool.kv->tensor.dtype = spec.kv_dtype;
    layer->pool.window_tokens = spec.has_window_pages ? spec.window_tokens : 0;
    layer->sinks = model->features & SINKS ? rig_array(rig, DTYPE_F32, 1, spec.query_heads) : NULL;
    layer->kv_scales = model->features & KV_SCALES ? rig_array(rig, DTYPE_F32, 1, KV_SCALE_COUNT) : NULL;
    layer->sights = sights_declare(&layer->pool, spec, 0);

    layer->ops[0] = (Op){.kind = OP_BEGIN_STEP, .label = "begin"};
    layer->ops[1] = (Op){OP_ROPE_ANGLES, "angles",
                         .rope_angles = {tensor_of(layer->frequencies), 1.125f, tensor_of(layer->angles)}};
    layer->ops[2] = (Op){OP_PLAN_ATTENTION, "plan", .plan_attention = spec};
    layer->ops[3] =
        (Op){OP_ATTENTION, "attention",
             .attention = {spec, tensor_of(layer->qkv), tensor_of(layer->query_norm), tensor_of(layer->key_norm), 0.25f,
                           tensor_of(layer->angles), tensor_of(layer->pool.kv), tensor_of(layer->out),
                           .sinks = tensor_of(layer->sinks), .block_mask = tensor_if_used(&layer->sights.block_mask),
                           .kv_scales = tensor_of(layer->kv_scales)}};
    pool_prepare(&layer->pool, (OpList){layer->ops, COUNT_OF(layer->ops)});

    for (int32_t i = 0; i < width / 2; i++)
        layer->frequencies->given[i] = powf(10000, -2.0f * i / width);
    array_send(rig, layer->frequencies, 1, 1);
    array_fill(rig, layer->query_norm, 1.25f, 0.25f);
    array_fill(rig, layer->key_norm, 0.875f, 0.25f);
    array_fill(rig, layer->sinks, 3, 2);
    if (layer->kv_scales) {
        layer->kv_scales->given[KV_SCALE_KEY] = 0.7f;
        layer->kv_scales->given[KV_SCALE_VALUE] = 1.3f;
        array_send(rig, layer->kv_scales, 1, 1);
    }
    array_randomize(rig, layer->qkv, 0, 1.25f);
}

static int close_layer(Layer *layer)
{
    pool_release(&layer->pool);
    return rig_close(layer->rig);
}

/* A float's cosine is good to a few units in the last place. */
static void check_angles(const Layer *layer, size_t row)
{
    size_t half = layer->spec.head_width / 2;
    const float *angles = layer->angles->found + row * 2 * half;
    double scale = layer->ops[1].rope_angles.scale;
    for (size_t i = 0; i < half; i++) {
        double angle = (float)layer->pool.row_position[row] * layer->frequencies->given[i];
        expect_close(layer->rig, "the cosine", row, i, angles[i], cos(angle) * scale, 0x1p-21);
        expect_close(layer->rig, "the sine", row, i, angles[half + i], sin(angle) * scale, 0x1p-21);
    }
}

/* `head` counts the query heads, then the key heads, then the value heads. */
static void expected_head(double *out, const Layer *layer, size_t row, int32_t head)
{
    const AttentionSpec *spec = &layer->spec;
    size_t width = spec->head_width;
    reference_widen(out, layer->qkv->given + row * layer->qkv->tensor.columns + head * width, spec->head_width);
    if (head >= spec->query_heads + spec->kv_heads)
        return;
    const Array *norm = head < spec->query_heads ? layer->query_norm : layer->key_norm;
    if (norm)
        reference_norm(out, norm->given, layer->ops[3].attention.norm_epsilon, spec->head_width);
    reference_rotate(out, layer->angles->found + row * width, spec->head_width);
}

static double kv_scale(const Layer *layer, KvScale which)
{
    return layer->kv_scales ? layer->kv_scales->given[which] : 1;
}

static void scale_head(double *head, double factor, int32_t width)
{
    for (int32_t i = 0; i < width; i++)
        head[i] *= factor;
}

/* A key may be rounded as an activation after its norm. That error, and f32's own, scale with the rotated pair. */
static void check_new_kv(const Layer *layer, size_t row)
{
    const AttentionSpec *spec = &layer->spec;
    int32_t width = spec->head_width;
    double rounding = (layer->key_norm ? rounding_of(layer->rig->activation_dtype) : 0) + 0x1p-21;
    for (int32_t head = 0; head < 2 * spec->kv_heads; head++) {
        double expected[WIDTH_MAX];
        expected_head(expected, layer, row, spec->query_heads + head);
        const float *found = layer->pool.kv->found +
                             pool_offset(&layer->pool, layer->pool.row_slot[row], layer->pool.row_position[row], head);
        bool is_key = head < spec->kv_heads;
        scale_head(expected, 1 / kv_scale(layer, is_key ? KV_SCALE_KEY : KV_SCALE_VALUE), width);
        for (int32_t i = 0; i < width; i++) {
            double error = is_key ? rounding * hypot(expected[i], expected[(i + width / 2) % width]) : 0;
            expect_close(layer->rig, is_key ? "the key" : "the value", row, head % spec->kv_heads * width + i, found[i],
                         expected[i], error + storing_error(fabs(expected[i]) + error, spec->kv_dtype));
        }
    }
}

/* The query may be rounded twice as an activation, which moves each score by about 0.6 roundings times its spread, and
 * each probability once, by 0.4; 4 times their sum is over 6 deviations. Exponentials and long f32 sums add 2^-20. The
 * output may be rounded as a partial result, and again when it is stored. */
static void check_output(const Layer *layer, size_t row, int32_t head)
{
    const AttentionSpec *spec = &layer->spec;
    int32_t seen[LENGTH_MAX], tokens = sights_list(&layer->sights, (int32_t)row, seen);
    int32_t kv_head = head / (spec->query_heads / spec->kv_heads);
    const float *keys[LENGTH_MAX], *values[LENGTH_MAX];
    for (int32_t t = 0; t < tokens; t++) {
        keys[t] = layer->pool.kv->found + pool_offset(&layer->pool, layer->pool.row_slot[row], seen[t], kv_head);
        values[t] = layer->pool.kv->found +
                    pool_offset(&layer->pool, layer->pool.row_slot[row], seen[t], spec->kv_heads + kv_head);
    }
    double query[WIDTH_MAX];
    Dot out[WIDTH_MAX];
    expected_head(query, layer, row, head);
    scale_head(query, kv_scale(layer, KV_SCALE_KEY), spec->head_width);
    double sink = layer->sinks ? layer->sinks->given[head] : -INFINITY;
    double score_spread = reference_attend_beside_sink(out, query, keys, values, tokens, spec, sink);

    DType dtype = layer->out->tensor.dtype;
    double rounding = rounding_of(dtype) + 0x1p-20;
    for (int32_t i = 0; i < spec->head_width; i++) {
        size_t column = head * spec->head_width + i;
        out[i].sum *= kv_scale(layer, KV_SCALE_VALUE);
        out[i].spread *= kv_scale(layer, KV_SCALE_VALUE);
        double error = 4 * rounding * (1 + score_spread) * out[i].spread + 2 * storing_error(out[i].sum, dtype);
        expect_close(layer->rig, "the output", row, column,
                     layer->out->found[row * layer->out->tensor.columns + column], out[i].sum, error);
    }
}

static void check_layer(const Layer *layer)
{
    size_t heads = layer->spec.query_heads, count = layer->pool.rows * heads, tokens = 0;
    for (int32_t row = 0; row < layer->pool.rows; row++)
        tokens += layer->pool.row_position[row] + 1;
#pragma omp parallel for
    for (int32_t row = 0; row < layer->pool.rows; row++) {
        check_angles(layer, row);
        check_new_kv(layer, row);
    }
    pool_check_old_kv(&layer->pool);
    expect_finite(layer->rig, "the output", layer->out, layer->pool.rows);
    if (count == 0)
        return;
    size_t stride = rig_sample_stride(layer->rig, count, tokens / layer->pool.rows * layer->spec.head_width);
#pragma omp parallel for schedule(dynamic)
    for (size_t i = (count - 1) % stride; i < count; i += stride)
        check_output(layer, i / heads, (int32_t)(i % heads));
}

static void run_scenario(Layer *layer, const Scenario *scenario, bool captured)
{
    Rig *rig = layer->rig;
    rig_situation(rig, "%s, %s", scenario->name, captured ? "captured" : "eager");
    Launch launch = {&rig->batch, .shape = pool_send_scenario(&layer->pool, scenario)};
    if (captured)
        launch.shape = captured_shape(launch.shape);
    sights_send(&layer->sights);
    array_send(rig, layer->qkv, layer->pool.rows, ROWS_MAX);
    array_send(rig, layer->angles, 0, launch.shape.rows);
    array_send(rig, layer->out, 0, launch.shape.rows);

    OpList ops = {layer->ops, COUNT_OF(layer->ops)};
    rig_run(rig, ops, &launch, captured ? rig_capture(rig, ops, &launch) : NULL);

    array_fetch(rig, layer->angles, layer->pool.rows);
    array_fetch(rig, layer->pool.kv, layer->pool.pages_in_play);
    array_fetch(rig, layer->out, layer->pool.rows);
    check_layer(layer);
}

static int run_models(const Device *device, unsigned needed_features, BackendConfig config)
{
    int failures = 0;
    needed_features |= device->quick ? QUICK : 0;
    for (const Model *model = models; model < models + COUNT_OF(models); model++) {
        if ((model->features & needed_features) != needed_features || (model->features & GPU_ONLY && !device->is_cuda))
            continue;
        Layer layer;
        open_layer(&layer, device, model, config);
        for (const Scenario *scenario = scenarios; scenario < scenarios + scenario_count; scenario++) {
            if (scenario->quick || !device->quick)
                run_scenario(&layer, scenario, false);
            if (scenario->quick && device->is_cuda)
                run_scenario(&layer, scenario, true);
        }
        failures += close_layer(&layer);
    }
    return failures;
}

static void test_default_backend_matches_the_reference(void **state)
{
    assert_int_equal(run_models(*state, 0, (BackendConfig){0}), 0);
}

static void test_named_backends_match_the_reference(void **state)
{
    const Device *device = *state;
    if (!device->is_cuda)
        skip();
    assert_int_equal(run_models(device, AMPERE, (BackendConfig){.attention_backend = "ampere"}), 0);
    assert_int_equal(run_models(device, FLEX, (BackendConfig){.attention_backend = "flex_attention"}), 0);
    assert_int_equal(run_models(device, REFERENCE, (BackendConfig){.attention_backend = "reference"}), 0);
}

static void test_hybrids_match_the_reference(void **state)
{
    const Device *device = *state;
    if (!device->is_cuda)
        skip();
    BackendConfig fast_prefill = {.decode_attention_backend = "reference"};
    BackendConfig fast_decode = {.attention_backend = "reference", .decode_attention_backend = "ampere"};
    assert_int_equal(run_models(device, REFERENCE | QUICK, fast_prefill), 0);
    assert_int_equal(run_models(device, REFERENCE | AMPERE | QUICK, fast_decode), 0);
    fast_decode.decode_attention_backend = "flex_attention";
    assert_int_equal(run_models(device, REFERENCE | QUICK, fast_decode), 0);
}

int main(int argc, char **argv)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(test_default_backend_matches_the_reference),
        cmocka_unit_test(test_named_backends_match_the_reference),
        cmocka_unit_test(test_hybrids_match_the_reference),
    };
    return run_op_tests(argc, argv, tests, COUNT_OF(tests));
}
