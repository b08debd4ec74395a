/* Two-batch overlap: the forward passes of a step's two halves, woven into one list of ops.
 *
 * A pass is a series of turns: some computation, then an exchange with other ranks. The halves take turns, and
 * exchanges run aside, so each has the other half's next computation beside it:
 *
 *   main stream   attention 0 | attention 1 | MLP 0      | MLP 1      | attention 0 ...
 *   side stream               | exchange 0  | exchange 1 | exchange 0 | exchange 1  ... */
#pragma once

#include "kernels/ops.h"

/* The lists differ only in their tensors. The caller frees the result's items. */
OpList overlap_weave(OpList first_half, OpList second_half);
