/* OP_ROPE_ANGLES and OP_ATTENTION. The angles, the KV and the output are each checked against the device's own result
 * for the stage before. */
#include <string.h>

#include "tests/ops/reference.h"
#include "tests/ops/step.h"

typedef enum {
    QK_NORM = 1 << 0,
    FAR_PAGES = 1 << 1, /* the pages in use lie past 2^32 bytes, and so past 2^31 elements */
    REFERENCE = 1 << 2, /* on a GPU, the reference attention backend too */
    AMPERE = 1 << 3,    /* and the one for sm_80, which a newer GPU would not pick */
    GPU_ONLY = 1 << 4,
    QUICK = 1 << 5,
} Feature;

typedef struct {
    DType dtype;
    int32_t query_heads, kv_heads, width;
    int32_t page_tokens; /* where the backend leaves a choice */
    unsigned features;
} Model;

static const Model models[] = {
    {DTYPE_BF16, 2, 2, 64, 1, AMPERE},
    {DTYPE_BF16, 4, 2, 128, 16, QK_NORM | AMPERE | REFERENCE | QUICK},
    {DTYPE_BF16, 9, 3, 64, 64, AMPERE | QUICK},
    {DTYPE_BF16, 8, 2, 128, 128, FAR_PAGES | AMPERE | REFERENCE},
    {DTYPE_BF16, 7, 1, 64, 4, QK_NORM},
    {DTYPE_BF16, 16, 1, 128, 16, AMPERE},
    {DTYPE_BF16, 4, 2, 24, 16, QK_NORM},
    {DTYPE_F16, 7, 1, 128, 16, QK_NORM | AMPERE | QUICK},
    {DTYPE_F16, 8, 1, 64, 8, REFERENCE},
    {DTYPE_F32, 3, 1, 64, 16, QK_NORM | QUICK},
    {DTYPE_F32, 2, 1, 256, 2, 0},
    {DTYPE_BF16, 16, 8, 128, 64, QK_NORM | GPU_ONLY},
    {DTYPE_F16, 32, 8, 64, 64, GPU_ONLY},
    {DTYPE_BF16, 40, 8, 128, 64, AMPERE | GPU_ONLY},
    {DTYPE_BF16, 24, 2, 64, 64, QK_NORM | AMPERE | GPU_ONLY},
};

/* `copies` sequences that each add `rows` to a cached prefix, the first `shared` tokens of which they have in common.
 * Each copy's prefix is `growth` longer than the last one's. */
typedef struct {
    int32_t cached, rows, copies, growth, shared;
} Run;

typedef struct {
    const char *name;
    bool quick;
    int32_t padding_rows;
    Run runs[12];
} Scenario;

static const Scenario scenarios[] = {
    {"no real rows", true, 4, {{0}}},
    {"a first token", false, 0, {{0, 1, 1, 0, 0}}},
    {"one long decode", false, 0, {{4099, 1, 1, 0, 0}}},
    {"decode at page edges", true, 3, {{14, 1, 3, 1, 0}, {62, 1, 4, 1, 0}, {126, 1, 3, 1, 0}, {255, 1, 2, 1, 0}}},
    {"skewed decode", false, 1, {{2, 1, 5, 9, 0}, {3500, 1, 1, 0, 0}, {1, 1, 1, 0, 0}, {511, 1, 2, 513, 0}}},
    {"wide decode", false, 10, {{0, 1, 70, 1, 0}, {5, 1, 100, 0, 0}, {0, 1, 60, 1, 0}, {1, 1, 50, 0, 0}}},
    {"short prompts", true, 0, {{0, 2, 1, 0, 0}, {0, 17, 1, 0, 0}, {0, 64, 1, 0, 0}, {0, 65, 1, 0, 0}}},
    {"a long prompt", false, 7, {{0, 700, 1, 0, 0}}},
    {"a few rows after a long prefix", false, 0, {{3001, 20, 1, 0, 0}}},
    {"chunks after prefixes",
     false,
     0,
     {{64, 128, 1, 0, 0}, {37, 129, 1, 0, 0}, {1500, 33, 1, 0, 0}, {63, 2, 3, 1, 0}}},
    {"mixed", true, 5, {{0, 1, 4, 97, 0}, {700, 1, 1, 0, 0}, {200, 70, 1, 0, 0}, {0, 31, 2, 1, 0}}},
    {"prefix groups", true, 2, {{9, 1, 1, 0, 0}, {192, 1, 5, 21, 192}, {70, 1, 2, 1, 0}, {530, 1, 2, 100, 512}}},
    {"many chunks", false, 0, {{0, 11, 50, 9, 0}}},
    {"a long chunk after a long prefix", false, 0, {{4000, 300, 1, 0, 0}}},
    {"several chunks after long prefixes", false, 0, {{2048, 3, 2, 127, 0}, {4200, 9, 1, 0, 0}}},
    {"a very wide prefix group", false, 6, {{640, 1, 200, 0, 640}, {1300, 1, 9, 50, 1280}}},
    {"a wide prefix group, and a chunk", false, 0, {{1024, 1, 37, 1, 1024}, {300, 40, 1, 0, 0}}},
};

enum {
    ROWS_MAX = 712,
    SLOTS = 288,
    LENGTH_MAX = 4352,
    POOL_TOKENS = 19200,
    WIDTH_MAX = 256,
};

typedef struct {
    Rig *rig;
    AttentionSpec spec;
    int32_t page_tokens;
    Array *frequencies, *angles, *qkv, *query_norm, *key_norm, *kv, *out;
    Op ops[4];
    float *kv_source; /* random values for a whole pool */

    /* Of the scenario. Pages are counted from kv->first_row. */
    int32_t *pages; /* [SLOTS][LENGTH_MAX] */
    int32_t pages_taken, pages_in_play;
    int32_t rows, row_slot[ROWS_MAX], row_position[ROWS_MAX];
} Layer;

static void open_layer(Layer *layer, const Device *device, const Model *model, const char *backend)
{
    Rig *rig = rig_open(device, (BackendConfig){.dtype = model->dtype, .attention_backend = backend},
                        "%d/%d heads of %d, features %#x, %s backend", model->query_heads, model->kv_heads,
                        model->width, model->features, backend ? backend : "default");
    int32_t width = model->width, page_tokens = rig_page_tokens(rig, model->page_tokens);
    AttentionSpec spec = {model->query_heads, model->kv_heads, width, 1 / sqrtf(width), .kv_dtype = model->dtype};
    *layer = (Layer){rig, spec, page_tokens, .pages = NEW_ARRAY(int32_t, (size_t)SLOTS * LENGTH_MAX)};
    layer->frequencies = rig_array(rig, DTYPE_F32, 1, width / 2);
    layer->angles = rig_array(rig, DTYPE_F32, ROWS_MAX, width);
    layer->qkv = rig_array(rig, rig->activation_dtype, ROWS_MAX, (spec.query_heads + 2 * spec.kv_heads) * width);
    layer->out = rig_array(rig, rig->activation_dtype, ROWS_MAX, spec.query_heads * width);
    if (model->features & QK_NORM) {
        layer->query_norm = rig_array(rig, rig->dtype, 1, width);
        layer->key_norm = rig_array(rig, rig->dtype, 1, width);
    }
    int32_t pages = MAX(POOL_TOKENS / page_tokens, 288);
    Array *kv = layer->kv = rig_array(rig, rig->dtype, pages, 2 * spec.kv_heads * page_tokens * width);
    kv->first_row = model->features & FAR_PAGES ? (int32_t)((1ull << 32) / tensor_row_bytes(&kv->tensor)) : 1;
    kv->tensor.rows += kv->first_row;

    layer->ops[0] = (Op){.kind = OP_BEGIN_STEP, .label = "begin"};
    layer->ops[1] = (Op){OP_ROPE_ANGLES, "angles",
                         .rope_angles = {tensor_of(layer->frequencies), 1.125f, tensor_of(layer->angles)}};
    layer->ops[2] = (Op){OP_PLAN_ATTENTION, "plan", .plan_attention = spec};
    layer->ops[3] =
        (Op){OP_ATTENTION, "attention",
             .attention = {spec, tensor_of(layer->qkv), tensor_of(layer->query_norm), tensor_of(layer->key_norm), 0.25f,
                           tensor_of(layer->angles), tensor_of(kv), tensor_of(layer->out)}};
    BatchLimits limits = {ROWS_MAX, SLOTS, 1, page_tokens, LENGTH_MAX / page_tokens};
    rig_prepare(rig, (OpList){layer->ops, COUNT_OF(layer->ops)}, (OpList){0}, limits, kv->tensor.rows);

    for (int32_t i = 0; i < width / 2; i++)
        layer->frequencies->given[i] = powf(10000, -2.0f * i / width);
    array_send(rig, layer->frequencies, 1, 1);
    array_fill(rig, layer->query_norm, 1.25f, 0.25f);
    array_fill(rig, layer->key_norm, 0.875f, 0.25f);
    array_randomize(rig, layer->qkv, 0, 1.25f);
    array_randomize(rig, kv, 0, 1);
    layer->kv_source = kv->given;
    kv->given = NEW_ARRAY(float, (size_t)pages * kv->tensor.columns);
}

static int close_layer(Layer *layer)
{
    free(layer->pages);
    free(layer->kv_source);
    return rig_close(layer->rig);
}

/* Where a token's head lies in the host copies of the pool. `head` counts the key heads, then the value heads. */
static size_t kv_offset(const Layer *layer, int32_t slot, int32_t position, size_t head)
{
    size_t page = layer->pages[slot * LENGTH_MAX + position / layer->page_tokens];
    return page * layer->kv->tensor.columns +
           (head * layer->page_tokens + position % layer->page_tokens) * layer->spec.head_width;
}

/* What a copy takes over from the one before it: whole pages only. */
static int32_t shared_tokens(const Layer *layer, const Run *run, int32_t copy)
{
    return copy ? run->shared - run->shared % layer->page_tokens : 0;
}

/* One more than the scenario needs, and odd, so that taking every second page visits all of them out of order. */
static int32_t count_pages_in_play(const Layer *layer, const Scenario *scenario)
{
    int32_t pages = 1;
    for (const Run *run = scenario->runs; run->copies; run++)
        for (int32_t copy = 0; copy < run->copies; copy++)
            pages += DIVIDE_UP(run->cached + copy * run->growth + run->rows - shared_tokens(layer, run, copy),
                               layer->page_tokens);
    CHECK((pages | 1) <= layer->kv->tensor.rows - layer->kv->first_row);
    return pages | 1;
}

static void add_sequence(Layer *layer, Step *step, int32_t cached, int32_t rows, int32_t shared)
{
    int32_t slot = SLOTS - 1 - (int32_t)step->sequences.count, *pages = &layer->pages[(size_t)slot * LENGTH_MAX];
    for (int32_t i = 0; i * layer->page_tokens < cached + rows; i++) {
        bool is_shared = i * layer->page_tokens < shared; /* with the sequence before, which has the next slot */
        pages[i] = is_shared ? pages[LENGTH_MAX + i] : 2 * ++layer->pages_taken % layer->pages_in_play;
        array_push(&step->writes, (PageWrite){slot, i, layer->kv->first_row + pages[i]});
    }
    for (int32_t position = shared; position < cached; position++) {
        for (int32_t head = 0; head < 2 * layer->spec.kv_heads; head++) {
            size_t offset = kv_offset(layer, slot, position, head);
            memcpy(layer->kv->given + offset, layer->kv_source + offset, layer->spec.head_width * sizeof(float));
        }
    }
    for (int32_t i = 0; i < rows; i++, layer->rows++) {
        layer->row_slot[layer->rows] = slot;
        layer->row_position[layer->rows] = cached + i;
    }
    step_add(step, slot, cached, NULL, rows);
}

static Shape send_scenario(Layer *layer, const Scenario *scenario)
{
    layer->rows = layer->pages_taken = 0;
    layer->pages_in_play = count_pages_in_play(layer, scenario);
    memset(layer->kv->given, 0xff, sizeof(float) * layer->pages_in_play * layer->kv->tensor.columns); /* NaN */
    Step step = {0};
    for (const Run *run = scenario->runs; run->copies; run++) {
        PrefixGroup group = {(int32_t)step.sequences.count, run->copies, run->shared / layer->page_tokens};
        if (group.page_count > 0)
            array_push(&step.groups, group);
        for (int32_t copy = 0; copy < run->copies; copy++)
            add_sequence(layer, &step, run->cached + copy * run->growth, run->rows, shared_tokens(layer, run, copy));
    }
    Shape shape = step_send(layer->rig, &step);
    shape.rows += scenario->padding_rows;
    shape.has_short |= layer->rows == 0;
    return shape;
}

/* A float's cosine is good to a few units in the last place. */
static void check_angles(const Layer *layer, size_t row)
{
    size_t half = layer->spec.head_width / 2;
    const float *angles = layer->angles->found + row * 2 * half;
    double scale = layer->ops[1].rope_angles.scale;
    for (size_t i = 0; i < half; i++) {
        double angle = (float)layer->row_position[row] * layer->frequencies->given[i];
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

/* A key may be rounded as an activation after its norm. That error, and f32's own, scale with the rotated pair. */
static void check_new_kv(const Layer *layer, size_t row)
{
    const AttentionSpec *spec = &layer->spec;
    int32_t width = spec->head_width;
    double rounding = (layer->key_norm ? rounding_of(layer->rig->activation_dtype) : 0) + 0x1p-21;
    for (int32_t head = 0; head < 2 * spec->kv_heads; head++) {
        double expected[WIDTH_MAX];
        expected_head(expected, layer, row, spec->query_heads + head);
        const float *found = layer->kv->found + kv_offset(layer, layer->row_slot[row], layer->row_position[row], head);
        bool is_key = head < spec->kv_heads;
        for (int32_t i = 0; i < width; i++) {
            double error = is_key ? rounding * hypot(expected[i], expected[(i + width / 2) % width]) : 0;
            expect_close(layer->rig, is_key ? "the key" : "the value", row, head % spec->kv_heads * width + i, found[i],
                         expected[i], error + storing_error(fabs(expected[i]) + error, spec->kv_dtype));
        }
    }
}

/* Page 0 of those in play belongs to no sequence. */
static void check_old_kv(const Layer *layer)
{
    const Array *kv = layer->kv;
    size_t columns = kv->tensor.columns;
#pragma omp parallel for
    for (size_t i = 0; i < layer->pages_in_play * columns; i++)
        if (isnan(kv->given[i]) ? i < columns && !isnan(kv->found[i]) : kv->found[i] != kv->given[i])
            rig_fail(layer->rig, "page %zu changed at %zu, from %g to %g", i / columns, i % columns, kv->given[i],
                     kv->found[i]);
}

/* The query may be rounded twice as an activation, which moves each score by about 0.6 roundings times its spread, and
 * each probability once, by 0.4; 4 times their sum is over 6 deviations. Exponentials and long f32 sums add 2^-20. The
 * output may be rounded as a partial result, and again when it is stored. */
static void check_output(const Layer *layer, size_t row, int32_t head)
{
    const AttentionSpec *spec = &layer->spec;
    int32_t tokens = layer->row_position[row] + 1, kv_head = head / (spec->query_heads / spec->kv_heads);
    const float *keys[LENGTH_MAX], *values[LENGTH_MAX];
    for (int32_t t = 0; t < tokens; t++) {
        keys[t] = layer->kv->found + kv_offset(layer, layer->row_slot[row], t, kv_head);
        values[t] = layer->kv->found + kv_offset(layer, layer->row_slot[row], t, spec->kv_heads + kv_head);
    }
    double query[WIDTH_MAX];
    Dot out[WIDTH_MAX];
    expected_head(query, layer, row, head);
    double score_spread = reference_attend(out, query, keys, values, tokens, spec);

    DType dtype = layer->out->tensor.dtype;
    double rounding = rounding_of(dtype) + 0x1p-20;
    for (int32_t i = 0; i < spec->head_width; i++) {
        size_t column = head * spec->head_width + i;
        double error = 4 * rounding * (1 + score_spread) * out[i].spread + 2 * storing_error(out[i].sum, dtype);
        expect_close(layer->rig, "the output", row, column,
                     layer->out->found[row * layer->out->tensor.columns + column], out[i].sum, error);
    }
}

static void check_layer(const Layer *layer)
{
    size_t heads = layer->spec.query_heads, count = layer->rows * heads, tokens = 0;
    for (int32_t row = 0; row < layer->rows; row++)
        tokens += layer->row_position[row] + 1;
#pragma omp parallel for
    for (int32_t row = 0; row < layer->rows; row++) {
        check_angles(layer, row);
        check_new_kv(layer, row);
    }
    check_old_kv(layer);
    expect_finite(layer->rig, "the output", layer->out, layer->rows);
    if (count == 0)
        return;
    size_t stride = rig_sample_stride(layer->rig, count, tokens / layer->rows * layer->spec.head_width);
#pragma omp parallel for schedule(dynamic)
    for (size_t i = (count - 1) % stride; i < count; i += stride)
        check_output(layer, i / heads, (int32_t)(i % heads));
}

static void run_scenario(Layer *layer, const Scenario *scenario, bool captured)
{
    Rig *rig = layer->rig;
    rig_situation(rig, "%s, %s", scenario->name, captured ? "captured" : "eager");
    Launch launch = {&rig->batch, .shape = send_scenario(layer, scenario)};
    if (captured) /* a graph serves every step that fits it */
        launch.shape.has_short = launch.shape.has_prefix_groups = true;
    array_send(rig, layer->kv, layer->pages_in_play, layer->pages_in_play);
    array_send(rig, layer->qkv, layer->rows, ROWS_MAX);
    array_send(rig, layer->angles, 0, launch.shape.rows);
    array_send(rig, layer->out, 0, launch.shape.rows);

    OpList ops = {layer->ops, COUNT_OF(layer->ops)};
    rig_run(rig, ops, &launch, captured ? rig_capture(rig, ops, &launch) : NULL);

    array_fetch(rig, layer->angles, layer->rows);
    array_fetch(rig, layer->kv, layer->pages_in_play);
    array_fetch(rig, layer->out, layer->rows);
    check_layer(layer);
}

static int run_models(const Device *device, unsigned needed_features, const char *backend)
{
    int failures = 0;
    needed_features |= device->quick ? QUICK : 0;
    for (const Model *model = models; model < models + COUNT_OF(models); model++) {
        if ((model->features & needed_features) != needed_features || (model->features & GPU_ONLY && !device->is_cuda))
            continue;
        Layer layer;
        open_layer(&layer, device, model, backend);
        for (const Scenario *scenario = scenarios; scenario < scenarios + COUNT_OF(scenarios); scenario++) {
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
    assert_int_equal(run_models(*state, 0, NULL), 0);
}

static void test_named_backends_match_the_reference(void **state)
{
    const Device *device = *state;
    if (!device->is_cuda)
        skip();
    assert_int_equal(run_models(device, AMPERE, "ampere") + run_models(device, REFERENCE, "reference"), 0);
}

int main(int argc, char **argv)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(test_default_backend_matches_the_reference),
        cmocka_unit_test(test_named_backends_match_the_reference),
    };
    return run_op_tests(argc, argv, tests, COUNT_OF(tests));
}
