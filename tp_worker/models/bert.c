#include "tp_worker/models/bert.h"

#include "tp_worker/models/encoder_layers.h"

static const LayerNames NAMES = {.query = "attention.self.query",
                                 .key = "attention.self.key",
                                 .value = "attention.self.value",
                                 .output = "attention.output.dense",
                                 .attention_norm = "attention.output.LayerNorm",
                                 .up = "intermediate.dense",
                                 .down = "output.dense",
                                 .mlp_norm = "output.LayerNorm"};

/* Only a checkpoint with a head has `body` before its names. The oldest ones call a norm's weights gamma and beta. */
static void declare_variants(Builder *b, const char *body)
{
    static const char *const buffers[] = {"pooler.", "embeddings.position_ids", "embeddings.token_type_ids"};
    declare_alias(b, body, "");
    declare_alias(b, "LayerNorm.weight", "LayerNorm.gamma");
    declare_alias(b, "LayerNorm.bias", "LayerNorm.beta");
    declare_unused_prefix(b, "cls.");
    declare_unused_prefix(b, "lm_head.");
    for (size_t i = 0; i < COUNT_OF(buffers); i++) {
        declare_unused_prefix(b, buffers[i]);
        declare_unused_prefix(b, arena_format(&b->model->manifest.arena, "%s%s", body, buffers[i]));
    }
}

static Stream embed_tokens(Builder *b, const ModelConfig *config)
{
    const EncoderConfig *encoder = &config->encoder;
    int32_t width = config->hidden_width;
    add_op(b, (Op){.kind = OP_BEGIN_STEP, .label = "begin_step"});
    Stream stream = embed(b, declare_vocabulary(b, "word_embeddings", NULL, config->vocabulary_size, width), (Norm){0});
    add_rows(b, stream, declare_table(b, "token_type_embeddings", encoder->type_count, width), ROW_NOTE(b, type));
    add_rows(b, stream, declare_table(b, "position_embeddings", encoder->position_count, width), ROW_NOTE(b, position));
    return stream;
}

static const Tensor *classify(Builder *b, const EncoderConfig *encoder, Stream stream)
{
    bool is_bert = encoder->structure == STRUCTURE_BERT;
    int32_t width = encoder->text.width;
    const Tensor *first = pool_rows(b, stream, POOLING_FIRST, b->placement.activation_dtype);
    const Tensor *inner =
        dense(b, first, declare_dense(b, is_bert ? "bert.pooler.dense" : "classifier.dense", width, width, true));
    Linear scores =
        declare_dense(b, is_bert ? "classifier" : "classifier.out_proj", encoder->pooling.label_count, width, true);
    return project_wide(b, (Normed){.values = activate(b, inner, NONLINEARITY_TANH)}, scores);
}

void bert_record(Builder *b, const ModelConfig *config)
{
    const EncoderConfig *encoder = &config->encoder;
    const StackConfig *stack = &encoder->text;
    const char *body = encoder->structure == STRUCTURE_BERT ? "bert." : "roberta.";
    declare_variants(b, body);
    declare_row_notes(b);

    builder_enter(b, "%sembeddings.", body);
    Stream stream = embed_tokens(b, config);
    const Tensor *hidden = norm_rows(b, stack, "LayerNorm", stream, true);
    for (int32_t layer = 0; layer < stack->layer_count; layer++) {
        builder_enter(b, "%sencoder.layer.%d.", body, layer);
        RangeAttentionOp attention = {.in = project_qkv(b, stack, &NAMES, hidden), .ranges = ROW_NOTE(b, keys)};
        add_attention(b, stack, NAMES.output, stream, attention);
        add_mlp(b, stack, &NAMES, stream, norm_rows(b, stack, NAMES.attention_norm, stream, true));
        hidden = norm_rows(b, stack, NAMES.mlp_norm, stream, true);
    }
    builder_leave(b);

    b->model->hidden_states = encoder->pooling.label_count ? classify(b, encoder, stream)
                                                           : pool_rows(b, stream, encoder->pooling.pooling, DTYPE_F32);
    program_keep(b->model->program, b->model->hidden_states);
}
