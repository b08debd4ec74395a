/* The arithmetic of quantized weights on the host, a row at a time. See weight_format.h. */
#pragma once

#include "common/weight_format.h"

/* A row that is not packed yet. */
typedef struct {
    uint8_t *codes; /* one for each column */
    float *scales;  /* one for each group */
    uint8_t *zeros; /* the same; 0 unless the code is CODE_INT4 */
} LooseRow;

/* "int8", "fp8", "int4" or "mxfp4". */
const char *code_name(WeightCode code);
float code_value(WeightCode code, uint8_t bits);

/* Rounds each value to the nearest code, with scales that span each group. A `largest` that is not 0 stands in for each
 * group's own largest magnitude. */
void loose_row_quantize(LooseRow row, WeightFormat format, const float *values, int32_t columns, float largest);

/* Packs `count` codes as a row of `columns`. The rest of that row is worth zero. */
void loose_row_pack(void *out, LooseRow row, WeightFormat format, int32_t count, int32_t columns);
