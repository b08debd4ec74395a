/* The order of a step that is split in two. Ops that are aside go to a second stream, and events keep each half's ops
 * in order across the two. Each half ends on the main stream, so all of it can be captured in a graph. */
#pragma once

#include "kernels/cuda/context.cuh"

struct Overlap {
    cudaStream_t side_stream;
    cudaEvent_t computed;              /* on the main stream */
    cudaEvent_t exchanged[HALF_COUNT]; /* on the side stream */
    bool is_aside[HALF_COUNT];         /* the half's latest op was */
    int last_aside;                    /* the halves of the latest ops on the two streams */
    int last_computed;
};

/* `overlap` is zeroed, and is to be released even on failure. */
bool overlap_create(Overlap &overlap, Error *error);
void overlap_release(Overlap &overlap);

/* Turns the backend's context into the one in which `op` is to be queued next, behind all that it depends on. */
bool overlap_place(Overlap &overlap, const Op &op, Context &context, Error *error);
