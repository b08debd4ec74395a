#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>

#include <cmocka.h>

#include <math.h>

#include "common/dtype.h"

static float widen(uint16_t bits, DType dtype)
{
    float value;
    dtype_convert(&value, DTYPE_F32, &bits, dtype, 1);
    return value;
}

static uint16_t narrow(float value, DType dtype)
{
    uint16_t bits = 0;
    dtype_convert(&bits, dtype, &value, DTYPE_F32, 1);
    return bits;
}

static void known_values_widen(void **state)
{
    (void)state;
    assert_true(widen(0x3c00, DTYPE_F16) == 1 && widen(0xfbff, DTYPE_F16) == -65504);
    assert_true(widen(0x0001, DTYPE_F16) == 0x1p-24f && widen(0x7c00, DTYPE_F16) == INFINITY);
    assert_true(widen(0xc040, DTYPE_BF16) == -3);
}

/* Returns the bits of the largest finite value. */
static uint16_t check_midpoints(DType dtype, uint16_t sign)
{
    uint16_t bits = 0;
    for (; isfinite(widen(bits + 1, dtype)); bits++) {
        float midpoint = (float)(((double)widen(bits, dtype) + widen(bits + 1, dtype)) / 2);
        assert_int_equal(narrow(-widen(bits, dtype), dtype), bits | sign);
        assert_int_equal(narrow(nextafterf(midpoint, 0), dtype), bits);
        assert_int_equal(narrow(midpoint, dtype), bits + bits % 2);
        assert_int_equal(narrow(nextafterf(midpoint, INFINITY), dtype), bits + 1);
    }
    assert_true(isnan(widen(narrow(NAN, dtype), dtype)));
    return bits;
}

static void every_midpoint_rounds_to_even(void **state)
{
    (void)state;
    check_midpoints(DTYPE_F16, 0x8000);
    check_midpoints(DTYPE_BF16, 0x8000);
    assert_int_equal(narrow(65520, DTYPE_F16), 0x7c00);
}

static void bytes_round_to_even_and_saturate(void **state)
{
    (void)state;
    assert_true(widen(0x38, DTYPE_E4M3) == 1 && widen(0xfe, DTYPE_E4M3) == -448 && widen(1, DTYPE_E4M3) == 0x1p-9f);
    assert_true(widen(0x3c, DTYPE_E5M2) == 1 && widen(0xfb, DTYPE_E5M2) == -57344 && widen(1, DTYPE_E5M2) == 0x1p-16f);
    for (DType dtype = DTYPE_E4M3; dtype <= DTYPE_E5M2; dtype++) {
        uint16_t largest = check_midpoints(dtype, 0x80);
        assert_int_equal(narrow(1e9f, dtype), largest);
        assert_int_equal(narrow(-INFINITY, dtype), largest | 0x80);
    }
}

int main(void)
{
    const struct CMUnitTest tests[] = {cmocka_unit_test(known_values_widen),
                                       cmocka_unit_test(every_midpoint_rounds_to_even),
                                       cmocka_unit_test(bytes_round_to_even_and_saturate)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
