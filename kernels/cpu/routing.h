/* One token's choice of experts, as Routing defines it. */
#pragma once

#include "common/expert_config.h"

typedef struct {
    int32_t expert;
    float weight;
} Choice;

/* Writes `routing->chosen` distinct experts, best first, whatever the logits hold. The bias may be NULL. */
void cpu_route(const Routing *routing, const float *logits, const float *correction_bias, Choice *choices);
