#include "tests/ops/coded_weight.h"

#include <string.h>

#include "common/weight_codes.h"

Array *rig_weight(Rig *rig, unsigned features, int32_t matrices, int32_t matrix_rows, int32_t columns)
{
    Array *weight = rig_array(rig, rig->dtype, matrices * matrix_rows, columns);
    WeightFormat *format = &weight->tensor.format;
    if (features & INT8_BY_ROW)
        format->code = CODE_INT8;
    if (features & FP8_BY_ROW)
        format->code = CODE_E4M3;
    if (features & (INT4_BY_128 | INT4_BY_256))
        *format = (WeightFormat){CODE_INT4, .group_columns = features & INT4_BY_128 ? 128 : 256};
    if (features & FP8_BY_128)
        *format = (WeightFormat){CODE_E4M3, .group_columns = 128};
    if (features & INT4_BY_96)
        *format = (WeightFormat){CODE_INT4, .group_columns = 96};
    if (features & MXFP4)
        *format = (WeightFormat){CODE_E2M1, .group_columns = CODE_BLOCK_COLUMNS};
    format->ordered_rows = features & REORDERED ? matrix_rows : 0;
    return weight;
}

static void randomize_row(Rig *rig, LooseRow row, const Tensor *tensor, const float *values, float deviation)
{
    static const float CODE_DEVIATIONS[] = {[CODE_INT8] = 74, [CODE_E4M3] = 100, [CODE_INT4] = 6.5f, [CODE_E2M1] = 3};
    WeightCode code = tensor->format.code;
    for (int32_t i = 0; i < tensor->columns; i++)
        do
            row.codes[i] = (uint8_t)rig_random(rig, 1 << code_bits(code));
        while (isnan(values[row.codes[i]]));
    for (int32_t group = 0; group < coded_row(tensor->format, tensor->columns).groups; group++) {
        row.scales[group] = ldexpf(1, ilogbf(deviation / CODE_DEVIATIONS[code]) - 1 + (int)rig_random(rig, 3));
        row.zeros[group] = code == CODE_INT4 ? (uint8_t)rig_random(rig, 16) : 0;
    }
}

static void shuffle(Rig *rig, int32_t *order, int32_t count)
{
    for (int32_t i = 1; i < count; i++) {
        int32_t other = (int32_t)rig_random(rig, i + 1), moved = order[other];
        order[other] = order[i];
        order[i] = moved;
    }
}

static void fill_codes(Rig *rig, Array *weight, float deviation)
{
    const Tensor *tensor = &weight->tensor;
    int32_t columns = tensor->columns, *order = NEW_ARRAY(int32_t, columns);
    CodedRow layout = coded_row(tensor->format, columns);
    LooseRow loose = {NEW_ARRAY(uint8_t, columns), NEW_ARRAY(float, layout.groups), NEW_ARRAY(uint8_t, layout.groups)};
    char *packed = NEW_ARRAY(char, tensor_bytes(tensor));
    float values[UINT8_MAX + 1];
    for (int32_t bits = 0; bits <= UINT8_MAX; bits++)
        values[bits] = code_value(tensor->format.code, (uint8_t)bits);
    for (int32_t i = 0; i < columns; i++)
        order[i] = i;
    for (int32_t row = 0; row < tensor->rows; row++) {
        if (tensor->format.ordered_rows && row % tensor->format.ordered_rows == 0) {
            shuffle(rig, order, columns);
            memcpy(packed + tensor_order_offset(tensor, row), order, columns * sizeof *order);
        }
        randomize_row(rig, loose, tensor, values, deviation);
        loose_row_pack(packed + tensor_row_offset(tensor, row), loose, tensor->format, columns, columns);
        for (int32_t i = 0; i < columns; i++) {
            int32_t group = i / layout.group_columns;
            weight->given[(size_t)row * columns + order[i]] =
                (values[loose.codes[i]] - (float)loose.zeros[group]) * loose.scales[group];
        }
    }
    rig_write(rig, tensor->data, packed, tensor_bytes(tensor));
    free(order);
    free(loose.codes);
    free(loose.scales);
    free(loose.zeros);
    free(packed);
}

void weight_fill(Rig *rig, Array *weight, float deviation)
{
    if (weight && weight->tensor.format.code)
        fill_codes(rig, weight, deviation);
    else
        array_fill(rig, weight, 0, deviation);
}
