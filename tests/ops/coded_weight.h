/* Quantized weights for the tables of cases. */
#pragma once

#include "tests/ops/rig.h"

/* Bits of a case's features, above its own. */
typedef enum {
    INT8_BY_ROW = 1 << 16,
    FP8_BY_128 = 1 << 17,
    INT4_BY_96 = 1 << 18, /* no power of two, so that groups straddle every kernel's steps */
    MXFP4 = 1 << 19,
    REORDERED = 1 << 20,
    FP8_BY_ROW = 1 << 21,
    INT4_BY_128 = 1 << 22,
    INT4_BY_256 = 1 << 23,
} CodedFeature;

/* A stack of `matrices`, which is plain unless `features` name a format. */
Array *rig_weight(Rig *rig, unsigned features, int32_t matrices, int32_t matrix_rows, int32_t columns);

/* Like array_fill. Codes take every value, and scales are powers of two, so that any dtype holds the values. */
void weight_fill(Rig *rig, Array *weight, float deviation);
