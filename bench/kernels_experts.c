/* A mixture of experts, from its router to the next norm. */
#include <stdio.h>

#include "bench/expert_layers.h"
#include "common/memory.h"

static const struct {
    const char *name;
    ExpertLayerShape shape;
} MODELS[] = {
    {"Qwen3-30B-A3B", {2048, 768, .experts = 128, .held_experts = 128, .chosen = 8}},
    {"DeepSeek-V2-Lite", {2048, 1408, .experts = 64, .held_experts = 64, .chosen = 6, .shared_experts = 2}},
};

static const int32_t ROW_COUNTS[] = {1, 8, 32, 256, 2048, 8192};

bool bench_expert_kernels(const KernelSettings *settings, Error *error)
{
    for (size_t i = 0; i < COUNT_OF(MODELS) * COUNT_OF(ROW_COUNTS); i++) {
        const size_t model = i / COUNT_OF(ROW_COUNTS);
        const int32_t rows = ROW_COUNTS[i % COUNT_OF(ROW_COUNTS)];
        char name[64];
        snprintf(name, sizeof name, "experts %s, %d rows", MODELS[model].name, rows);
        KernelRig *rig = kernel_rig_open(settings, name);
        if (!rig)
            continue;
        ExpertLayers layers;
        expert_layers_make(&layers, rig, &MODELS[model].shape, settings->backend.dtype, rows);
        bool is_tuned = expert_tuning_load(&layers.tuning, &layers.tuned_shape, error);
        if (is_tuned)
            kernel_rig_measure(rig, expert_layers_ops(&layers, 1), expert_layers_ops(&layers, EXPERT_LAYERS),
                               EXPERT_LAYERS, &(Launch){.batch = &layers.batch, .shape = {.rows = rows}}, layers.work);
        if (!kernel_rig_close(rig, error) || !is_tuned)
            return false;
    }
    return true;
}
