/* Ops on quantized weights (common/weight_format.h), for 16-bit activations. These kernels take every format on any
 * card. Hopper has faster ones for the usual formats: see code_tiles.cuh. */
#pragma once

#include "kernels/cuda/experts/plan.cuh"
#include "kernels/cuda/linear/product.cuh"

constexpr int CODED_TILE_TOKENS = 32;
constexpr int CODED_TILE_ROWS = 16; /* of the weight */

/* Reads the codes once for every CODED_TILE_TOKENS rows, and a row's bits do not depend on the others. With a norm,
 * each tile leaves one partial sum of squares. */
bool run_coded_product(const Context &context, const Tensor &weight, const Product &product, Error *error);

/* One of the experts' two products, on a plan with tiles of CODED_TILE_TOKENS. Its weight may also be plain. */
bool run_coded_grouped(const Context &context, const ExpertsOp &op, const Grouped &product, Error *error);

/* Writes a lone matrix as a plain one. What then reads `out` as a weight must not start early. */
bool run_widen(const Context &context, const Tensor &weight, void *out, Error *error);

/* Gives the product an E4M3 copy of its input, in `scratch`, with its norm finished. */
size_t narrowed_bytes(int rows, int inputs);
bool narrow_input(const Context &context, DType dtype, Product *product, void *scratch, Error *error);

bool run_coded_embed(const Context &context, const EmbedOp &op, const Launch &step, Error *error);

inline bool coded_supports(const Tensor &weight, Error *error)
{
    return weight.dtype != DTYPE_F32 ||
           error_set(error, ERROR_UNSUPPORTED,
                     "On a GPU, quantized weights and experts with biases need a 16-bit --dtype.");
}
