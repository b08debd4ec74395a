#include "common/weight_codes.h"

#include <math.h>
#include <string.h>

#include "common/dtype.h"

enum {
    E2M1_SIGN = 8,
    INT4_LARGEST = 15,
    RUN_VALUES = 256,
};

static const float E2M1_MAGNITUDES[E2M1_SIGN] = {0, 0.5F, 1, 1.5F, 2, 3, 4, 6};

const char *code_name(WeightCode code)
{
    static const char *const NAMES[] = {[CODE_NONE] = "unquantized",
                                        [CODE_INT8] = "int8",
                                        [CODE_E4M3] = "fp8",
                                        [CODE_INT4] = "int4",
                                        [CODE_E2M1] = "mxfp4"};
    return NAMES[code];
}

float code_value(WeightCode code, uint8_t bits)
{
    float value = code == CODE_INT8 ? (float)(int8_t)bits : (float)bits;
    if (code == CODE_E4M3)
        dtype_convert(&value, DTYPE_F32, &bits, DTYPE_E4M3, 1);
    if (code == CODE_E2M1)
        value = (bits & E2M1_SIGN ? -1.0F : 1.0F) * E2M1_MAGNITUDES[bits % E2M1_SIGN];
    return value;
}

/* The nearest integer within the bounds, ties to even. NaN gives the lower bound. */
static int32_t round_within(float value, float lowest, float highest)
{
    const float rounder = 0x1.8p23F;
    float above = value > lowest ? value : lowest;
    return (int32_t)(MIN(above, highest) + rounder - rounder);
}

static uint8_t nearest_e2m1(float value)
{
    uint8_t code = 0;
    while (code + 1 < E2M1_SIGN && 2 * fabsf(value) > E2M1_MAGNITUDES[code] + E2M1_MAGNITUDES[code + 1])
        code++;
    return code | (value < 0 ? E2M1_SIGN : 0);
}

static float choose_scale(WeightCode code, float lowest, float highest)
{
    float magnitude = MAX(-lowest, highest);
    float scale = code == CODE_INT8   ? magnitude / 127
                  : code == CODE_E4M3 ? magnitude / 448
                  : code == CODE_INT4 ? (highest - lowest) / INT4_LARGEST
                                      : exp2f(ceilf(log2f(magnitude / 6)));
    return isnormal(scale) ? scale : 1;
}

static void round_run(uint8_t *restrict codes, WeightCode code, const float *scaled, int32_t count, uint8_t zero)
{
    if (code == CODE_E4M3) {
        dtype_convert(codes, DTYPE_E4M3, scaled, DTYPE_F32, count);
    } else if (code == CODE_E2M1) {
        for (int32_t i = 0; i < count; i++)
            codes[i] = nearest_e2m1(scaled[i]);
    } else {
        float lowest = code == CODE_INT8 ? -127 : (float)-zero,
              highest = code == CODE_INT8 ? 127 : (float)(INT4_LARGEST - zero);
        for (int32_t i = 0; i < count; i++)
            codes[i] = (uint8_t)(round_within(scaled[i], lowest, highest) + zero);
    }
}

static void round_group(uint8_t *codes, WeightCode code, const float *values, int32_t count, float scale, uint8_t zero)
{
    float scaled[RUN_VALUES];
    for (int32_t first = 0; first < count; first += RUN_VALUES) {
        int32_t length = MIN(RUN_VALUES, count - first);
        for (int32_t i = 0; i < length; i++)
            scaled[i] = values[first + i] / scale;
        round_run(codes + first, code, scaled, length, zero);
    }
}

void loose_row_quantize(LooseRow row, WeightFormat format, const float *values, int32_t columns, float largest)
{
    CodedRow layout = coded_row(format, columns);
    for (int32_t group = 0; group < layout.groups; group++) {
        int32_t first = group * layout.group_columns, count = MIN(layout.group_columns, columns - first);
        float lowest = -largest, highest = largest;
#pragma omp simd reduction(min : lowest) reduction(max : highest)
        for (int32_t i = first; i < first + count; i++) {
            lowest = MIN(values[i], lowest);
            highest = MAX(values[i], highest);
        }
        float scale = row.scales[group] = choose_scale(format.code, lowest, highest);
        row.zeros[group] = format.code == CODE_INT4 ? (uint8_t)round_within(-lowest / scale, 0, INT4_LARGEST) : 0;
        round_group(row.codes + first, format.code, values + first, count, scale, row.zeros[group]);
    }
}

static void pack_nibbles(uint8_t *out, LooseRow row, int32_t group_columns, int32_t count, int32_t columns)
{
    const int32_t half = CODE_BLOCK_COLUMNS / 2;
    for (int32_t first = 0; first < columns; first += CODE_BLOCK_COLUMNS, out += half) {
        int32_t group = first / group_columns;
        uint8_t block[CODE_BLOCK_COLUMNS];
        memset(block, group * group_columns < count ? row.zeros[group] : 0, sizeof block);
        if (first < count)
            memcpy(block, row.codes + first, MIN(CODE_BLOCK_COLUMNS, count - first));
        for (int32_t i = 0; i < half; i++)
            out[i] = (uint8_t)(block[i] | block[half + i] << 4);
    }
}

void loose_row_pack(void *out, LooseRow row, WeightFormat format, int32_t count, int32_t columns)
{
    CodedRow layout = coded_row(format, columns);
    int32_t groups = DIVIDE_UP(count, layout.group_columns);
    uint8_t *bytes = memset(out, 0, layout.bytes);
    if (code_bits(format.code) == 4)
        pack_nibbles(bytes, row, layout.group_columns, count, columns);
    else
        memcpy(bytes, row.codes, count);

    if (format.code == CODE_INT4)
        memcpy(bytes + layout.zeros_offset, row.zeros, groups);
    if (format.code != CODE_E2M1) {
        memcpy(bytes + layout.scales_offset, row.scales, groups * sizeof(float));
        return;
    }
    for (int32_t group = 0; group < groups; group++) {
        uint32_t bits;
        memcpy(&bits, &row.scales[group], sizeof bits);
        bytes[layout.scales_offset + group] = (uint8_t)(bits >> 23);
    }
}
