/* How a rank spends its device's memory: first the limits of a step, which fix the working memory, and then the KV
 * pool, which gets what is left. */
#pragma once

#include "common/model_config.h"
#include "common/topology.h"
#include "kernels/backend.h"

typedef struct {
    size_t total_bytes; /* of the device */
    size_t free_bytes;  /* once the weights and the working memory have been taken */
    size_t weight_bytes;
    size_t working_bytes; /* activations, step buffers and the backend's workspace */
    size_t page_bytes;
    size_t window_page_bytes;
} MemoryUse;

typedef struct {
    const Options *options;
    const Topology *topology;
    const ModelConfig *config;
    const DeviceInfo *device;
} MemoryPolicy;

/* Depends on the size of the device and not on what is free, so ranks on like devices agree. */
bool memory_plan_limits(const MemoryPolicy *policy, size_t total_bytes, BatchLimits *limits, Error *error);

/* The count includes page 0. */
bool memory_plan_pages(const MemoryPolicy *policy, const BatchLimits *limits, const MemoryUse *use, int32_t *page_count,
                       Error *error);

/* What goes with that many main pages: the sliding layers' own (0 if they have none), and the size of both pools. */
int32_t memory_plan_window_pages(const MemoryPolicy *policy, const BatchLimits *limits, int32_t page_count);
size_t memory_plan_pool_bytes(const MemoryPolicy *policy, const BatchLimits *limits, const MemoryUse *use,
                              int32_t page_count);

void memory_plan_log(const MemoryPolicy *policy, const BatchLimits *limits, const MemoryUse *use, int32_t page_count);
