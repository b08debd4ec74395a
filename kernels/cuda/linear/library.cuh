/* Products through cuBLASLt, and the kernels that stand in for the fused epilogues around them. */
#pragma once

#include "kernels/cuda/linear/product.cuh"

struct Library;

Library *library_create(void *workspace, size_t workspace_bytes, Error *error);
void library_destroy(Library *library);

/* Divides an unfinished input by its RMS, in place. */
bool finish_input(const Context &context, DType dtype, const Product &product, Error *error);

/* Takes only a finished input, and LINEAR_RESIDUAL only without a norm. For SwiGLU, `scratch` holds the gate and up
 * values on their way. */
bool run_library_product(Library *library, const Context &context, DType dtype, const Product &product, void *scratch,
                         Error *error);
