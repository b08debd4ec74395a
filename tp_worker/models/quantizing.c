#include "tp_worker/models/quantizing.h"

static Weight *mark(Manifest *manifest, const Tensor *tensor, int32_t matrices, WeightFormat format)
{
    Weight *weight = manifest->weights.items;
    while (weight->tensor != tensor)
        CHECK(++weight < manifest->weights.items + manifest->weights.count);
    weight->matrix_rows = tensor->rows / matrices;
    weight->tensor->format = format;
    return weight;
}

static bool is_router(OpList ops, const LinearOp *linear)
{
    for (const Op *op = ops.items; op < ops.items + ops.count; op++)
        if (op->kind == OP_EXPERTS && op->experts.logits == linear->out)
            return true;
    return false;
}

static void mark_layers(Manifest *manifest, OpList ops, const QuantizationConfig *config)
{
    WeightFormat linear_format = config->method == QUANT_METHOD_MXFP4 ? (WeightFormat){0} : config->format;
    for (const Op *op = ops.items; op < ops.items + ops.count; op++) {
        if (op->kind == OP_LINEAR && !is_router(ops, &op->linear))
            mark(manifest, op->linear.weight, 1, linear_format);
        if (op->kind == OP_EXPERTS) {
            int32_t places = op->experts.held_experts + op->experts.shared_experts;
            mark(manifest, op->experts.gate_up, places, config->format);
            mark(manifest, op->experts.down, places, config->format);
        }
    }
}

static void mark_head(Manifest *manifest, OpList ops)
{
    for (const Op *op = ops.items; op < ops.items + ops.count; op++)
        if (op->kind == OP_LINEAR)
            mark(manifest, op->linear.weight, 1, (WeightFormat){.code = CODE_INT8})->is_head = true;
}

void model_quantize(Model *model)
{
    const QuantizationConfig *config = &model->manifest.quantization;
    if (config->format.code)
        mark_layers(&model->manifest, program_forward(model->program), config);
    if (config->quantizes_head)
        mark_head(&model->manifest, program_head(model->program));
}

const Tensor *declare_kv_scales(Model *model, const char *scope)
{
    static const float ONES[KV_SCALE_COUNT] = {1, 1};
    static const struct {
        const char *name;
        KvScale place;
    } STORED[] = {
        {"k_scale", KV_SCALE_KEY},   {"k_proj.k_scale", KV_SCALE_KEY},   {"kv_scale", KV_SCALE_KEY},
        {"v_scale", KV_SCALE_VALUE}, {"v_proj.v_scale", KV_SCALE_VALUE}, {"kv_scale", KV_SCALE_VALUE},
    };
    Manifest *manifest = &model->manifest;
    if (!dtype_is_fp8(manifest->quantization.kv_dtype))
        return NULL;
    Tensor *scales = program_tensor(model->program, DTYPE_F32, 1, KV_SCALE_COUNT);
    array_push(&manifest->weights, (Weight){scales, .constant = ONES});
    for (size_t i = 0; i < COUNT_OF(STORED); i++)
        array_push(&manifest->slices,
                   (WeightSlice){.name = arena_format(&manifest->arena, "%sself_attn.%s", scope, STORED[i].name),
                                 .is_vector = true,
                                 .is_optional_scale = true,
                                 .stored_rows = 1,
                                 .stored_columns = 1,
                                 .rows = {0, 1},
                                 .columns = {0, 1},
                                 .target = scales,
                                 .target_row = STORED[i].place,
                                 .target_columns = 1});
    return scales;
}
