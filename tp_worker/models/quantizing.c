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
