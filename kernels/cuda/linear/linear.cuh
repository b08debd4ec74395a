/* OP_LINEAR on CUDA. The row count picks the kernel:
 *
 *   up to 8 rows      stream.cu    bound by reading the weights, and by the fixed cost of a kernel
 *   up to 64 or 128   tile.cu      still bound by the weights, but the activations must be shared more widely
 *   more              wide.cu      bound by arithmetic; or cuBLASLt (library.cu), where that is as fast
 *
 * Ours need Hopper; other cards, and float32, use cuBLASLt throughout. The first two leave an RMS norm's division to
 * the next product. Deterministic mode keeps to tile.cu and wide.cu, which then add in the same order.
 *
 * A quantized weight goes to the first two, or to quantized/product.cu where they cannot read it. For many rows it is
 * widened into the scratch and takes the above. Where the input may be narrowed to E4M3, tile.cu and wide.cu multiply
 * the codes as they are. A norm's own kernel, and wide.cu's SwiGLU, then write E4M3 themselves; after any other
 * producer quantized/narrow.cu does it. */
#pragma once

#include "kernels/cuda/ranked.cuh"

struct Linear;

constexpr size_t LINEAR_WORKSPACE_BYTES = 32 << 20;

bool linear_supports(const Context &context, const LinearOp &op, Error *error);
size_t linear_scratch_bytes(const Context &context, const LinearOp &op);

/* Both buffers are borrowed. `scratch` is large enough for every op that will run. */
Linear *linear_create(void *workspace, void *scratch, Error *error);
void linear_destroy(Linear *linear);
/* Before any op runs, for all that will. */
void linear_note_readers(Linear *linear, const Context &context, OpList ops);

/* Another op has produced `normed`, and left nothing for its readers to do. */
void linear_note_finished_norm(Linear *linear, const Normed &normed);
/* How many partial sums lie in each row of `normed.squares`; 0 if the norm is finished, or less if it is also
 * narrowed, which it never is where experts read it. */
int linear_norm_parts(Linear *linear, const Normed &normed);

bool run_linear(Linear *linear, const Context &context, const LinearOp &op, int rows, Error *error);
/* It leaves the norm's values in the form that their readers take. */
bool run_norm_for_products(Linear *linear, const Context &context, const AddNormOp &op, int rows, Error *error);
/* Whether it would heed Context.leads. */
bool linear_can_lead(Linear *linear, const Context &context, const LinearOp &op, int rows);

/* For an output layer. It stores no logits, and raises each row's `best` instead. */
bool linear_can_rank(const Context &context, const LinearOp &op);
bool run_linear_for_best(Linear *linear, const Context &context, const LinearOp &op, int rows, Ranked *best,
                         Error *error);
