/* Loads a slice whose source or target is quantized, a band of rows at a time: it repacks, quantizes or dequantizes.
 * Scales are taken over whole stored rows, so a weight has the same values however it is split. */
#pragma once

#include "kernels/backend.h"
#include "tp_worker/weights/packed.h"

typedef struct {
    Backend *backend;
    char *staging;
    size_t staging_bytes;
    const QuantizationConfig *config;
    const WeightSlice *slice;
    /* One of these, or neither for random values. A packed matrix has its target's format, unless that is plain. */
    const StoredTensor *plain;
    const PackedMatrix *packed;
} Recoding;

/* Small enough that activations stay finite in any dtype. */
static inline float random_weight(uint64_t index)
{
    return (float)(int32_t)sampling_mix(index) * 0x1p-36F;
}

bool recode_slice(const Recoding *recoding, Error *error);
