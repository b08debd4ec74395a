/* Blocks of device memory that can be handed back to the driver and taken again at the same addresses, so that the
 * graphs and tensor maps that name them stay valid. */
#pragma once

#include "kernels/cuda/context.cuh"

struct VacatableBlock {
    void *start;
    size_t bytes; /* a multiple of the driver's granule */
    int device_index;
    bool is_mapped;
};

/* Takes addresses, and no memory yet. */
bool vacatable_reserve(VacatableBlock &block, int device_index, size_t bytes, Error *error);
/* The contents are undefined. On failure the block stays vacant. */
bool vacatable_map(VacatableBlock &block, Error *error);
/* No queued work may use the block. */
bool vacatable_unmap(VacatableBlock &block, Error *error);
void vacatable_free(VacatableBlock &block);
