/* A plot's axis: round ends, round ticks, and where a value lies between the ends. */
#pragma once

#include <stdbool.h>
#include <stddef.h>

enum {
    AXIS_TICKS_MAX = 7,
};

/* The first and the last tick are its ends. */
typedef struct {
    bool is_logarithmic;
    size_t tick_count;
    double ticks[AXIS_TICKS_MAX];
} Axis;

Axis axis_from_zero(double highest);
/* Both are finite and above zero. */
Axis axis_logarithmic(double lowest, double highest);

/* From 0 at the first tick to 1 at the last. */
double axis_share(const Axis *axis, double value);
