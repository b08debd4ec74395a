/* Defines a level's table of routines. See types.h. */
#pragma once

#include "kernels/cpu/simd/activate.h"
#include "kernels/cpu/simd/attend.h"
#include "kernels/cpu/simd/logits.h"
#include "kernels/cpu/simd/matrix.h"
#include "kernels/cpu/simd/multiply.h"
#include "kernels/cpu/simd/multiply_coded.h"
#include "kernels/cpu/simd/pointwise.h"
#include "kernels/cpu/simd/rows.h"

const Routines LEVEL_ROUTINES = {
    .name = LEVEL_NAME,
    .add = add,
    .rms_norm = rms_norm,
    .swiglu = swiglu,
    .activate = activate,
    .pointwise = pointwise,
    .rotate = rotate,
    .pack = pack,
    .multiply = multiply,
    .multiply_coded = multiply_coded,
    .pack_in_order = pack_in_order,
    .widen_row = widen_row,
    .combine_rows = combine_rows,
    .dot_rows = dot_rows,
    .attend = attend,
    .temper = temper,
    .measure_above = measure_above,
    .next_above = next_above,
    .draw_above = draw_above,
};
