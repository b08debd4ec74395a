/* Layers of experts on a rig, which `sluice bench kernels` and `sluice bench tune-moe` time. Each is a router's product
 * and then the op. The logits are drawn beforehand, evenly over the experts, so that the work is known. */
#pragma once

#include "bench/kernels_rig.h"
#include "common/expert_tuning.h"

enum {
    EXPERT_LAYERS = 16,
};

typedef struct {
    int32_t hidden_width;
    int32_t width; /* of this rank's share of an expert */
    int32_t experts;
    int32_t held_experts;
    int32_t chosen;
    int32_t shared_experts;
} ExpertLayerShape;

typedef struct {
    Op ops[2 * EXPERT_LAYERS];
    Tensor logits[EXPERT_LAYERS];
    Batch batch;
    ExpertShape tuned_shape; /* its device's name is the rig's */
    ExpertTuning tuning;     /* starts empty */
    KernelWork work;         /* of the mean layer, with all its rows */
} ExpertLayers;

void expert_layers_make(ExpertLayers *layers, KernelRig *rig, const ExpertLayerShape *shape, DType dtype, int32_t rows);

static inline OpList expert_layers_ops(const ExpertLayers *layers, int32_t count)
{
    return (OpList){layers->ops, 2 * (size_t)count};
}
