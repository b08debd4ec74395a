/* Integer helpers for host and device code. They are macros, and evaluate their arguments more than once. */
#pragma once

#undef MIN
#undef MAX
#define MIN(a, b) ((a) < (b) ? (a) : (b))
#define MAX(a, b) ((a) > (b) ? (a) : (b))
#define DIVIDE_UP(value, divisor) (((value) + (divisor)-1) / (divisor))
#define ROUND_UP(value, multiple) (DIVIDE_UP(value, multiple) * (multiple))
