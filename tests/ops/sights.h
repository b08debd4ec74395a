/* Random block masks and choices of tokens for a scenario's rows, and the tokens that each row then sees. */
#pragma once

#include "tests/ops/scenarios.h"

typedef struct {
    const Pool *pool;
    AttentionSpec spec;
    Tensor block_mask; /* it and the next have no columns where they are not used */
    Tensor chosen_tokens;
} Sights;

Sights sights_declare(const Pool *pool, AttentionSpec spec, int32_t chosen_count);
/* After the scenario has been sent. */
void sights_send(Sights *sights);

/* Fills `positions` in ascending order, and returns their count. */
int32_t sights_list(const Sights *sights, int32_t row, int32_t *positions);

static inline const Tensor *tensor_if_used(const Tensor *tensor)
{
    return tensor->columns ? tensor : NULL;
}
