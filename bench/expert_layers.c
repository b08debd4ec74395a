#include "bench/expert_layers.h"

#include "common/arithmetic.h"
#include "common/memory.h"

enum {
    WEIGHT_COPIES = 2, /* so that no layer finds the weights of the one before it in a cache */
};

/* Returns the experts' share of the work, in units of one expert's weights. */
static KernelWork draw_logits(float *logits, const ExpertLayerShape *shape, const Tensor *tensor, uint64_t seed)
{
    bool is_read[EXPERTS_MAX] = {false};
    KernelWork work = {shape->shared_experts, (double)shape->shared_experts * tensor->rows};
    for (int32_t row = 0; row < tensor->rows; row++, logits += tensor->columns) {
        for (int32_t drawn = 0; drawn < shape->chosen;) {
            int32_t expert = (int32_t)(sampling_mix(seed++) % (uint64_t)shape->experts);
            if (logits[expert] > 0)
                continue;
            logits[expert] = (float)++drawn;
            if (expert >= shape->held_experts)
                continue;
            work.bytes += !is_read[expert];
            work.flops++;
            is_read[expert] = true;
        }
    }
    return work;
}

static void route_layer(ExpertLayers *layers, KernelRig *rig, const ExpertLayerShape *shape, size_t layer)
{
    Tensor *tensor = &layers->logits[layer];
    float *logits = NEW_ARRAY(float, (size_t)tensor->rows * tensor->columns);
    KernelWork experts = draw_logits(logits, shape, tensor, (uint64_t)layer << 32);
    tensor->data = kernel_rig_memory(rig, logits, tensor_bytes(tensor));
    free(logits);
    double weights = 3.0 * shape->hidden_width * shape->width;
    layers->work.bytes += experts.bytes * weights * kernel_rig_weight_bytes(rig) / EXPERT_LAYERS;
    layers->work.flops += experts.flops * weights * 2 / EXPERT_LAYERS;
}

void expert_layers_make(ExpertLayers *layers, KernelRig *rig, const ExpertLayerShape *shape, DType dtype, int32_t rows)
{
    const int32_t hidden = shape->hidden_width, places = shape->held_experts + shape->shared_experts;
    const Normed normed = {kernel_rig_tensor(rig, kernel_rig_activation_dtype(rig), rows, hidden, 1),
                           kernel_rig_tensor(rig, DTYPE_F32, rows, NORM_PARTS, 0), 1e-5f};
    const Tensor *routed = kernel_rig_tensor(rig, DTYPE_F32, rows, ROUND_UP(shape->experts, 8), 0);
    ExpertsOp op = {.routing = {shape->experts, shape->chosen, 1, 1, .renormalizes = true, .scale = 1},
                    .in = normed,
                    .held_experts = shape->held_experts,
                    .shared_experts = shape->shared_experts,
                    .update = {kernel_rig_tensor(rig, DTYPE_F32, rows, hidden, 1),
                               kernel_rig_tensor(rig, dtype, 1, hidden, 1), normed},
                    .tuning = &layers->tuning};
    *layers = (ExpertLayers){
        .tuned_shape = {shape->held_experts, shape->width, kernel_rig_device_name(rig), .dtype = dtype},
        .batch.limits = {.rows = rows, .slots = 1, .logit_rows = 1, .page_tokens = 64, .pages_per_slot = 1}};
    for (size_t i = 0; i < EXPERT_LAYERS; i++) {
        const ExpertsOp *earlier = i < WEIGHT_COPIES ? NULL : &layers->ops[2 * (i - WEIGHT_COPIES) + 1].experts;
        op.gate_up = earlier ? earlier->gate_up : kernel_rig_weight(rig, places * 2 * shape->width, hidden);
        op.down = earlier ? earlier->down : kernel_rig_weight(rig, places * hidden, shape->width);
        layers->logits[i] = *routed;
        op.logits = &layers->logits[i];
        LinearOp router = {normed, kernel_rig_tensor(rig, dtype, routed->columns, hidden, 0.03f), .out = routed};
        layers->ops[2 * i] = (Op){OP_LINEAR, "router", .linear = router};
        layers->ops[2 * i + 1] = (Op){OP_EXPERTS, "experts", .experts = op};
        route_layer(layers, rig, shape, i);
    }
    layers->tuned_shape.code = op.down->format.code;
}
