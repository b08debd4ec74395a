/* Which of an op's tensors can be activations: all that a program needs to know of it to plan memory, or to copy it. */
#pragma once

#include "kernels/ops.h"

/* Is shown each such tensor, and returns the one that the op shall have in its place. */
typedef struct {
    const Tensor *(*visit)(void *context, const Tensor *tensor);
    void *context;
} ActivationVisitor;

void op_visit_activations(Op *op, ActivationVisitor visitor);
