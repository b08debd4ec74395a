#include "bench/axis.h"

#include <math.h>

#define LINEAR_TOP_MIN 0.01

/* The series 1, 2, 5, 10, 20 and so on, which has 1 at index 0. */
static double round_number(int index)
{
    static const double mantissas[] = {1, 2, 5};
    int decade = (int)floor(index / 3.0);
    return mantissas[index - 3 * decade] * pow(10, decade);
}

static int last_index_up_to(double value)
{
    int index = 3 * (int)floor(log10(value)) + 3;
    while (round_number(index) > value)
        index--;
    return index;
}

static Axis with_ticks(Axis axis, int first, int stride, double highest)
{
    do {
        axis.ticks[axis.tick_count] = axis.is_logarithmic ? round_number(first + stride * (int)axis.tick_count)
                                                          : round_number(first) * (double)axis.tick_count;
        axis.tick_count++;
    } while (axis.tick_count < 2 || (axis.tick_count < AXIS_TICKS_MAX && axis.ticks[axis.tick_count - 1] < highest));
    return axis;
}

static bool reaches(const Axis *axis, double value)
{
    return axis->ticks[axis->tick_count - 1] >= value;
}

Axis axis_from_zero(double highest)
{
    highest = fmax(highest, LINEAR_TOP_MIN);
    for (int step = last_index_up_to(highest / AXIS_TICKS_MAX);; step++) {
        Axis axis = with_ticks((Axis){0}, step, 0, highest);
        if (reaches(&axis, highest))
            return axis;
    }
}

/* Every round number if they fit, and otherwise powers of ten. */
Axis axis_logarithmic(double lowest, double highest)
{
    int first = last_index_up_to(lowest);
    Axis axis = with_ticks((Axis){.is_logarithmic = true}, first, 1, highest);
    for (int stride = 3; !reaches(&axis, highest); stride += 3)
        axis = with_ticks((Axis){.is_logarithmic = true}, 3 * (int)floor(first / 3.0), stride, highest);
    return axis;
}

double axis_share(const Axis *axis, double value)
{
    double low = axis->ticks[0], high = axis->ticks[axis->tick_count - 1];
    return axis->is_logarithmic ? log(value / low) / log(high / low) : (value - low) / (high - low);
}
