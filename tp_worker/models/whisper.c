#include "tp_worker/models/whisper.h"

#include "tp_worker/models/encoder_layers.h"

static const LayerNames NAMES = {.attention_norm = "self_attn_layer_norm",
                                 .query = "self_attn.q_proj",
                                 .key = "self_attn.k_proj",
                                 .value = "self_attn.v_proj",
                                 .output = "self_attn.out_proj",
                                 .mlp_norm = "final_layer_norm",
                                 .up = "fc1",
                                 .down = "fc2",
                                 .key_lacks_bias = true};

static void store_kv(Builder *b, const StackConfig *stack, const Tensor *in, Indices places, const Tensor *pool)
{
    StoreKvOp store = {in, stack->heads, stack->width / stack->heads, places, pool};
    add_op(b, (Op){OP_STORE_KV, b->scope, .store_kv = store});
}

static void add_decoder_layer(Builder *b, const StackConfig *stack, Stream stream, const Tensor *pool)
{
    RangeAttentionOp own = {.ranges = ROW_NOTE(b, keys), .kv = pool, .slots = ROW_NOTE(b, slot)}, cross = own;
    own.in = project_qkv(b, stack, &NAMES, norm_rows(b, stack, NAMES.attention_norm, stream, false));
    store_kv(b, stack, own.in, ROW_NOTE(b, place), pool);
    add_attention(b, stack, NAMES.output, stream, own);

    const Tensor *normed = norm_rows(b, stack, "encoder_attn_layer_norm", stream, false);
    cross.in = dense(b, normed, declare_dense(b, "encoder_attn.q_proj", stack->width, stack->width, true));
    cross.ranges = ROW_NOTE(b, media_keys);
    add_attention(b, stack, "encoder_attn.out_proj", stream, cross);

    add_mlp(b, stack, &NAMES, stream, norm_rows(b, stack, NAMES.mlp_norm, stream, false));
}

static void record_decoder(Builder *b, const ModelConfig *config, const Tensor **pools)
{
    const StackConfig *stack = &config->encoder.text;
    add_op(b, (Op){.kind = OP_BEGIN_STEP, .label = "begin_step"});
    Vocabulary vocabulary =
        declare_vocabulary(b, "model.decoder.embed_tokens", config->ties_embeddings ? "proj_out" : NULL,
                           config->vocabulary_size, stack->width);
    Stream stream = embed(b, vocabulary, (Norm){0});
    add_rows(b, stream, declare_table(b, "model.decoder.embed_positions", config->encoder.position_count, stack->width),
             ROW_NOTE(b, position));
    for (int32_t layer = 0; layer < stack->layer_count; layer++) {
        builder_enter(b, "model.decoder.layers.%d.", layer);
        pools[layer] = add_pool(b, b->dtype, 2 * stack->width);
        add_decoder_layer(b, stack, stream, pools[layer]);
    }
    builder_leave(b);

    if (!config->ties_embeddings)
        vocabulary = declare_vocabulary(b, "proj_out", NULL, config->vocabulary_size, stack->width);
    Stream last = {.residual = pool_rows(b, stream, POOLING_LAST, DTYPE_F32)};
    Normed hidden = {.values = norm_rows(b, stack, "model.decoder.layer_norm", last, false)};
    const Tensor *logits = project_wide(b, hidden, (Linear){.label = "proj_out", .weight = vocabulary.table});
    add_op(b, (Op){OP_SAMPLE, "sample", .sample = {.logits = logits, .vocabulary_size = config->vocabulary_size}});
}

static const Tensor *convolve(Builder *b, const char *name, const Tensor *in, Indices taps, int32_t outputs)
{
    const Tensor *columns = take_rows(b, in, taps, CONVOLUTION_TAPS, true);
    return activate(b, dense(b, columns, declare_convolution(b, name, outputs, columns->columns, true)),
                    NONLINEARITY_GELU);
}

static const Tensor *record_encoder(Builder *b, const EncoderConfig *encoder)
{
    const StackConfig *stack = &encoder->tower;
    builder_enter(b, "model.encoder.");
    const Tensor *frames = convolve(b, "conv1", b->model->inputs.tower_input, TOWER_NOTE(b, input_taps), stack->width);
    program_begin_head(b->model->program, encoder->audio.rows);
    Stream stream = start_stream(b, convolve(b, "conv2", frames, TOWER_NOTE(b, taps), stack->width), (Norm){0});
    add_rows(b, stream, declare_table(b, "embed_positions", encoder->audio.rows, stack->width), (Indices){0});
    for (int32_t layer = 0; layer < stack->layer_count; layer++) {
        builder_enter(b, "model.encoder.layers.%d.", layer);
        add_tower_layer(b, stack, &NAMES, stream);
    }
    builder_leave(b);
    return norm_rows(b, stack, "model.encoder.layer_norm", stream, false);
}

void whisper_record(Builder *b, const ModelConfig *config)
{
    const EncoderConfig *encoder = &config->encoder;
    const StackConfig *stack = &encoder->text;
    const Tensor **pools = ARENA_ARRAY(&b->model->manifest.arena, const Tensor *, stack->layer_count);
    declare_row_notes(b);
    record_decoder(b, config, pools);

    Builder tower;
    enter_tower(&tower, b, 2 * encoder->audio.rows, encoder->audio.mel_bins);
    const Tensor *audio = record_encoder(&tower, encoder);
    static const LayerNames cross = {.key = "k_proj", .value = "v_proj", .key_lacks_bias = true};
    for (int32_t layer = 0; layer < stack->layer_count; layer++) {
        builder_enter(&tower, "model.decoder.layers.%d.encoder_attn.", layer);
        store_kv(&tower, stack, project_qkv(&tower, stack, &cross, audio), TOWER_NOTE(&tower, place), pools[layer]);
    }
    leave_tower(&tower);
}
