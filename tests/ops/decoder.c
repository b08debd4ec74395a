#include "tests/ops/decoder.h"

#include "tests/ops/reference.h"

enum {
    WIDTH = 128,
    MLP_WIDTH = 256,
    QUERY_HEADS = 3,
    HEADS = QUERY_HEADS + 2,
    HEAD_WIDTH_MAX = 128,
};

#define EPSILON 0.25f

typedef struct {
    const Tensor *angles, *embedded, *residual, *qkv, *attended, *inner;
    Normed normed;
} Buffers;

static const Tensor *activation(Rig *rig, int32_t width)
{
    return tensor_of(rig_array(rig, rig->activation_dtype, DECODER_ROWS, width));
}

static DecoderLayer declare_layer(Rig *rig, int32_t head_width, int32_t pages, int32_t page_tokens)
{
    DecoderLayer layer;
    layer.qkv = rig_array(rig, rig->dtype, HEADS * head_width, WIDTH);
    layer.qkv_bias = rig_array(rig, rig->dtype, 1, HEADS * head_width);
    layer.query_norm = rig_array(rig, rig->dtype, 1, head_width);
    layer.key_norm = rig_array(rig, rig->dtype, 1, head_width);
    layer.kv = rig_array(rig, rig->dtype, pages, 2 * page_tokens * head_width);
    layer.output = rig_array(rig, rig->dtype, WIDTH, QUERY_HEADS * head_width);
    layer.attention_norm = rig_array(rig, rig->dtype, 1, WIDTH);
    layer.mlp_norm = rig_array(rig, rig->dtype, 1, WIDTH);
    layer.gate_up = rig_array(rig, rig->dtype, 2 * MLP_WIDTH, WIDTH);
    layer.down = rig_array(rig, rig->dtype, WIDTH, MLP_WIDTH);
    return layer;
}

static ResidualUpdate update_with(const Buffers *buffers, const Array *norm)
{
    return (ResidualUpdate){buffers->residual, tensor_of(norm), norm ? buffers->normed : (Normed){0}};
}

static void record_layer(Decoder *decoder, const Buffers *b, const DecoderLayer *layer, const Array *next_norm)
{
    Op ops[] = {
        {OP_LINEAR, "qkv", .linear = {b->normed, tensor_of(layer->qkv), tensor_of(layer->qkv_bias), .out = b->qkv}},
        {OP_ATTENTION, "attention",
         .attention = {decoder->spec, b->qkv, tensor_of(layer->query_norm), tensor_of(layer->key_norm), EPSILON,
                       b->angles, tensor_of(layer->kv), .out = b->attended}},
        {OP_LINEAR, "output",
         .linear = {.in.values = b->attended,
                    .weight = tensor_of(layer->output),
                    .epilogue = LINEAR_RESIDUAL,
                    .update = update_with(b, layer->mlp_norm)}},
        {OP_LINEAR, "gate_up", .linear = {b->normed, tensor_of(layer->gate_up), NULL, LINEAR_SWIGLU, .out = b->inner}},
        {OP_LINEAR, "down",
         .linear = {.in.values = b->inner,
                    .weight = tensor_of(layer->down),
                    .epilogue = LINEAR_RESIDUAL,
                    .update = update_with(b, next_norm)}},
    };
    for (size_t i = 0; i < COUNT_OF(ops); i++)
        array_push(&decoder->forward, ops[i]);
}

static void record(Decoder *decoder)
{
    Rig *rig = decoder->rig;
    int32_t head_width = decoder->spec.head_width;
    Buffers b = {
        .angles = tensor_of(rig_array(rig, DTYPE_F32, DECODER_ROWS, head_width)),
        .embedded = activation(rig, WIDTH),
        .residual = tensor_of(rig_array(rig, DTYPE_F32, DECODER_ROWS, WIDTH)),
        .qkv = activation(rig, HEADS * head_width),
        .attended = activation(rig, QUERY_HEADS * head_width),
        .inner = activation(rig, MLP_WIDTH),
        .normed = rig_normed(rig, DECODER_ROWS, WIDTH),
    };
    b.normed.epsilon = EPSILON;
    Op start[] = {
        {.kind = OP_BEGIN_STEP, .label = "begin"},
        {OP_ROPE_ANGLES, "angles", .rope_angles = {tensor_of(decoder->frequencies), 1, b.angles}},
        {OP_PLAN_ATTENTION, "plan", .plan_attention = decoder->spec},
        {OP_EMBED, "embed", .embed = {tensor_of(decoder->table), 0, b.embedded}},
        {OP_ADD_NORM, "norm", .add_norm = {b.embedded, true, update_with(&b, decoder->layers[0].attention_norm)}},
    };
    for (size_t i = 0; i < COUNT_OF(start); i++)
        array_push(&decoder->forward, start[i]);
    for (int i = 0; i < DECODER_LAYERS; i++)
        record_layer(decoder, &b, &decoder->layers[i],
                     i + 1 < DECODER_LAYERS ? decoder->layers[i + 1].attention_norm : NULL);
    decoder->head[0] = (Op){OP_SELECT_ROWS, "select",
                            .select_rows = {b.residual, tensor_of(decoder->final_norm), EPSILON, b.embedded}};
    decoder->head[1] = (Op){OP_LINEAR, "logits",
                            .linear = {.in.values = b.embedded,
                                       .weight = tensor_of(decoder->unembedding),
                                       .out = tensor_of(decoder->logits)}};
}

static void fill_weights(Decoder *decoder)
{
    Rig *rig = decoder->rig;
    for (int32_t i = 0; i < decoder->frequencies->tensor.columns; i++)
        decoder->frequencies->given[i] = powf(10000, -2.0f * i / decoder->spec.head_width);
    array_send(rig, decoder->frequencies, 1, 1);
    array_fill(rig, decoder->table, 0, 0.5f);
    array_fill(rig, decoder->final_norm, 1, 0.25f);
    array_fill(rig, decoder->unembedding, 0, 1 / sqrtf(WIDTH));
    for (const DecoderLayer *layer = decoder->layers; layer < decoder->layers + DECODER_LAYERS; layer++) {
        Array *norms[] = {layer->query_norm, layer->key_norm, layer->attention_norm, layer->mlp_norm};
        Array *matrices[] = {layer->qkv, layer->output, layer->gate_up, layer->down};
        for (size_t i = 0; i < COUNT_OF(norms); i++) {
            array_fill(rig, norms[i], 1.25f, 0.25f);
            array_fill(rig, matrices[i], 0, 1 / sqrtf(matrices[i]->tensor.columns));
        }
        array_fill(rig, layer->qkv_bias, 0, 0.25f);
    }
}

void decoder_open(Decoder *decoder, Rig *rig, int32_t head_width, int32_t page_tokens)
{
    page_tokens = rig_page_tokens(rig, page_tokens);
    BatchLimits limits = {
        .rows = DECODER_ROWS, DECODER_SLOTS, DECODER_ROWS, page_tokens, DIVIDE_UP(DECODER_LENGTH, page_tokens)};
    int32_t pages = 1 + DECODER_SLOTS * limits.pages_per_slot;
    *decoder =
        (Decoder){.rig = rig, .spec = {QUERY_HEADS, 1, head_width, 1 / sqrtf(head_width), .kv_dtype = rig->dtype}};
    decoder->frequencies = rig_array(rig, DTYPE_F32, 1, head_width / 2);
    decoder->table = rig_array(rig, rig->dtype, DECODER_VOCABULARY, WIDTH);
    decoder->final_norm = rig_array(rig, rig->dtype, 1, WIDTH);
    decoder->unembedding = rig_array(rig, rig->dtype, DECODER_VOCABULARY, WIDTH);
    decoder->logits = rig_array(rig, DTYPE_F32, DECODER_ROWS, DECODER_VOCABULARY);
    for (int i = 0; i < DECODER_LAYERS; i++)
        decoder->layers[i] = declare_layer(rig, head_width, pages, page_tokens);
    record(decoder);
    rig_prepare(rig, (OpList){decoder->forward.items, decoder->forward.count}, (OpList){decoder->head, 2}, limits,
                pages);
    fill_weights(decoder);
}

int decoder_close(Decoder *decoder)
{
    free(decoder->forward.items);
    return rig_close(decoder->rig);
}

/* out += norm(in) * weight^T, with no norm if `norm` is NULL. */
static void add_product(double *out, const double *in, const Array *norm, const Array *weight)
{
    int32_t inputs = weight->tensor.columns;
    double *row = memory_copy(in, inputs * sizeof *in);
    if (norm)
        reference_norm(row, norm->given, EPSILON, inputs);
    for (size_t i = 0; i < (size_t)weight->tensor.rows; i++)
        out[i] += reference_dot(row, weight->given + i * inputs, inputs).sum;
    free(row);
}

typedef struct {
    double residual[WIDTH];
    double qkv[HEADS * HEAD_WIDTH_MAX];
    float kv[2 * HEAD_WIDTH_MAX];
} Position;

static void project_heads(const Decoder *decoder, const DecoderLayer *layer, Position *at, int32_t position)
{
    int32_t width = decoder->spec.head_width;
    float angles[HEAD_WIDTH_MAX];
    for (int32_t i = 0; i < width / 2; i++) {
        double angle = (float)position * decoder->frequencies->given[i];
        angles[i] = (float)cos(angle);
        angles[width / 2 + i] = (float)sin(angle);
    }
    reference_widen(at->qkv, layer->qkv_bias->given, HEADS * width);
    add_product(at->qkv, at->residual, layer->attention_norm, layer->qkv);
    for (size_t head = 0; head <= QUERY_HEADS; head++) {
        const Array *norm = head < QUERY_HEADS ? layer->query_norm : layer->key_norm;
        reference_norm(at->qkv + head * width, norm->given, EPSILON, width);
        reference_rotate(at->qkv + head * width, angles, width);
    }
    for (int32_t i = 0; i < 2 * width; i++)
        at->kv[i] = (float)at->qkv[QUERY_HEADS * width + i];
}

static void finish_layer(const Decoder *decoder, const DecoderLayer *layer, Position *all, int32_t position)
{
    size_t width = decoder->spec.head_width;
    const float *keys[DECODER_LENGTH], *values[DECODER_LENGTH];
    for (int32_t t = 0; t <= position; t++) {
        keys[t] = all[t].kv;
        values[t] = all[t].kv + width;
    }
    Position *at = &all[position];
    double attended[QUERY_HEADS * HEAD_WIDTH_MAX], inner[2 * MLP_WIDTH] = {0};
    for (size_t head = 0; head < QUERY_HEADS; head++) {
        Dot out[HEAD_WIDTH_MAX];
        reference_attend(out, at->qkv + head * width, keys, values, position + 1, &decoder->spec);
        for (size_t i = 0; i < width; i++)
            attended[head * width + i] = out[i].sum;
    }
    add_product(at->residual, attended, NULL, layer->output);
    add_product(inner, at->residual, layer->mlp_norm, layer->gate_up);
    for (int32_t i = 0; i < MLP_WIDTH; i++)
        inner[i] = reference_silu(inner[i]) * inner[MLP_WIDTH + i];
    add_product(at->residual, inner, NULL, layer->down);
}

double *decoder_reference_logits(const Decoder *decoder, const int32_t *tokens, int32_t length)
{
    Position *all = NEW_ARRAY(Position, length);
    for (int32_t i = 0; i < length; i++)
        reference_widen(all[i].residual, decoder->table->given + (size_t)tokens[i] * WIDTH, WIDTH);
    for (const DecoderLayer *layer = decoder->layers; layer < decoder->layers + DECODER_LAYERS; layer++) {
#pragma omp parallel for
        for (int32_t i = 0; i < length; i++)
            project_heads(decoder, layer, &all[i], i);
#pragma omp parallel for schedule(dynamic)
        for (int32_t i = 0; i < length; i++)
            finish_layer(decoder, layer, all, i);
    }
    double *logits = NEW_ARRAY(double, (size_t)length *DECODER_VOCABULARY);
    for (size_t i = 0; i < (size_t)length; i++)
        add_product(logits + i * DECODER_VOCABULARY, all[i].residual, decoder->final_norm, decoder->unembedding);
    free(all);
    return logits;
}
