/* Attention written for clarity: any dtype and head width, no tensor cores, and nothing shared with the fast kernels.
 * A row's result never depends on the batch. */
#pragma once

#include "kernels/cuda/attention/attention.cuh"

extern const AttentionBackend REFERENCE_ATTENTION;
