#include "tp_worker/models/vision.h"

#include <math.h>

#include "tp_worker/models/encoder_layers.h"

static int32_t patch_width(const VisionConfig *vision)
{
    return COLOUR_CHANNELS * vision->frames * vision->patch_side * vision->patch_side;
}

static const Tensor *embed_patches(Builder *b, const EncoderConfig *encoder, const char *name, bool has_bias)
{
    Linear linear = declare_convolution(b, name, encoder->tower.width, patch_width(&encoder->vision), has_bias);
    return dense(b, b->model->inputs.tower_input, linear);
}

/* Begins the second stage, in which a row is a token. */
static const Tensor *merge_patches(Builder *b, const VisionConfig *vision, const Tensor *patches)
{
    program_begin_head(b->model->program, vision->tokens_max);
    return take_rows(b, patches, TOWER_NOTE(b, taps), vision->merge_side * vision->merge_side, false);
}

static const Tensor *record_idefics3(Builder *b, const ModelConfig *config)
{
    static const LayerNames names = {.attention_norm = "layer_norm1",
                                     .query = "self_attn.q_proj",
                                     .key = "self_attn.k_proj",
                                     .value = "self_attn.v_proj",
                                     .output = "self_attn.out_proj",
                                     .mlp_norm = "layer_norm2",
                                     .up = "mlp.fc1",
                                     .down = "mlp.fc2"};
    const EncoderConfig *encoder = &config->encoder;
    const StackConfig *stack = &encoder->tower;
    declare_alias(b, "model.", "model.text_model.");
    builder_enter(b, "model.vision_model.embeddings.");
    Stream stream = start_stream(b, embed_patches(b, encoder, "patch_embedding", true), (Norm){0});
    add_rows(b, stream, declare_table(b, "position_embedding", stream.residual->rows, stack->width),
             TOWER_NOTE(b, position));
    for (int32_t layer = 0; layer < stack->layer_count; layer++) {
        builder_enter(b, "model.vision_model.encoder.layers.%d.", layer);
        add_tower_layer(b, stack, &names, stream);
    }
    builder_enter(b, "model.");
    const Tensor *tokens =
        merge_patches(b, &encoder->vision, norm_rows(b, stack, "vision_model.post_layernorm", stream, false));
    return dense(b, tokens,
                 declare_dense(b, "connector.modality_projection.proj", config->hidden_width, tokens->columns, false));
}

/* Height and width each take half of a head's pairs, with the same frequencies. */
static const Tensor *patch_angles(Builder *b, const EncoderConfig *encoder)
{
    int32_t head_width = encoder->tower.width / encoder->tower.heads, pairs = head_width / 4;
    float frequencies[RANGE_HEAD_WIDTH_MAX / 2];
    for (int32_t i = 0; i < 2 * pairs; i++)
        frequencies[i] = (float)pow(encoder->vision.rope_theta, -(double)(i % pairs) / pairs);
    AxisAnglesOp angles = {add_constant(b, frequencies, 2 * pairs),
                           {0, pairs, pairs},
                           TOWER_NOTE(b, axes),
                           1,
                           new_wide_rows(b, head_width)};
    add_op(b, (Op){OP_AXIS_ANGLES, "visual.angles", .axis_angles = angles});
    return angles.out;
}

/* A norm is computed by the op before it, so each block ends with the next one's, and the last with the merger's. */
static Norm block_norm(Builder *b, const StackConfig *stack, int32_t layer)
{
    builder_enter(b, layer < stack->layer_count ? "visual.blocks.%d." : "visual.merger.", layer);
    return declare_norm(b, layer < stack->layer_count ? "norm1" : "ln_q", stack->width, stack->norm_epsilon);
}

/* Unlike project_into, this finishes the norm, so that its rows can be merged. */
static void add_finished(Builder *b, Stream *stream, const Tensor *addend, Norm norm)
{
    stream->normed = (Normed){.values = program_activation(b->model->program, addend->dtype, addend->columns),
                              .epsilon = norm.epsilon};
    AddNormOp sum = {addend, .update = {stream->residual, norm.weight, stream->normed}};
    add_op(b, (Op){OP_ADD_NORM, b->scope, .add_norm = sum});
}

static void add_qwen_block(Builder *b, const EncoderConfig *encoder, int32_t layer, Stream *stream,
                           const Tensor *angles)
{
    const StackConfig *stack = &encoder->tower;
    int32_t width = stack->width;
    bool is_full = layer < TOWER_LAYERS_MAX && encoder->vision.full_layers >> layer & 1;
    RangeAttentionOp attention = {.in =
                                      project(b, stream->normed, declare_dense(b, "attn.qkv", 3 * width, width, true)),
                                  .rope_angles = angles,
                                  .ranges = is_full ? TOWER_NOTE(b, whole) : TOWER_NOTE(b, window)};
    Linear output = declare_dense(b, "attn.proj", width, width, true);
    project_into(b, stream, attend_range(b, stack, attention), output,
                 declare_norm(b, "norm2", width, stack->norm_epsilon));

    Share inner = share_width(b, stack->mlp_width);
    Projection parts[] = {{.name = "mlp.gate_proj", .outputs = inner}, {.name = "mlp.up_proj", .outputs = inner}};
    const Tensor *gated =
        project_swiglu(b, stream->normed, declare_stacked(b, "mlp.gate_up_proj", parts, COUNT_OF(parts), width, true));
    const Tensor *addend = dense(b, gated, declare_dense(b, "mlp.down_proj", width, stack->mlp_width, true));
    add_finished(b, stream, addend, block_norm(b, stack, layer + 1));
}

static const Tensor *record_qwen(Builder *b, const ModelConfig *config)
{
    const EncoderConfig *encoder = &config->encoder;
    declare_alias(b, "model.", "model.language_model.");
    declare_alias(b, "visual.", "model.visual.");
    const Tensor *angles = patch_angles(b, encoder),
                 *patches = embed_patches(b, encoder, "visual.patch_embed.proj", false);
    Stream stream = start_stream(b, patches, block_norm(b, &encoder->tower, 0));
    for (int32_t layer = 0; layer < encoder->tower.layer_count; layer++)
        add_qwen_block(b, encoder, layer, &stream, angles);

    const Tensor *tokens = merge_patches(b, &encoder->vision, stream.normed.values);
    const Tensor *inner = dense(b, tokens, declare_dense(b, "mlp.0", tokens->columns, tokens->columns, true));
    activate(b, inner, NONLINEARITY_GELU);
    return dense(b, inner, declare_dense(b, "mlp.2", config->hidden_width, inner->columns, true));
}

void vision_record(Builder *b, const ModelConfig *config)
{
    const VisionConfig *vision = &config->encoder.vision;
    ModelInputs *inputs = &b->model->inputs;
    declare_row_notes(b);
    inputs->media_rows = program_tensor(b->model->program, b->placement.activation_dtype, b->placement.limits.rows,
                                        config->hidden_width);

    Builder tower;
    enter_tower(&tower, b, vision->tokens_max * vision->merge_side * vision->merge_side, patch_width(vision));
    inputs->tower_output = (config->encoder.tower_kind == TOWER_QWEN ? record_qwen : record_idefics3)(&tower, config);
    program_keep(tower.model->program, inputs->tower_output);
    leave_tower(&tower);
}

void vision_rotate_by_axes(Builder *b, const ModelConfig *config, const float *frequencies, const Tensor *angles)
{
    AxisAnglesOp rotation = {.frequencies = add_constant(b, frequencies, config->head_width / 2),
                             .positions = ROW_NOTE(b, axes),
                             .scale = (float)config->rope.amplitude,
                             .out = angles};
    memcpy(rotation.sections, config->encoder.vision.text_sections, sizeof rotation.sections);
    add_op(b, (Op){OP_AXIS_ANGLES, "axis_angles", .axis_angles = rotation});
}
